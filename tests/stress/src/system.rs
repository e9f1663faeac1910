//! Signals, timers, forks and waiting for children.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::ptr::null_mut;
use std::time::Duration;

pub use libc::{SIGCONT, SIGKILL, SIGSTOP};

/// Nanoseconds on a clock that all processes share.
pub fn now() -> u64 {
    let mut time = timespec(Duration::ZERO);
    // SAFETY: the struct outlives the call.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

fn timespec(time: Duration) -> libc::timespec {
    libc::timespec {
        tv_sec: time.as_secs() as _,
        tv_nsec: time.subsec_nanos().into(),
    }
}

/// To a child, or to its group if negative.
pub fn send(pid: i32, signal: i32) {
    // SAFETY: the call takes two integers.
    unsafe { libc::kill(pid, signal) };
}

/// Has the kernel signal this process, at whatever instruction it is then.
pub fn signal_later(signal: i32, delay: Duration) {
    let times = libc::itimerspec {
        it_value: timespec(delay.max(Duration::from_nanos(1))),
        it_interval: timespec(Duration::ZERO),
    };
    // SAFETY: all zeros is a valid event, and the structs outlive the calls.
    unsafe {
        let mut event: libc::sigevent = std::mem::zeroed();
        (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_SIGNAL, signal);
        let mut timer = null_mut();
        let created = libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer);
        assert_eq!(created, 0, "cannot create a timer");
        assert_eq!(libc::timer_settime(timer, 0, &times, null_mut()), 0);
    }
}

/// Makes this process the parent of every descendant that loses its own.
pub fn adopt_orphans() {
    // SAFETY: the call takes integers.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1) }, 0);
}

/// So that a run that fails leaves no process.
pub fn die_with_parent() {
    // SAFETY: the call takes integers.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, SIGKILL) }, 0);
}

/// Runs `body` in a forked child, and returns at once.
pub fn fork(body: impl FnOnce()) {
    // SAFETY: the child runs only the body, and leaves without the parent's exit handlers.
    match unsafe { libc::fork() } {
        0 => {
            body();
            pinlane::internal::process::exit_now(0)
        }
        pid => assert!(pid > 0, "cannot fork"),
    }
}

/// What has happened to a child.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Stopped,
    Killed,
    Exited(i32),
}

/// Waits for any child. None means that there is no child at all.
pub fn next_change() -> Option<(i32, Change)> {
    let mut status = 0;
    // SAFETY: the status outlives the call.
    let pid = unsafe { libc::waitpid(-1, &mut status, libc::WUNTRACED) };
    let status = ExitStatus::from_raw(status);
    let change = match (status.code(), status.signal()) {
        _ if pid < 0 => return None,
        (Some(code), _) => Change::Exited(code),
        (_, Some(SIGKILL)) => Change::Killed,
        (_, None) => Change::Stopped,
        _ => panic!("process {pid} ended with {status}"),
    };
    Some((pid, change))
}

/// Resumes the children that are stopped, and leaves those that have ended for others to wait for.
pub fn resume_children() {
    loop {
        // SAFETY: all zeros is a valid buffer, in which the pid stays zero if no child is stopped.
        let pid = unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(libc::P_ALL, 0, &mut info, libc::WSTOPPED | libc::WNOHANG);
            info.si_pid()
        };
        if pid == 0 {
            return;
        }
        send(pid, SIGCONT);
    }
}
