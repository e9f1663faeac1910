//! Ends a worker process that has lost its consumer, even while it is inside user code.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::Duration;

use pinlane::{Result, Sender};

use crate::error::fault;

/// Time for a worker that is between orders to notice, and to leave in good order.
const GRACE: Duration = Duration::from_millis(300);
/// More time for one that was leaving anyway, and is running its exit handlers.
const FAREWELL: Duration = Duration::from_secs(5);

pub(super) fn start(sender: &Sender, is_leaving: Arc<AtomicBool>) -> Result<()> {
    let watch = pinlane::internal::watch_receiver(sender)?;
    let watchdog = move || {
        watch.wait();
        thread::sleep(match is_leaving.load(Ordering::SeqCst) {
            true => FAREWELL,
            false => GRACE,
        });
        pinlane::internal::process::exit_now(1)
    };
    let builder = thread::Builder::new().name("pinlane-watchdog".into());
    match builder.spawn(watchdog) {
        Ok(_) => Ok(()),
        Err(error) => Err(fault!(ResourceLimit, "cannot start a watchdog: {error}")),
    }
}
