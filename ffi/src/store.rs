//! A store of values that all of a user's processes share.

use std::ffi::{c_char, c_void};

use pinlane::internal::{self, Heap};
use pinlane::{Store, StoreOptions};

use crate::batch::{pinlane_batch, pinlane_batch_mut};
use crate::boundary::{
    call_back, give, guard, need, offer, optional_text, read_or_default, release, set, text,
    unless_zero, versioned, write,
};
use crate::status::{pinlane_bool, pinlane_status};

/// A map from indices to values that every process of this user can join by name. Each index is
/// written once, and the memory is freed when the last user leaves. No call waits for another
/// process, and the handle works in a forked child too.
pub struct pinlane_store(Store);

/// How to open a store.
#[repr(C)]
pub struct pinlane_store_options {
    /// The size of this struct.
    pub size: usize,
    /// Says what the store holds, such as a dataset's path and version. Opening a name that is in
    /// use with another identity gives PINLANE_ALREADY_EXISTS.
    pub identity: *const c_char,
    /// The most bytes to keep. By default all of the user's stores together take at most half of
    /// the memory that would be free without them.
    pub memory_limit: usize,
}
versioned!(pinlane_store_options, memory_limit);

/// What all users of a store have done with it.
#[repr(C)]
pub struct pinlane_store_stats {
    /// The size of this struct.
    pub size: usize,
    /// Reads that found their value.
    pub hits: u64,
    /// Reads that found none.
    pub misses: u64,
    /// The values that are kept.
    pub entries: u64,
    /// The bytes that they and their index take.
    pub bytes: usize,
}
versioned!(pinlane_store_stats, bytes);

/// Joins the store `name`, or makes it. `options` may be NULL.
///
/// Ownership: `*store` is owned. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_store_open(
    name: *const c_char,
    options: *const pinlane_store_options,
    store: Option<&mut *mut pinlane_store>,
) -> pinlane_status {
    guard(|| {
        need!(store);
        // SAFETY: the header asks for C strings, and a struct that has its size.
        let (name, identity, memory_limit) = unsafe {
            let given = read_or_default("options", options)?;
            let identity = optional_text("identity", given.identity)?;
            (text("name", name)?, identity, given.memory_limit)
        };
        let mut options = StoreOptions::new();
        set!(options {
            identity: identity,
            memory_limit: unless_zero(memory_limit),
        });
        *store = give(pinlane_store(options.open(name)?));
        Ok(())
    })
}

/// The value at `index`, as a batch, or NULL if there is none. Its tensors are views of the store,
/// and are read-only: a write to one ends the process.
///
/// Ownership: `*batch` is owned, and keeps the store's memory. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_store_get(
    store: Option<&pinlane_store>,
    index: usize,
    batch: Option<&mut *mut pinlane_batch>,
) -> pinlane_status {
    guard(|| {
        need!(store, batch);
        let found = store.0.get(index)?.map(internal::batch_of);
        *batch = found.map_or(std::ptr::null_mut(), |it| give(pinlane_batch(it)));
        Ok(())
    })
}

/// Writes the value for `index` into `value`, as a dataset writes a batch.
pub type pinlane_store_fill_fn = Option<
    unsafe extern "C" fn(
        user_data: *mut c_void,
        index: usize,
        value: *mut pinlane_batch_mut,
    ) -> pinlane_status,
>;

/// Calls `fill` to write a value, and keeps a copy at `index` unless that has a value already or
/// the budget is spent. `batch` gets the value either way, and `is_kept` whether the store has one
/// at `index` now. Either may be NULL.
///
/// Ownership: `*batch` is owned. Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_store_insert(
    store: Option<&pinlane_store>,
    index: usize,
    fill: pinlane_store_fill_fn,
    user_data: *mut c_void,
    batch: Option<&mut *mut pinlane_batch>,
    is_kept: Option<&mut pinlane_bool>,
) -> pinlane_status {
    guard(|| {
        need!(store, fill);
        let mut heap = Heap::default();
        let mut value = internal::heap_batch(&mut heap);
        pinlane_batch_mut::fill(&mut value, |value| {
            // SAFETY: the caller vouches for the callback, and `value` outlives the call.
            call_back("fill", || unsafe { fill(user_data, index, value) })
        })?;
        let made = internal::finish_heap_batch(value)?;
        offer(is_kept, store.0.insert(index, made.value())?.into());
        if let Some(batch) = batch {
            *batch = give(pinlane_batch(made));
        }
        Ok(())
    })
}

/// Fills `stats` with the counts over all processes.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_store_get_stats(
    store: Option<&pinlane_store>,
    stats: *mut pinlane_store_stats,
) -> pinlane_status {
    guard(|| {
        need!(store);
        let counts = store.0.stats();
        let ours = pinlane_store_stats {
            size: 0,
            hits: counts.hits,
            misses: counts.misses,
            entries: counts.entries,
            bytes: counts.bytes,
        };
        // SAFETY: the header asks for a struct that has its size.
        unsafe { write("stats", stats, || Ok(ours)) }
    })
}

/// Leaves the store. Batches that were read from it stay valid.
///
/// Ownership: takes `store`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_store_free(store: Option<Box<pinlane_store>>) {
    release(store);
}
