//! A loader that has started.

use std::ffi::{c_char, c_void};
use std::ptr;

use ::pinlane_loader::{Loader, State};
use pinlane::Stream;

use crate::batch::pinlane_batch;
use crate::boundary::{give, give_text, guard, need, release, text};
use crate::channel::{fence_stream, pinlane_interrupter};
use crate::status::{pinlane_bool, pinlane_status, wait};

/// Delivers batches that its workers make ahead of time. Its callbacks must not call it.
pub struct pinlane_loader(pub(super) Loader);

/// The next batch, or NULL once at the end of each epoch; the next call starts the next epoch.
///
/// The loader stays usable after every failure. A dataset's failure takes its batch's place. A
/// timeout's message names the worker and the indices that it waits for, and the next call waits on.
///
/// Ownership: `*batch` is owned. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_loader_next_batch(
    loader: Option<&mut pinlane_loader>,
    timeout_ns: i64,
    batch: Option<&mut *mut pinlane_batch>,
) -> pinlane_status {
    guard(|| {
        need!(loader, batch);
        let next = loader.0.next_batch_within(wait(timeout_ns))?;
        *batch = next.map_or(ptr::null_mut(), |next| give(pinlane_batch(next)));
        Ok(())
    })
}

/// Goes to the start of epoch `number`, unless the loader already stands inside that epoch.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_loader_epoch(
    loader: Option<&mut pinlane_loader>,
    number: u64,
) -> pinlane_status {
    guard(|| {
        need!(loader);
        let _ = loader.0.epoch(number);
        Ok(())
    })
}

/// The epoch that the next batch belongs to.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_loader_current_epoch(
    loader: Option<&mut pinlane_loader>,
    number: Option<&mut u64>,
) -> pinlane_status {
    guard(|| {
        need!(loader, number);
        *number = loader.0.current_epoch();
        Ok(())
    })
}

/// How many batches an epoch has on this rank. It is -1 for a stream, and for a sampler of
/// callbacks before the epoch's first batch.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_loader_batches_per_epoch(
    loader: Option<&mut pinlane_loader>,
    batches: Option<&mut i64>,
) -> pinlane_status {
    guard(|| {
        need!(loader, batches);
        let known = loader.0.batches_per_epoch();
        *batches = known.map_or(-1, |count| count.try_into().unwrap_or(i64::MAX));
        Ok(())
    })
}

/// Where the loader stands, as JSON to keep with a checkpoint. It counts the batches that were
/// delivered, and never waits for a worker. It fails only mid-epoch in a stream without a state.
///
/// Ownership: `*json` is owned; see pinlane_string_free. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_loader_state(
    loader: Option<&mut pinlane_loader>,
    json: Option<&mut *mut c_char>,
) -> pinlane_status {
    guard(|| {
        need!(loader, json);
        *json = give_text(&loader.0.state()?.to_json());
        Ok(())
    })
}

/// Goes on from a state that C or Rust saved, with its seed, and without reading the samples before
/// it. One from another dataset length, batch size, sampler, shard or an unknown version is
/// PINLANE_INVALID_DATA, and the loader stays as it was.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_loader_load_state(
    loader: Option<&mut pinlane_loader>,
    json: *const c_char,
) -> pinlane_status {
    guard(|| {
        need!(loader);
        // SAFETY: the header asks for a C string.
        let state = State::from_json(unsafe { text("json", json) }?)?;
        loader.0.load_state(&state)
    })
}

/// Drops the next epoch's batches that were made early, under `prefetch_epochs`. Call it after you
/// have changed what the dataset reads, before that epoch's first batch.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_loader_discard_prefetched(
    loader: Option<&mut pinlane_loader>,
) -> pinlane_status {
    guard(|| {
        need!(loader);
        loader.0.discard_prefetched();
        Ok(())
    })
}

/// A descriptor for an event loop; on Windows, a HANDLE. Call pinlane_loader_next_batch with
/// PINLANE_NEVER until it gives PINLANE_TIMEOUT, and then wait for the descriptor to become
/// readable. It is -1 if the loader never waits, because it has no workers.
///
/// Ownership: `*descriptor` is borrowed from `loader`: only poll it. Threads: exclusive; polling is
/// free of that.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_loader_descriptor(
    loader: Option<&mut pinlane_loader>,
    descriptor: Option<&mut i64>,
) -> pinlane_status {
    guard(|| {
        need!(loader, descriptor);
        *descriptor = loader.0.raw_descriptor().unwrap_or(-1);
        Ok(())
    })
}

/// A handle that ends this loader's waits.
///
/// Ownership: `*interrupter` is owned. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_loader_interrupter(
    loader: Option<&mut pinlane_loader>,
    interrupter: Option<&mut *mut pinlane_interrupter>,
) -> pinlane_status {
    guard(|| {
        need!(loader, interrupter);
        *interrupter = give(pinlane_interrupter(loader.0.interrupter()));
        Ok(())
    })
}

/// As pinlane_receiver_set_stream.
///
/// Ownership: `stream` must last until it is replaced or the loader is freed. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_loader_set_stream(
    loader: Option<&mut pinlane_loader>,
    stream: *mut c_void,
) -> pinlane_status {
    guard(|| {
        need!(loader);
        // SAFETY: the header asks for a stream that lives this long.
        loader.0.set_stream(unsafe { Stream::from_raw(stream) });
        Ok(())
    })
}

/// As pinlane_receiver_set_fence_stream.
///
/// Ownership: `stream` must last until it is replaced or the loader is freed. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_loader_set_fence_stream(
    loader: Option<&mut pinlane_loader>,
    on: pinlane_bool,
    stream: *mut c_void,
) -> pinlane_status {
    guard(|| {
        need!(loader);
        // SAFETY: the header asks for a stream that lives this long.
        (loader.0).set_fence_stream(unsafe { fence_stream(on, stream) });
        Ok(())
    })
}

/// Why batches take the route that they do.
///
/// Ownership: `*reason` is owned; see pinlane_string_free. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_loader_route_reason(
    loader: Option<&mut pinlane_loader>,
    reason: Option<&mut *mut c_char>,
) -> pinlane_status {
    guard(|| {
        need!(loader, reason);
        *reason = give_text(&loader.0.route_reason());
        Ok(())
    })
}

/// Ends the loader's workers. The batches that it delivered stay valid. A thread that is stuck in a
/// callback is left to end by itself, and its dataset's `release` tells when it has.
///
/// Ownership: takes `loader`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_loader_free(loader: Option<Box<pinlane_loader>>) {
    release(loader);
}
