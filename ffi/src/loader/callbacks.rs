//! A dataset made of callbacks.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use pinlane::{BatchMut, Result};
use pinlane_loader::{Context, Dataset, DatasetResult, StreamDataset};

use super::saved::{Saved, pinlane_restore_fn, pinlane_state_fn};
use crate::batch::pinlane_batch_mut;
use crate::boundary::{UserData, address, call_back, fault, need, versioned};
use crate::status::pinlane_status;

/// Where a batch stands in the run. It lasts for one callback.
#[repr(C)]
pub struct pinlane_context {
    /// The size of this struct in the library.
    pub size: usize,
    /// Seed all of the batch's randomness from this. It follows from the loader's seed, the epoch,
    /// the rank and the batch number. In `start` it is the same on every worker and rank.
    pub seed: u64,
    /// The epoch's number.
    pub epoch: u64,
    /// The batch's number in this rank's epoch; for a stream, in this worker's.
    pub batch_number: u64,
    /// How many samples a full batch has.
    pub batch_size: usize,
    /// The loader's rank, from 0.
    pub rank: usize,
    /// How many ranks share the data.
    pub world_size: usize,
    /// Which of the loader's workers this is, from 0.
    pub worker: usize,
    /// How many workers the loader has; 1 if it has none.
    pub workers: usize,
    /// This worker's number among those of all ranks. A stream that takes the items `i` with
    /// `i % parts == part` is read exactly once.
    pub part: usize,
    /// How many workers all ranks have.
    pub parts: usize,
}

impl From<&mut Context> for pinlane_context {
    fn from(context: &mut Context) -> Self {
        let (part, parts) = context.part();
        Self {
            size: size_of::<Self>(),
            seed: context.rng().next_u64(),
            epoch: context.epoch(),
            batch_number: context.batch_number(),
            batch_size: context.batch_size(),
            rank: context.shard().rank(),
            world_size: context.shard().world_size(),
            worker: context.worker(),
            workers: context.workers(),
            part,
            parts,
        }
    }
}

/// What a dataset is made of. For samples that are read by index, set `len` and `fill`. For a
/// stream, set `start` and `fill_stream`. The rest may be NULL.
///
/// Each worker has an instance, whose callbacks never overlap. Without `open`, every instance is
/// `user_data`, so that callbacks on it do overlap if the workers are threads.
///
/// A failure reaches the consumer as PINLANE_WORKER in its batch's place, with the message of this
/// thread's last error, and the epoch goes on.
#[repr(C)]
pub struct pinlane_dataset_callbacks {
    /// The size of this struct.
    pub size: usize,
    /// Given to `open` and `release`.
    pub user_data: *mut c_void,
    /// Makes an instance, in its worker. Calls may overlap.
    pub open: Option<
        unsafe extern "C" fn(user_data: *mut c_void, instance: *mut *mut c_void) -> pinlane_status,
    >,
    /// How many samples there are. It cannot fail, so count them in `open`.
    pub len: Option<unsafe extern "C" fn(instance: *mut c_void) -> usize>,
    /// Writes the samples at `count` indices into `batch`.
    pub fill: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            indices: *const usize,
            count: usize,
            batch: *mut pinlane_batch_mut,
            context: *const pinlane_context,
        ) -> pinlane_status,
    >,
    /// Goes to the start of this instance's part of an epoch. The loader never shards a stream.
    /// Carry nothing over from the last epoch: a replacement has only `context`. A failure here
    /// ends this instance's epoch.
    pub start: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            context: *const pinlane_context,
        ) -> pinlane_status,
    >,
    /// Writes the next samples, at most a full batch, into `batch`, and their number into `*count`.
    /// 0 ends this instance's epoch.
    pub fill_stream: Option<
        unsafe extern "C" fn(
            instance: *mut c_void,
            batch: *mut pinlane_batch_mut,
            context: *const pinlane_context,
            count: *mut usize,
        ) -> pinlane_status,
    >,
    /// Asked at the start and after each batch. Without it a stream cannot be resumed mid-epoch, and
    /// its workers cannot be replaced. With it a saved state needs the same number of workers.
    pub state: pinlane_state_fn,
    /// Set together with `state`. For a stream it is called after `start`.
    pub restore: pinlane_restore_fn,
    /// Ends an instance that `open` made.
    pub close: Option<unsafe extern "C" fn(instance: *mut c_void)>,
    /// The last call, on any thread: the dataset has been freed, and all its instances are gone.
    pub release: Option<unsafe extern "C" fn(user_data: *mut c_void)>,
}
versioned!(pinlane_dataset_callbacks, release);

/// Checked callbacks. The header asks that each be sound to call as it describes.
pub(super) struct Callbacks {
    table: pinlane_dataset_callbacks,
    saved: Saved,
    user_data: UserData,
}

// SAFETY: the table's one data pointer is that of `user_data`.
unsafe impl Send for Callbacks {}
// SAFETY: as for `Send`.
unsafe impl Sync for Callbacks {}

/// One worker's dataset. Its pointer comes first, so that `close` is called before `release`.
pub(super) struct Instance(UserData, Arc<Callbacks>);

/// An instance as a stream.
pub(super) struct Streamed(pub Instance);

impl Callbacks {
    /// Takes `user_data` only on success.
    ///
    /// # Safety
    /// The callbacks are as the header describes them.
    pub unsafe fn new(table: pinlane_dataset_callbacks) -> Result<Self> {
        let indexed = [table.len.is_some(), table.fill.is_some()];
        let streamed = [table.start.is_some(), table.fill_stream.is_some()];
        if !matches!(
            (indexed, streamed),
            ([true, true], [false, false]) | ([false, false], [true, true])
        ) {
            let rule = "either `len` and `fill`, or `start` and `fill_stream`";
            return Err(fault!(InvalidInput, "a dataset needs {rule}"));
        }
        if table.close.is_some() && table.open.is_none() {
            return Err(fault!(InvalidInput, "`close` is set, but `open` is NULL"));
        }
        Ok(Self {
            saved: Saved::new(table.state, table.restore)?,
            // SAFETY: the caller's promise.
            user_data: unsafe { UserData::new(table.user_data, table.release) },
            table,
        })
    }

    pub fn is_stream(&self) -> bool {
        self.table.start.is_some()
    }

    /// Whether threads would share one state, which no resume could tell apart.
    pub fn has_shared_state(&self) -> bool {
        self.table.state.is_some() && self.table.open.is_none()
    }

    pub fn open(self: Arc<Self>) -> DatasetResult<Instance> {
        let mut instance = self.user_data.get();
        if let Some(open) = self.table.open {
            instance = ptr::null_mut();
            // SAFETY: see `Callbacks`.
            call_back("open", || unsafe {
                open(self.user_data.get(), &mut instance)
            })?;
        }
        // SAFETY: there is a `close` only if `open` made the instance.
        Ok(Instance(
            unsafe { UserData::new(instance, self.table.close) },
            self,
        ))
    }
}

impl Dataset for Instance {
    fn len(&self) -> usize {
        // SAFETY: see `Callbacks`.
        (self.1.table.len).map_or(0, |len| unsafe { len(self.0.get()) })
    }

    fn fill(
        &mut self,
        indices: &[usize],
        batch: &mut BatchMut<'_>,
        context: &mut Context,
    ) -> DatasetResult {
        let (fill, context) = (self.1.table.fill, context.into());
        Ok(pinlane_batch_mut::fill(batch, |batch| {
            need!(fill);
            // SAFETY: see `Callbacks`.
            call_back("fill", || unsafe {
                fill(
                    self.0.get(),
                    address(indices),
                    indices.len(),
                    batch,
                    &context,
                )
            })
        })?)
    }

    fn state(&self) -> DatasetResult<Option<Vec<u8>>> {
        // SAFETY: the instance is of these callbacks.
        unsafe { self.1.saved.state(self.0.get()) }
    }

    fn restore(&mut self, state: &[u8]) -> DatasetResult {
        // SAFETY: the instance is of these callbacks.
        unsafe { self.1.saved.restore(self.0.get(), state) }
    }
}

impl StreamDataset for Streamed {
    fn start(&mut self, context: &mut Context) -> DatasetResult {
        let Instance(instance, callbacks) = &self.0;
        let (start, context) = (
            callbacks.table.start.ok_or("`start` is NULL")?,
            context.into(),
        );
        // SAFETY: see `Callbacks`.
        Ok(call_back("start", || unsafe {
            start(instance.get(), &context)
        })?)
    }

    fn fill(&mut self, batch: &mut BatchMut<'_>, context: &mut Context) -> DatasetResult<usize> {
        let Instance(instance, callbacks) = &self.0;
        let (fill_stream, context, mut count) = (callbacks.table.fill_stream, context.into(), 0);
        pinlane_batch_mut::fill(batch, |batch| {
            need!(fill_stream);
            // SAFETY: see `Callbacks`.
            call_back("fill_stream", || unsafe {
                fill_stream(instance.get(), batch, &context, &mut count)
            })
        })?;
        Ok(count)
    }

    fn state(&self) -> DatasetResult<Option<Vec<u8>>> {
        self.0.state()
    }

    fn restore(&mut self, state: &[u8]) -> DatasetResult {
        self.0.restore(state)
    }
}
