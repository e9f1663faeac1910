//! Ends a worker process that has lost its consumer, even while it is inside user code.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;
use std::time::Duration;

use pinlane::{Result, Sender};

use crate::error::fault;

/// Time for a worker that is between orders to notice, and to leave in good order.
const GRACE: Duration = Duration::from_millis(300);

/// A worker that was leaving anyway gets `exit_millis` instead, for its exit handlers.
pub(super) fn start(sender: &Sender, exit_millis: Arc<AtomicU64>) -> Result<()> {
    let watch = pinlane::internal::watch_receiver(sender)?;
    let watchdog = move || {
        watch.wait();
        thread::sleep(Duration::from_millis(exit_millis.load(Ordering::SeqCst)).max(GRACE));
        pinlane::internal::process::exit_now(1)
    };
    let builder = thread::Builder::new().name("pinlane-watchdog".into());
    match builder.spawn(watchdog) {
        Ok(_) => Ok(()),
        Err(error) => Err(fault!(ResourceLimit, "cannot start a watchdog: {error}")),
    }
}
