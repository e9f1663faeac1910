//! The sending end of a lane.

use std::ffi::{c_char, c_void};

use pinlane::SenderOptions;

use super::{check_reserved, pinlane_interrupter};
use crate::batch::{
    layout, lend_reserved, pinlane_batch_mut, pinlane_dtype, pinlane_tensor_mut, pinlane_value,
};
use crate::boundary::{
    address, give, guard, need, optional_text, read_or_default, release, text, versioned,
};
use crate::status::{pinlane_bool, pinlane_status, wait};

/// Writes batches into arenas that its receiver lends it. Once the receiver is gone, calls fail
/// with PINLANE_CLOSED or PINLANE_PEER_DIED, and raise no signal.
pub struct pinlane_sender {
    pub(crate) batch: pinlane_batch_mut<'static, 'static>,
    message: Vec<u8>,
}

/// How to connect a sender.
#[repr(C)]
pub struct pinlane_sender_options {
    /// The size of this struct.
    pub size: usize,
    /// A name for the lane, of at most 1024 bytes, which the receiver sees and quotes in errors.
    pub label: *const c_char,
    /// Ends a wait with PINLANE_INTERRUPTED when a signal handler runs on its thread.
    pub interrupt_on_signal: pinlane_bool,
    /// Must be zero.
    pub reserved: i32,
    /// Makes a batch, a reservation or a send wait for the next receiver of the name, once this one
    /// is gone. The descriptor then changes, so ask for it after each call.
    pub reconnect: pinlane_bool,
    /// Must be zero.
    pub reserved2: i32,
}
versioned!(pinlane_sender_options, reserved2);

/// Connects to the channel `name`, waiting for its receiver to bind it. `options` may be NULL.
///
/// Ownership: `*sender` is owned. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_sender_connect(
    name: *const c_char,
    options: *const pinlane_sender_options,
    timeout_ns: i64,
    sender: Option<&mut *mut pinlane_sender>,
) -> pinlane_status {
    guard(|| {
        need!(sender);
        // SAFETY: the header asks for C strings, and for a struct that has its size.
        let (name, label, options) = unsafe {
            let options = read_or_default("options", options)?;
            (
                text("name", name)?,
                optional_text("label", options.label)?,
                options,
            )
        };
        check_reserved(options.reserved | options.reserved2)?;
        let connected = SenderOptions::new()
            .timeout(wait(timeout_ns))
            .label(label.unwrap_or_default())
            .interrupt_on_signal(options.interrupt_on_signal != 0)
            .reconnect(options.reconnect != 0)
            .connect(name)?;
        *sender = give(pinlane_sender {
            batch: pinlane_batch_mut::of(connected),
            message: Vec::new(),
        });
        Ok(())
    })
}

/// Starts a batch, once there is room for one more in flight. A batch that was not sent is
/// discarded. Each later call on the batch may wait for memory, again for at most `timeout_ns`;
/// that is brief while the pool grows, and longer only at a memory limit.
///
/// Ownership: `*batch` is borrowed from `sender`, which has just one. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_sender_batch(
    sender: Option<&mut pinlane_sender>,
    timeout_ns: i64,
    batch: Option<&mut *mut pinlane_batch_mut<'static, 'static>>,
) -> pinlane_status {
    guard(|| {
        need!(sender, batch);
        sender.batch.open(timeout_ns)?;
        *batch = &raw mut sender.batch;
        Ok(())
    })
}

/// Reserves a host tensor in C order for a later batch, and gives its address to fill. It starts with
/// arbitrary values. Add it with pinlane_batch_mut_insert.
///
/// Ownership: `*tensor` is owned, and `*data` is borrowed from it. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_sender_reserve(
    sender: Option<&mut pinlane_sender>,
    dtype: pinlane_dtype,
    rank: usize,
    shape: *const usize,
    timeout_ns: i64,
    tensor: Option<&mut *mut pinlane_tensor_mut>,
    data: Option<&mut *mut c_void>,
) -> pinlane_status {
    lend_reserved(tensor, data, || {
        need!(sender);
        // SAFETY: the header asks for `rank` sizes.
        let layout = unsafe { layout(dtype, rank, shape) }?;
        sender.batch.sender()?.reserve(layout, wait(timeout_ns))
    })
}

/// Sends a received batch's value on, or any value inside it. Each tensor is copied once.
///
/// Ownership: `value` stays the caller's. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_sender_forward(
    sender: Option<&mut pinlane_sender>,
    value: Option<&pinlane_value>,
    timeout_ns: i64,
) -> pinlane_status {
    guard(|| {
        need!(sender, value);
        sender.batch.sender()?.forward(&value.0, wait(timeout_ns))
    })
}

/// The next message from pinlane_receiver_send_message.
///
/// Ownership: `*message` is borrowed from `sender`, until its next message. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_sender_recv_message(
    sender: Option<&mut pinlane_sender>,
    timeout_ns: i64,
    message: Option<&mut *const c_void>,
    len: Option<&mut usize>,
) -> pinlane_status {
    guard(|| {
        need!(sender, message, len);
        sender.message = sender.batch.sender()?.recv_message(wait(timeout_ns))?;
        (*message, *len) = (address(&sender.message), sender.message.len());
        Ok(())
    })
}

/// A descriptor for an event loop; on Windows, a HANDLE. It is readable while the last call that
/// ended in PINLANE_TIMEOUT is worth repeating, and, once you have asked for a message, while one
/// is waiting.
///
/// Ownership: `*descriptor` is borrowed from `sender`: only poll it. Threads: exclusive; polling is
/// free of that.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_sender_descriptor(
    sender: Option<&mut pinlane_sender>,
    descriptor: Option<&mut i64>,
) -> pinlane_status {
    guard(|| {
        need!(sender, descriptor);
        *descriptor = sender.batch.sender()?.raw_descriptor();
        Ok(())
    })
}

/// Says that you will not repeat the last call that ended in PINLANE_TIMEOUT, so that the
/// descriptor no longer reports it.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_sender_cancel(sender: Option<&mut pinlane_sender>) -> pinlane_status {
    guard(|| {
        need!(sender);
        sender.batch.sender()?.cancel();
        Ok(())
    })
}

/// A handle that ends this sender's waits.
///
/// Ownership: `*interrupter` is owned. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_sender_interrupter(
    sender: Option<&mut pinlane_sender>,
    interrupter: Option<&mut *mut pinlane_interrupter>,
) -> pinlane_status {
    guard(|| {
        need!(sender, interrupter);
        let ours = sender.batch.sender()?.interrupter();
        *interrupter = give(pinlane_interrupter(Some(ours)));
        Ok(())
    })
}

/// Frees a sender so that the receiver reports its lane as lost. What was sent still arrives.
///
/// Ownership: takes `sender`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_sender_abandon(sender: Option<Box<pinlane_sender>>) {
    guard(|| {
        if let Some(sender) = sender {
            sender.batch.abandon();
        }
        Ok(())
    });
}

/// Ends the lane in good order. What was sent still arrives, and what was not is discarded.
///
/// Ownership: takes `sender`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_sender_free(sender: Option<Box<pinlane_sender>>) {
    release(sender);
}
