//! Processes and threads.

use crate::error::{Result, error};
use nix::errno::Errno;
use nix::sys::signal::{SigSet, SigmaskHow, Signal, kill};
use std::ffi::OsStr;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::thread::JoinHandle;

/// Says how a process ended, such as `signal 9 (SIGKILL)` or `exit code 3`.
pub fn describe_exit(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exit code {code}"),
        (None, Some(number)) => match Signal::try_from(number) {
            Ok(signal) => format!("signal {number} ({signal})"),
            Err(_) => format!("signal {number}"),
        },
        (None, None) => status.to_string(),
    }
}

/// Ends this process without exit handlers, which a thread inside user code could deadlock.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: `_exit` has no precondition.
    unsafe { libc::_exit(code) }
}

/// Gives a worker its own process group, so that Ctrl-C reaches only the parent.
pub fn prepare_worker(command: &mut Command) {
    command.process_group(0);
}

/// Sets a command's `argv[0]`. An interpreter finds its virtual environment by that.
pub fn set_name(command: &mut Command, name: &OsStr) {
    command.arg0(name);
}

/// Ties a worker's life to this process. On Unix the worker's own watch on its link does that.
pub fn adopt_worker(_worker: &Child) -> Result<()> {
    Ok(())
}

/// Starts a thread that takes no signals, so that they keep reaching the application's threads.
pub(crate) fn spawn_quiet(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let mut blocked = SigSet::all();
    for fault in [
        Signal::SIGSEGV,
        Signal::SIGBUS,
        Signal::SIGILL,
        Signal::SIGFPE,
    ] {
        blocked.remove(fault);
    }
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_BLOCK);
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    if let Ok(before) = before {
        let _ = before.thread_set_mask();
    }
    thread.map_err(|cause| error!(ResourceLimit, "cannot start thread {name}: {cause}"))
}

/// The process at the other end of a link.
#[derive(Clone, Debug)]
pub(crate) struct Peer {
    /// As this process sees it; none if the peer lies outside its pid namespace.
    pid: Option<u32>,
}

impl Peer {
    pub(super) fn new(pid: i32) -> Self {
        Self {
            pid: u32::try_from(pid).ok().filter(|&pid| pid > 0),
        }
    }

    pub(crate) fn pid(&self) -> Option<u32> {
        self.pid
    }

    /// True only if the process is sure to write no more. A reused pid errs on the safe side.
    pub(crate) fn is_gone(&self) -> bool {
        self.pid.is_some_and(|pid| {
            let pid = nix::unistd::Pid::from_raw(pid as i32);
            kill(pid, None) == Err(Errno::ESRCH) || is_zombie(pid.as_raw())
        })
    }
}

/// Whether all of a process's threads have ended, although nobody has waited for it yet.
#[cfg(target_os = "linux")]
fn is_zombie(pid: i32) -> bool {
    use std::os::fd::{FromRawFd, OwnedFd};
    let open = || {
        // SAFETY: the call takes two integers. Kernels before 5.3 answer ENOSYS.
        let fd = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
        // SAFETY: on success the result is a new descriptor that nothing else owns.
        Errno::result(fd).map(|fd| unsafe { OwnedFd::from_raw_fd(fd as _) })
    };
    let mut ended = false;
    if let Ok(handle) = super::Handle::open(open) {
        let source = super::Source(std::os::fd::AsFd::as_fd(&handle));
        let _ = super::wait_any(&[source], Some(std::time::Duration::ZERO), |_| ended = true);
    }
    ended
}

#[cfg(not(target_os = "linux"))]
fn is_zombie(_pid: i32) -> bool {
    false
}
