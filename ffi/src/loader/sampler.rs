//! A sampler made of callbacks.

use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;

use pinlane_loader::{DatasetResult, Rng, Sampler};

use super::saved::{Saved, pinlane_restore_fn, pinlane_state_fn};
use crate::boundary::{
    UserData, call_back, give, guard, need, owned_slice, read, release, versioned,
};
use crate::status::pinlane_status;

/// Chooses an epoch's samples and their order, for a loader's options.
#[derive(Clone)]
pub struct pinlane_sampler {
    indices: unsafe extern "C" fn(
        *mut c_void,
        usize,
        u64,
        u64,
        *mut *const usize,
        *mut usize,
    ) -> pinlane_status,
    saved: Saved,
    user_data: Arc<UserData>,
}

/// What a sampler is made of. It is called inside calls on its loader. Only `indices` must be set.
#[repr(C)]
pub struct pinlane_sampler_callbacks {
    /// The size of this struct.
    pub size: usize,
    /// Given to every callback.
    pub user_data: *mut c_void,
    /// Sets `*indices` and `*count` to the epoch's indices for all ranks together, out of `len`
    /// samples. They stay its own, and are copied before its next callback. A resumed loader asks
    /// again, so they must follow from the arguments and the state. `seed` is the same on all ranks.
    pub indices: Option<
        unsafe extern "C" fn(
            user_data: *mut c_void,
            len: usize,
            epoch: u64,
            seed: u64,
            indices: *mut *const usize,
            count: *mut usize,
        ) -> pinlane_status,
    >,
    /// What the sampler carries from one epoch to the next.
    pub state: pinlane_state_fn,
    /// Set together with `state`.
    pub restore: pinlane_restore_fn,
    /// The last call: the sampler and its loaders have been freed.
    pub release: Option<unsafe extern "C" fn(user_data: *mut c_void)>,
}
versioned!(pinlane_sampler_callbacks, release);

impl Sampler for pinlane_sampler {
    fn indices(&mut self, len: usize, epoch: u64, rng: &mut Rng) -> DatasetResult<Vec<usize>> {
        let (user_data, seed) = (self.user_data.get(), rng.next_u64());
        let (mut indices, mut count) = (ptr::null(), 0);
        // SAFETY: the header describes this call, and asks that it point at `count` indices.
        unsafe {
            call_back("indices", || {
                (self.indices)(user_data, len, epoch, seed, &mut indices, &mut count)
            })?;
            Ok(owned_slice("indices", indices, count)?)
        }
    }

    fn state(&self) -> DatasetResult<Option<Vec<u8>>> {
        // SAFETY: the pointer is of these callbacks.
        unsafe { self.saved.state(self.user_data.get()) }
    }

    fn restore(&mut self, state: &[u8]) -> DatasetResult {
        // SAFETY: the pointer is of these callbacks.
        unsafe { self.saved.restore(self.user_data.get(), state) }
    }
}

/// Makes a sampler of callbacks.
///
/// Ownership: `*sampler` is owned. On success it takes `user_data`. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_sampler_new(
    callbacks: *const pinlane_sampler_callbacks,
    sampler: Option<&mut *mut pinlane_sampler>,
) -> pinlane_status {
    guard(|| {
        // SAFETY: the header asks for a struct that has its size.
        let given = unsafe { read("callbacks", callbacks) }?;
        let indices = given.indices;
        need!(sampler, indices);
        *sampler = give(pinlane_sampler {
            indices,
            saved: Saved::new(given.state, given.restore)?,
            // SAFETY: the header says that `release` is called once.
            user_data: unsafe { UserData::new(given.user_data, given.release) }.into(),
        });
        Ok(())
    })
}

/// Frees a sampler's handle. Loaders that use the sampler keep it.
///
/// Ownership: takes `sampler`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_sampler_free(sampler: Option<Box<pinlane_sampler>>) {
    release(sampler);
}
