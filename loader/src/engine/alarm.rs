//! Wakes an event loop when the supervisor has something to do that no lane will announce.

use std::thread;
use std::time::Instant;

use pinlane::Interrupter;
use pinlane::internal::wake;

/// It is needed only while a worker starts or exits, for some milliseconds at a time.
#[derive(Default)]
pub(super) struct Alarm {
    due: Option<Instant>,
}

impl Alarm {
    /// Makes the descriptor of the interrupter's receiver readable, at `due` or sooner.
    pub fn set(&mut self, due: Instant, interrupter: Interrupter) {
        if self.due.is_some_and(|it| Instant::now() < it && it <= due) {
            return;
        }
        let sleepers = interrupter.clone();
        let sleeper = thread::Builder::new()
            .name("pinlane-alarm".into())
            .spawn(move || {
                thread::sleep(due.saturating_duration_since(Instant::now()));
                wake(&sleepers);
            });
        match sleeper {
            Ok(_) => self.due = Some(due),
            Err(_) => wake(&interrupter),
        }
    }
}
