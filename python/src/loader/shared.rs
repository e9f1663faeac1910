//! An engine that threads take turns at. One that is waiting in it makes way for a more urgent one.

use std::{
    process,
    sync::{Condvar, Mutex, PoisonError},
    time::Instant,
};

use pinlane::{Error, ErrorKind, Interrupter, Wait};
use pinlane_loader::internal::Engine;
use pyo3::prelude::*;

use super::lock;
use crate::{error::Result, guarded::SLICE};

/// Who wants the engine, from the least urgent.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Caller {
    /// Waits for a batch that nobody has asked for yet.
    LookAhead,
    /// Waits inside `next()`.
    Consumer,
    /// Does not wait.
    Brief,
}

struct State {
    /// `None` while `holder` has it.
    engine: Option<Box<Engine>>,
    holder: Caller,
    interrupter: Interrupter,
    /// How many of each [`Caller`] are waiting.
    waiting: [usize; 3],
}

pub(super) struct Shared {
    state: Mutex<State>,
    returned: Condvar,
    pid: u32,
}

/// Puts the engine back, also after a panic.
struct Loan<'a>(&'a Shared, Option<Box<Engine>>);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.engine = self.1.take();
        if state.waiting != [0; 3] {
            self.0.returned.notify_all();
        }
    }
}

impl Shared {
    pub fn new(engine: Engine) -> Self {
        Self {
            state: Mutex::new(State {
                interrupter: engine.receiver().interrupter(),
                engine: Some(Box::new(engine)),
                holder: Caller::Brief,
                waiting: [0; 3],
            }),
            returned: Condvar::new(),
            pid: process::id(),
        }
    }

    /// Call it without the GIL. Only a look-ahead gives up on getting the engine, after a slice.
    fn enter<R>(
        &self,
        caller: Caller,
        act: impl FnOnce(&mut Engine) -> pinlane::Result<R>,
    ) -> pinlane::Result<R> {
        let must_wait = |state: &mut State| {
            let ahead = &state.waiting[caller as usize + 1..];
            state.engine.is_none() || ahead.iter().any(|&count| count > 0)
        };
        let mut state = lock(&self.state);
        while must_wait(&mut state) {
            if process::id() != self.pid {
                let message = format!("this loader belongs to process {}", self.pid);
                return Err(Error::new(ErrorKind::Forked, message));
            }
            if state.engine.is_none() && state.holder < caller {
                state.interrupter.interrupt();
            }
            state.waiting[caller as usize] += 1;
            let waited = self.returned.wait_timeout(state, SLICE);
            let (woken, outcome) = waited.unwrap_or_else(PoisonError::into_inner);
            state = woken;
            state.waiting[caller as usize] -= 1;
            if caller == Caller::LookAhead && outcome.timed_out() {
                return Err(Error::new(ErrorKind::Timeout, "the engine is busy"));
            }
        }
        state.holder = caller;
        let mut loan = Loan(self, state.engine.take());
        drop(state);
        act(loan.1.as_mut().expect("the wait has ended with an engine"))
    }

    /// Runs something that does not wait for a worker.
    pub fn with<R: Send>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&mut Engine) -> pinlane::Result<R> + Send,
    ) -> Result<R> {
        Ok(py.detach(|| self.enter(Caller::Brief, act))?)
    }

    /// As [`with`](Self::with), for something so short that it keeps the GIL if the engine is free.
    pub fn at_once<R: Send>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&mut Engine) -> pinlane::Result<R> + Send,
    ) -> Result<R> {
        let mut state = lock(&self.state);
        if let Some(engine) = &mut state.engine {
            return Ok(act(engine)?);
        }
        drop(state);
        self.with(py, act)
    }

    /// Runs something that waits, for one slice of time at most. `None` if it has to be repeated.
    pub fn wait<R: Send>(
        &self,
        py: Python<'_>,
        caller: Caller,
        act: impl FnOnce(&mut Engine, Wait) -> pinlane::Result<R> + Send,
    ) -> Result<Option<R>> {
        let slice = Wait::Until(Instant::now() + SLICE);
        match py.detach(|| self.enter(caller, |engine| act(engine, slice))) {
            Err(error) if matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Interrupted) => {
                Ok(None)
            }
            outcome => Ok(Some(outcome?)),
        }
    }

    /// Call it when the engine may have a new receiver.
    pub fn set_interrupter(&self, interrupter: Interrupter) {
        lock(&self.state).interrupter = interrupter;
    }
}
