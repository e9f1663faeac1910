//! Freeing receivers and tensors beside a graph capture.

use crate::boundary::{guard, need};
use crate::channel::pinlane_receiver;
use crate::status::{pinlane_bool, pinlane_status};

/// While `on`, the receiver and its tensors may be freed during a graph capture, on any thread.
/// Blocks that would need a wait for the whole device then stay allocated, until another receiver's
/// fence covers them or pinlane_release_deferred is called. A fence stream implies this.
///
/// Ownership: nothing changes hands. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_receiver_set_deferred_cleanup(
    receiver: Option<&mut pinlane_receiver>,
    on: pinlane_bool,
) -> pinlane_status {
    guard(|| {
        need!(receiver);
        receiver.0.set_deferred_cleanup(on != 0);
        Ok(())
    })
}

/// Waits for the device, and frees the blocks that freed receivers have deferred. Do not call it
/// during a graph capture.
///
/// Ownership: nothing changes hands. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_release_deferred() -> pinlane_status {
    guard(|| {
        pinlane::release_deferred();
        Ok(())
    })
}
