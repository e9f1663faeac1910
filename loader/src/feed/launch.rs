//! Starting and ending one worker, be it a process or a thread.

use std::env;
use std::process::{Child, Command};
use std::thread::{self, JoinHandle};

use pinlane::internal::process::{adopt_worker, describe_exit, prepare_worker};
use pinlane::{Error, Result};

use crate::dataset::{DatasetResult, Source};
use crate::error::fault;
use crate::supervisor::Life;
use crate::worker::{ADDRESS_VARIABLE, NO_LOADER, work_at};

type Launch = dyn FnMut(String) -> Result<Handle> + Send;

/// Starts workers, at the loader's start and whenever one is replaced.
pub(crate) struct Launcher(Box<Launch>);

impl Launcher {
    pub fn processes(mut command: Command) -> Self {
        prepare_worker(&mut command);
        let home = env::current_dir().ok();
        Self(Box::new(move |address| {
            // Relative paths must mean to a replacement what they meant to its predecessor.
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
            Ok(Handle::Process(child))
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
            thread.map(Handle::Thread).map_err(failed)
        }))
    }

    pub(super) fn launch(&mut self, address: String) -> Result<Handle> {
        (self.0)(address)
    }
}

pub(super) enum Handle {
    Process(Child),
    Thread(JoinHandle<Result<()>>),
    /// Not started yet, or ended and waited for.
    None,
}

impl Handle {
    pub fn pid(&self) -> Option<u32> {
        match self {
            Self::Process(child) => Some(child.id()),
            _ => None,
        }
    }

    /// Never waits. A thread says only once how it ended.
    pub fn check(&mut self) -> Life {
        match self {
            Self::Process(child) => match child.try_wait() {
                Ok(None) => Life::Running(Some(child.id())),
                Ok(Some(status)) if status.code() == Some(NO_LOADER) => Life::Ended(Some(format!(
                    "ended with exit code {NO_LOADER} (`serve` could not find this loader, as \
                     from another user or container)"
                ))),
                Ok(Some(status)) => {
                    Life::Ended(Some(format!("ended with {}", describe_exit(status))))
                }
                // An application that ignores SIGCHLD leaves nothing to wait for.
                Err(_) => Life::Ended(None),
            },
            Self::Thread(thread) if !thread.is_finished() => Life::Running(None),
            _ => Life::Ended(match std::mem::replace(self, Self::None) {
                Self::Thread(thread) => match thread.join() {
                    Ok(outcome) => outcome
                        .err()
                        .map(|it| format!("ended with an error ({it})")),
                    Err(_) => Some("panicked".into()),
                },
                _ => None,
            }),
        }
    }

    /// A thread cannot be killed. It ends when the dataset's code returns.
    pub fn kill(&mut self) {
        if let (Life::Running(_), Self::Process(child)) = (self.check(), self) {
            let _ = child.kill().and_then(|()| child.wait());
        }
    }
}
