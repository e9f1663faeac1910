//! The receiving end of a channel.

use std::ffi::{c_char, c_void};

use pinlane::{Receiver, Stream};

use super::{pinlane_interrupter, pinlane_receiver_options, pinlane_stats};
use crate::batch::pinlane_batch;
use crate::boundary::{give, give_text, guard, need, read_or_default, release, text, write};
use crate::status::{pinlane_bool, pinlane_status, wait};

/// Listens on a channel, owns its memory, and hands out the batches of any number of senders.
pub struct pinlane_receiver(pub(crate) Receiver);

/// Binds the channel `name`. A plain name is private to this user and leaves no file. A name with a
/// slash is the path of a socket, which containers can share. `options` may be NULL.
///
/// Ownership: `*receiver` is owned. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_receiver_bind(
    name: *const c_char,
    options: *const pinlane_receiver_options,
    receiver: Option<&mut *mut pinlane_receiver>,
) -> pinlane_status {
    guard(|| {
        need!(receiver);
        // SAFETY: the header asks for a C string, and for options as it describes them.
        let (name, options) = unsafe {
            (
                text("name", name)?,
                read_or_default("options", options)?.resolve()?,
            )
        };
        *receiver = give(pinlane_receiver(options.bind(name)?));
        Ok(())
    })
}

/// The next batch of any lane. A sender's death is PINLANE_PEER_DIED, once, after its last batch,
/// and the receiver stays usable. Once the expected lanes have ended, the status is PINLANE_CLOSED.
///
/// Ownership: `*batch` is owned. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_receiver_recv(
    receiver: Option<&mut pinlane_receiver>,
    timeout_ns: i64,
    batch: Option<&mut *mut pinlane_batch>,
) -> pinlane_status {
    guard(|| {
        need!(receiver, batch);
        // Allocated before the wait, where it delays no batch.
        let handle = Box::new_uninit();
        let received = pinlane_batch(receiver.0.recv_within(wait(timeout_ns))?);
        *batch = Box::into_raw(Box::write(handle, received));
        Ok(())
    })
}

/// A descriptor for an event loop; on Windows, a HANDLE. It is readable while a receive with
/// PINLANE_NEVER has something to do, which may still end in PINLANE_TIMEOUT.
///
/// Ownership: `*descriptor` is borrowed from `receiver`: only poll it. Threads: exclusive; polling
/// is free of that.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_receiver_descriptor(
    receiver: Option<&mut pinlane_receiver>,
    descriptor: Option<&mut i64>,
) -> pinlane_status {
    guard(|| {
        need!(receiver, descriptor);
        *descriptor = receiver.0.raw_descriptor();
        Ok(())
    })
}

/// A handle that ends this receiver's waits.
///
/// Ownership: `*interrupter` is owned. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_receiver_interrupter(
    receiver: Option<&mut pinlane_receiver>,
    interrupter: Option<&mut *mut pinlane_interrupter>,
) -> pinlane_status {
    guard(|| {
        need!(receiver, interrupter);
        *interrupter = give(pinlane_interrupter(Some(receiver.0.interrupter())));
        Ok(())
    })
}

/// Names the CUstream or cudaStream_t on which the consumer uses device tensors. It is NULL, the
/// legacy default stream, at first. Each receive makes it wait for its batch's upload, without
/// blocking the host.
///
/// Ownership: `stream` must last until it is replaced or the receiver is freed. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_receiver_set_stream(
    receiver: Option<&mut pinlane_receiver>,
    stream: *mut c_void,
) -> pinlane_status {
    guard(|| {
        need!(receiver);
        // SAFETY: the header asks for a stream that lives this long.
        receiver.0.set_stream(unsafe { Stream::from_raw(stream) });
        Ok(())
    })
}

/// # Safety
/// As for [`Stream::from_raw`], if `on`.
pub(crate) unsafe fn fence_stream(on: pinlane_bool, stream: *mut c_void) -> Option<Stream> {
    // SAFETY: the caller's promise.
    (on != 0).then(|| unsafe { Stream::from_raw(stream) })
}

/// While `on`, promises that only `stream` uses the pinned and device tensors that have been freed,
/// so that a receive fences it and not the whole device. A consumer that receives during a graph
/// capture must do this.
///
/// Ownership: `stream` must last until it is replaced or the receiver is freed. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_receiver_set_fence_stream(
    receiver: Option<&mut pinlane_receiver>,
    on: pinlane_bool,
    stream: *mut c_void,
) -> pinlane_status {
    guard(|| {
        need!(receiver);
        // SAFETY: the header asks for a stream that lives this long.
        (receiver.0).set_fence_stream(unsafe { fence_stream(on, stream) });
        Ok(())
    })
}

/// Why batches take the route that they do, with the cause of any fallback so far.
///
/// Ownership: `*reason` is owned; see pinlane_string_free. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_receiver_route_reason(
    receiver: Option<&mut pinlane_receiver>,
    reason: Option<&mut *mut c_char>,
) -> pinlane_status {
    guard(|| {
        need!(receiver, reason);
        *reason = give_text(&receiver.0.route_reason());
        Ok(())
    })
}

/// Fills `stats`.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_receiver_get_stats(
    receiver: Option<&mut pinlane_receiver>,
    stats: *mut pinlane_stats,
) -> pinlane_status {
    guard(|| {
        need!(receiver);
        // SAFETY: the header asks for a struct that has its size.
        unsafe { write("stats", stats, || Ok(receiver.0.stats().into())) }
    })
}

/// Closes the channel. The batches that it handed out stay valid.
///
/// Ownership: takes `receiver`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_receiver_free(receiver: Option<Box<pinlane_receiver>>) {
    release(receiver);
}
