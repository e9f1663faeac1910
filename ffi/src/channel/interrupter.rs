//! Ending a wait from outside.

use pinlane::Interrupter;

use crate::boundary::{guard, need, release};
use crate::status::pinlane_status;

/// Ends the waits of a sender, a receiver or a loader. It may outlive them.
pub struct pinlane_interrupter(pub(crate) Option<Interrupter>);

/// Makes the current wait, or else the next, fail with PINLANE_INTERRUPTED.
///
/// Ownership: none. Threads: shared, and safe in a signal handler.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_interrupter_interrupt(
    interrupter: Option<&pinlane_interrupter>,
) -> pinlane_status {
    guard(|| {
        need!(interrupter);
        // A loader without workers never waits, and so has nothing to interrupt.
        interrupter.0.iter().for_each(Interrupter::interrupt);
        Ok(())
    })
}

/// Frees an interrupter.
///
/// Ownership: takes `interrupter`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_interrupter_free(interrupter: Option<Box<pinlane_interrupter>>) {
    release(interrupter);
}
