//! Replies to a channel's senders.

use std::ffi::c_char;

use pinlane::{LaneId, Replier};

use super::publisher::pinlane_publisher_options;
use crate::batch::{pinlane_batch_mut, pinlane_value};
use crate::boundary::{give, guard, need, read_or_default, release, text};
use crate::channel::pinlane_interrupter;
use crate::status::{pinlane_status, wait};

/// Answers the senders of a channel with batches. Each lane has its own limit on replies in flight.
/// A call fails with PINLANE_NOT_FOUND if the lane's sender takes no replies or is gone.
pub struct pinlane_replier(pinlane_batch_mut<'static, 'static>);

fn inner(replier: Option<&mut pinlane_replier>) -> pinlane::Result<&mut Replier> {
    need!(replier);
    Ok(replier.0.replier()?.0)
}

/// Binds a replier beside the receiver of the channel `name`. `options` may be NULL.
///
/// Ownership: `*replier` is owned. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_replier_bind(
    name: *const c_char,
    options: *const pinlane_publisher_options,
    replier: Option<&mut *mut pinlane_replier>,
) -> pinlane_status {
    guard(|| {
        need!(replier);
        // SAFETY: the header asks for a C string, and for a struct that has its size.
        let (name, options) =
            unsafe { (text("name", name)?, read_or_default("options", options)?) };
        let bound = options.resolve()?.bind_replier(name)?;
        *replier = give(pinlane_replier(pinlane_batch_mut::of_replier(bound)));
        Ok(())
    })
}

/// As pinlane_sender_batch, for a reply to `lane`, which pinlane_batch_get_info gives.
///
/// Ownership: `*batch` is borrowed from `replier`, which has just one. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_replier_batch(
    replier: Option<&mut pinlane_replier>,
    lane: u64,
    timeout_ns: i64,
    batch: Option<&mut *mut pinlane_batch_mut<'static, 'static>>,
) -> pinlane_status {
    guard(|| {
        need!(replier, batch);
        let (ours, addressee) = replier.0.replier()?;
        // First, so that a failure leaves an open batch addressed as it was.
        ours.wait_for_room(LaneId::from_raw(lane), wait(timeout_ns))?;
        *addressee = LaneId::from_raw(lane);
        replier.0.open(timeout_ns)?;
        *batch = &raw mut replier.0;
        Ok(())
    })
}

/// As pinlane_publisher_forward, to the sender on `lane`.
///
/// Ownership: `value` stays the caller's. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_replier_forward(
    replier: Option<&mut pinlane_replier>,
    lane: u64,
    value: Option<&pinlane_value>,
    timeout_ns: i64,
) -> pinlane_status {
    guard(|| {
        need!(value);
        inner(replier)?.forward(LaneId::from_raw(lane), &value.0, wait(timeout_ns))
    })
}

/// As pinlane_publisher_descriptor.
///
/// Ownership: `*descriptor` is borrowed from `replier`: only poll it. Threads: exclusive; polling is
/// free of that.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_replier_descriptor(
    replier: Option<&mut pinlane_replier>,
    descriptor: Option<&mut i64>,
) -> pinlane_status {
    guard(|| {
        need!(descriptor);
        *descriptor = inner(replier)?.raw_descriptor();
        Ok(())
    })
}

/// A handle that ends this replier's waits.
///
/// Ownership: `*interrupter` is owned. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_replier_interrupter(
    replier: Option<&mut pinlane_replier>,
    interrupter: Option<&mut *mut pinlane_interrupter>,
) -> pinlane_status {
    guard(|| {
        need!(interrupter);
        *interrupter = give(pinlane_interrupter(Some(inner(replier)?.interrupter())));
        Ok(())
    })
}

/// Ends all replies. Those that were sent still arrive.
///
/// Ownership: takes `replier`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_replier_free(replier: Option<Box<pinlane_replier>>) {
    release(replier);
}
