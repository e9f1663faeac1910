//! Starting and ending one worker, be it a process or a thread.

use std::env;
use std::process::{Child, Command};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use pinlane::internal::process::{adopt_worker, describe_exit, prepare_worker};
use pinlane::{Error, Result};

use crate::dataset::{DatasetResult, Source};
use crate::error::fault;
use crate::worker::{ADDRESS_VARIABLE, work_at};

type Launch = dyn FnMut(String) -> Result<Member> + Send;

/// Starts workers, at the loader's start and whenever one is replaced.
pub(crate) struct Launcher(Box<Launch>);

impl Launcher {
    pub fn processes(mut command: Command) -> Self {
        prepare_worker(&mut command);
        let home = env::current_dir().ok();
        Self(Box::new(move |address| {
            // Relative paths must mean to a replacement what they meant to its forerunner.
            if let Some(home) = &home
                && env::current_dir().ok().as_ref() != Some(home)
            {
                let directory = command.get_current_dir().map(|given| home.join(given));
                command.current_dir(directory.as_ref().unwrap_or(home));
            }
            let child = command.env(ADDRESS_VARIABLE, address).spawn();
            let program = command.get_program();
            let mut child = child.map_err(|error| {
                Error::from(error).context(format_args!("cannot start the worker {program:?}"))
            })?;
            if let Err(error) = adopt_worker(&child) {
                let _ = child.kill().and_then(|()| child.wait());
                return Err(error);
            }
            Ok(Member::Process(child))
        }))
    }

    /// Each thread gets the next of `datasets`.
    pub fn threads<Kind, D: Source<Kind> + Send + 'static>(
        datasets: impl Iterator<Item = D> + Send + 'static,
    ) -> Self {
        Self::threads_with(datasets.map(|dataset| || Ok(dataset)))
    }

    /// Each thread builds its dataset with the next of `builds`.
    pub fn threads_with<Kind, D: Source<Kind>>(
        mut builds: impl Iterator<Item: FnOnce() -> DatasetResult<D> + Send + 'static> + Send + 'static,
    ) -> Self {
        Self(Box::new(move |address| {
            let spent = || fault!(Unsupported, "the dataset was lost with its only thread");
            let build = builds.next().ok_or_else(spent)?;
            let builder = thread::Builder::new().name("pinlane-worker".into());
            let thread = builder.spawn(move || work_at(&address, build));
            let failed = |error| fault!(ResourceLimit, "cannot start a worker thread: {error}");
            thread.map(Member::Thread).map_err(failed)
        }))
    }

    pub(super) fn launch(&mut self, address: String) -> Result<Member> {
        (self.0)(address)
    }
}

pub(super) enum Member {
    Process(Child),
    Thread(JoinHandle<Result<()>>),
    /// Ended and waited for.
    Gone {
        pid: Option<u32>,
        code: Option<i32>,
        /// Such as "ended with signal 9 (SIGKILL)". `None` if it had to be stopped or left behind.
        how: Option<String>,
    },
}

impl Member {
    pub fn pid(&self) -> Option<u32> {
        match self {
            Self::Process(child) => Some(child.id()),
            Self::Thread(_) => None,
            Self::Gone { pid, .. } => *pid,
        }
    }

    /// The exit code of a process that has ended by itself.
    pub fn exit_code(&mut self) -> Option<i32> {
        match self {
            Self::Process(child) => child.try_wait().ok()??.code(),
            Self::Thread(_) => None,
            Self::Gone { code, .. } => *code,
        }
    }

    pub fn has_exited(&mut self) -> bool {
        match self {
            // An application that ignores SIGCHLD leaves nothing to wait for, which is an error.
            Self::Process(child) => !matches!(child.try_wait(), Ok(None)),
            Self::Thread(thread) => thread.is_finished(),
            Self::Gone { .. } => true,
        }
    }

    /// Gives it until `deadline` to end. Then a process is killed; a thread cannot be, and ends
    /// when the dataset's code returns. Says how it ended, if it did so by itself.
    pub fn reap(&mut self, deadline: Instant) -> Option<String> {
        let mut nap = Duration::from_micros(100);
        while !self.has_exited() && Instant::now() < deadline {
            thread::sleep(nap);
            nap = (nap * 2).min(Duration::from_millis(5));
        }
        let (pid, has_exited, code) = (self.pid(), self.has_exited(), self.exit_code());
        let gone = |how| Self::Gone { pid, code, how };
        let how = match std::mem::replace(self, gone(None)) {
            Self::Process(mut child) if has_exited => {
                let status = child.wait().ok();
                status.map(|status| format!("ended with {}", describe_exit(status)))
            }
            Self::Process(mut child) => {
                let _ = child.kill().and_then(|()| child.wait());
                None
            }
            Self::Thread(thread) if has_exited => match thread.join() {
                Ok(Ok(())) => None,
                Ok(Err(error)) => Some(format!("ended with an error ({error})")),
                Err(_) => Some("panicked".into()),
            },
            Self::Thread(_) => None,
            Self::Gone { how, .. } => how,
        };
        *self = gone(how.clone());
        how
    }
}
