//! A receiver's dealings with single lanes.

use std::ffi::{c_char, c_void};
use std::ptr;

use pinlane::{Event, LaneId};

use super::receiver::pinlane_receiver;
use crate::batch::pinlane_batch;
use crate::boundary::{address, fault, give, guard, need, remember, slice, versioned, write};
use crate::status::{PINLANE_OK, pinlane_bool, pinlane_status, wait};

/// What happened on a channel. A later release may add kinds.
pub type pinlane_event_kind = i32;
/// A batch arrived.
pub const PINLANE_EVENT_BATCH: pinlane_event_kind = 0;
/// A sender connected.
pub const PINLANE_EVENT_JOINED: pinlane_event_kind = 1;
/// A sender closed in good order.
pub const PINLANE_EVENT_ENDED: pinlane_event_kind = 2;
/// A sender died, or broke the protocol.
pub const PINLANE_EVENT_LOST: pinlane_event_kind = 3;

/// Stands for every lane. Lanes count from 1, and a receiver never uses a number twice.
pub const PINLANE_ANY_LANE: u64 = 0;

/// Something that happened on a channel. A lane's end comes once, after its last batch.
#[repr(C)]
pub struct pinlane_event {
    /// The size of this struct.
    pub size: usize,
    /// What happened.
    pub kind: pinlane_event_kind,
    /// Why the lane was lost, which pinlane_last_error() puts in words; otherwise PINLANE_OK.
    pub cause: pinlane_status,
    /// On which lane.
    pub lane: u64,
    /// The batch, or NULL.
    pub batch: *mut pinlane_batch,
}
versioned!(pinlane_event, batch, needs = batch);

/// The state of a lane.
#[repr(C)]
pub struct pinlane_lane_info {
    /// The size of this struct.
    pub size: usize,
    /// What the sender gave as its label: `label_len` bytes, with no NUL after them.
    pub label: *const c_char,
    /// The bytes in `label`.
    pub label_len: usize,
    /// The batches that have been sent and not yet received.
    pub waiting: usize,
    /// The sender's process id; 0 if it lies outside this pid namespace.
    pub pid: u32,
    /// False once the sender has closed or died, even if batches are still waiting.
    pub is_connected: pinlane_bool,
}
versioned!(pinlane_lane_info, is_connected);

fn describe(event: Event) -> pinlane::Result<pinlane_event> {
    let (mut cause, mut batch) = (PINLANE_OK, ptr::null_mut());
    let (kind, lane) = match event {
        Event::Batch(arrived) => {
            let lane = arrived.lane();
            batch = give(pinlane_batch(arrived));
            (PINLANE_EVENT_BATCH, lane)
        }
        Event::Joined(lane) => (PINLANE_EVENT_JOINED, lane),
        Event::Ended(lane) => (PINLANE_EVENT_ENDED, lane),
        Event::Lost(lane, error) => {
            cause = remember(error.kind() as pinlane_status, &error.to_string());
            (PINLANE_EVENT_LOST, lane)
        }
        other => return Err(fault!(Unsupported, "C has no name for {other:?}")),
    };
    Ok(pinlane_event {
        size: 0,
        kind,
        cause,
        lane: lane.get(),
        batch,
    })
}

/// The next batch of `lane`, which may be PINLANE_ANY_LANE, or the next coming or going of any
/// sender. The batches of other lanes stay in flight.
///
/// Ownership: `event->batch` is owned. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_receiver_next_event(
    receiver: Option<&mut pinlane_receiver>,
    lane: u64,
    timeout_ns: i64,
    event: *mut pinlane_event,
) -> pinlane_status {
    guard(|| {
        need!(receiver);
        let (receiver, wait) = (&mut receiver.0, wait(timeout_ns));
        let next = || match lane {
            PINLANE_ANY_LANE => describe(receiver.next_event(wait)?),
            _ => describe(receiver.next_event_from(LaneId::from_raw(lane), wait)?),
        };
        // SAFETY: the header asks for a struct that has its size.
        unsafe { write("event", event, next) }
    })
}

/// Fills `info`, from the receive that met the lane until the one that reports its end.
///
/// Ownership: the label is borrowed until the next call on `receiver`. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_receiver_get_lane(
    receiver: Option<&mut pinlane_receiver>,
    lane: u64,
    info: *mut pinlane_lane_info,
) -> pinlane_status {
    guard(|| {
        need!(receiver);
        let lane = LaneId::from_raw(lane);
        let found = receiver.0.lane(lane);
        let found = found.ok_or_else(|| fault!(NotFound, "{lane} is not open"))?;
        let ours = pinlane_lane_info {
            size: 0,
            label: address(found.label().as_bytes()),
            label_len: found.label().len(),
            waiting: found.waiting(),
            pid: found.pid().unwrap_or(0),
            is_connected: found.is_connected().into(),
        };
        // SAFETY: the header asks for a struct that has its size.
        unsafe { write("info", info, || Ok(ours)) }
    })
}

/// Sends `len` bytes to a lane's sender. They may be of any length, and this never waits.
///
/// Ownership: `message` is copied. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_receiver_send_message(
    receiver: Option<&mut pinlane_receiver>,
    lane: u64,
    message: *const c_void,
    len: usize,
) -> pinlane_status {
    guard(|| {
        need!(receiver);
        // SAFETY: the header asks for `len` bytes.
        let message = unsafe { slice("message", message.cast(), len) }?;
        receiver.0.send_message(LaneId::from_raw(lane), message)
    })
}

/// Closes a lane, if it is open, and drops its batches in flight. No event follows.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_receiver_disconnect(
    receiver: Option<&mut pinlane_receiver>,
    lane: u64,
) -> pinlane_status {
    guard(|| {
        need!(receiver);
        receiver.0.disconnect(LaneId::from_raw(lane));
        Ok(())
    })
}
