//! A handle that Python's threads share, and waits on it that release the GIL and answer Ctrl-C.

use std::{
    process,
    sync::{
        Mutex, MutexGuard, PoisonError, TryLockError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use pinlane::{Error, ErrorKind, Wait};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::error::Result;

/// How long a wait goes on before it looks for a signal that another thread took, or for a `close`.
pub const SLICE: Duration = Duration::from_millis(100);

/// When a wait gives up.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub const NEVER: Self = Self(None);

    /// From a `timeout` argument.
    pub fn after(seconds: Option<f64>) -> PyResult<Self> {
        match seconds {
            None => Ok(Self::NEVER),
            Some(seconds) if seconds >= 0.0 => {
                let span = Duration::try_from_secs_f64(seconds).ok();
                Ok(Self(span.and_then(|span| Instant::now().checked_add(span))))
            }
            Some(seconds) => Err(PyValueError::new_err(format!(
                "timeout must be None or at least 0, not {seconds}"
            ))),
        }
    }

    /// Repeats `attempt` without the GIL until it ends other than by running out of its slice.
    /// The outer error is a signal handler's.
    pub fn run<R: Send>(
        self,
        py: Python<'_>,
        mut attempt: impl FnMut(Wait) -> pinlane::Result<R> + Send,
    ) -> PyResult<pinlane::Result<R>> {
        loop {
            let slice = Instant::now() + SLICE;
            let last = self.0.filter(|&end| end <= slice);
            let outcome = py.detach(|| attempt(Wait::Until(last.unwrap_or(slice))));
            match outcome.as_ref().err().map(Error::kind) {
                Some(ErrorKind::Interrupted) => py.check_signals()?,
                Some(ErrorKind::Timeout) if last.is_none() => py.check_signals()?,
                _ => return Ok(outcome),
            }
        }
    }
}

/// A handle until it is closed. No Python code runs under its lock, and nobody waits for the lock
/// while holding the GIL.
pub struct Guarded<T> {
    handle: Mutex<Option<T>>,
    /// Keeps a waiting thread from taking the lock again and again ahead of `close`.
    closing: AtomicBool,
    pid: u32,
    name: &'static str,
}

impl<T: Send> Guarded<T> {
    pub fn new(name: &'static str, handle: T) -> Self {
        Self {
            handle: Mutex::new(Some(handle)),
            closing: AtomicBool::new(false),
            pid: process::id(),
            name,
        }
    }

    fn lock(&self) -> pinlane::Result<MutexGuard<'_, Option<T>>> {
        match self.handle.try_lock() {
            Ok(guard) => Ok(guard),
            Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
            // The thread that holds it did not survive the fork.
            Err(TryLockError::WouldBlock) if process::id() != self.pid => Err(Error::new(
                ErrorKind::Forked,
                format!("this {} belongs to process {}", self.name, self.pid),
            )),
            Err(TryLockError::WouldBlock) => {
                Ok(self.handle.lock().unwrap_or_else(PoisonError::into_inner))
            }
        }
    }

    /// Call it without the GIL.
    pub fn enter<R>(&self, act: impl FnOnce(&mut T) -> pinlane::Result<R>) -> pinlane::Result<R> {
        if !self.closing.load(Ordering::Relaxed)
            && let Some(handle) = self.lock()?.as_mut()
        {
            return act(handle);
        }
        let message = format!("this {} is closed", self.name);
        Err(Error::new(ErrorKind::Closed, message))
    }

    /// Runs something that does not wait for a peer.
    pub fn with<R: Send>(
        &self,
        py: Python<'_>,
        act: impl FnOnce(&mut T) -> pinlane::Result<R> + Send,
    ) -> Result<R> {
        Ok(py.detach(|| self.enter(act))?)
    }

    /// Runs something that waits. Running out is `TimeoutError`.
    pub fn wait<R: Send>(
        &self,
        py: Python<'_>,
        deadline: Deadline,
        mut attempt: impl FnMut(&mut T, Wait) -> pinlane::Result<R> + Send,
    ) -> Result<R> {
        Ok(deadline.run(py, |wait| self.enter(|handle| attempt(handle, wait)))??)
    }

    /// Hands the handle to `finish`, once. In a forked child there may be nothing to hand over.
    pub fn close(&self, py: Python<'_>, finish: impl FnOnce(T) + Send) {
        self.closing.store(true, Ordering::Relaxed);
        py.detach(|| {
            self.lock()
                .ok()
                .and_then(|mut slot| slot.take())
                .map(finish)
        });
    }
}
