//! Driver calls that wait for a whole device, made on other threads.

use std::cell::RefCell;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use super::Fence;
use crate::error::{Result, error};
use crate::os;

/// A blocking wait, which sets the flag just before it enters the driver.
type Wait = dyn Fn(&AtomicBool) -> Result<()> + Send + Sync;

static TEARDOWNS: AtomicUsize = AtomicUsize::new(0);

/// Frees memory on a thread of its own. If there is none to be had, `call` is leaked.
pub(super) fn tear_down(call: impl FnOnce() + Send + 'static) {
    let call = std::mem::ManuallyDrop::new(call);
    TEARDOWNS.fetch_add(1, Ordering::SeqCst);
    let spawned = os::spawn_quiet("pinlane-free", move || {
        std::mem::ManuallyDrop::into_inner(call)();
        TEARDOWNS.fetch_sub(1, Ordering::SeqCst);
    });
    if spawned.is_err() {
        TEARDOWNS.fetch_sub(1, Ordering::SeqCst);
    }
}

pub(super) fn is_tearing_down() -> bool {
    TEARDOWNS.load(Ordering::SeqCst) > 0
}

/// A fence for a driver that can only wait for a device.
pub(super) struct BackgroundWait {
    wait: Arc<Wait>,
    state: RefCell<State>,
}

enum State {
    /// The last attempt failed, so the next look starts another.
    Idle,
    Running(JoinHandle<()>, Arc<Attempt>),
    Passed,
}

#[derive(Default)]
struct Attempt {
    has_begun: AtomicBool,
    outcome: OnceLock<Result<()>>,
}

impl BackgroundWait {
    /// Returns once the wait has begun, so that it does not meet a capture that the caller starts.
    pub(super) fn start(wait: Arc<Wait>) -> Result<Self> {
        let state = RefCell::new(spawn(wait.clone())?);
        Ok(Self { wait, state })
    }

    fn advance(&self, may_block: bool) -> Result<bool> {
        let state = match self.state.replace(State::Idle) {
            State::Idle => spawn(self.wait.clone())?,
            state => state,
        };
        let state = match state {
            State::Running(thread, attempt) if may_block || thread.is_finished() => {
                _ = thread.join();
                let lost = || Err(error!(Device, "the thread that waits for the device died"));
                attempt.outcome.get().cloned().unwrap_or_else(lost)?;
                State::Passed
            }
            state => state,
        };
        let has_passed = matches!(state, State::Passed);
        self.state.replace(state);
        Ok(has_passed)
    }
}

fn spawn(wait: Arc<Wait>) -> Result<State> {
    let attempt = Arc::<Attempt>::default();
    let its = attempt.clone();
    let thread = os::spawn_quiet("pinlane-fence", move || {
        _ = its.outcome.set(wait(&its.has_begun));
    })?;
    // A wake-up could preempt the thread between the flag and the driver's call, so this polls.
    while !attempt.has_begun.load(Ordering::Acquire) && !thread.is_finished() {
        std::thread::yield_now();
    }
    Ok(State::Running(thread, attempt))
}

impl Fence for BackgroundWait {
    fn has_passed(&self) -> Result<bool> {
        self.advance(false)
    }

    fn wait(&self) -> Result<()> {
        self.advance(true).map(drop)
    }
}
