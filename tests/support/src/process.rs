//! What tests do to their own processes, alike on every platform.

pub use platform::*;

/// Ends this process by a bad memory access.
pub fn crash() -> ! {
    // SAFETY: nothing is mapped there, so the write only ends the process.
    unsafe { std::ptr::dangling_mut::<u8>().write_volatile(0) };
    unreachable!("the first page is writable")
}

#[cfg(unix)]
mod platform {
    use std::time::Duration;

    /// Is in the description of an end by [`kill`].
    pub const KILLED: &str = "SIGKILL";
    /// Is in the description of an end by [`crash`](super::crash).
    pub const CRASHED: &str = "SIGSEGV";

    fn signal(pid: u32, signal: i32) -> bool {
        // SAFETY: the call takes two integers.
        unsafe { libc::kill(pid as i32, signal) == 0 }
    }

    /// Ends a process outright.
    pub fn kill(pid: u32) {
        assert!(signal(pid, libc::SIGKILL));
    }

    /// Stops all of a process's threads.
    pub fn pause(pid: u32) {
        assert!(signal(pid, libc::SIGSTOP));
    }

    /// Undoes [`pause`].
    pub fn resume(pid: u32) {
        assert!(signal(pid, libc::SIGCONT));
    }

    /// Whether a process is there at all, even as a zombie.
    pub fn exists(pid: u32) -> bool {
        signal(pid, 0)
    }

    /// Where nobody reaps orphans, they stay as zombies.
    pub fn is_running(pid: u32) -> bool {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"));
        exists(pid) && !stat.is_ok_and(|stat| stat.contains(") Z"))
    }

    /// Whether an event loop would wake for this `raw_descriptor()` within `wait`.
    pub fn is_readable(descriptor: i64, wait: Duration) -> bool {
        let mut entry = libc::pollfd {
            fd: descriptor as i32,
            events: libc::POLLIN,
            revents: 0,
        };
        // SAFETY: the entry outlives the call.
        unsafe { libc::poll(&mut entry, 1, wait.as_millis() as i32) == 1 }
    }
}

#[cfg(windows)]
mod platform {
    use std::time::Duration;
    use windows_sys::Win32::Foundation::{CloseHandle, HANDLE, WAIT_OBJECT_0};
    use windows_sys::Win32::System::Threading::{
        OpenProcess, PROCESS_ALL_ACCESS, TerminateProcess, WaitForSingleObject,
    };

    pub use is_running as exists;

    /// Is in the description of an end by [`kill`].
    pub const KILLED: &str = "exit code 137";
    /// Is in the description of an end by [`crash`](super::crash).
    pub const CRASHED: &str = "status 0xc0000005 (access violation)";

    #[link(name = "ntdll")]
    unsafe extern "system" {
        safe fn NtSuspendProcess(process: HANDLE) -> i32;
        safe fn NtResumeProcess(process: HANDLE) -> i32;
    }

    fn with_process<T>(pid: u32, act: impl FnOnce(HANDLE) -> T) -> Option<T> {
        // SAFETY: the call takes integers.
        let process = unsafe { OpenProcess(PROCESS_ALL_ACCESS, 0, pid) };
        let outcome = (!process.is_null()).then(|| act(process))?;
        // SAFETY: the handle was opened above.
        unsafe { CloseHandle(process) };
        Some(outcome)
    }

    /// Ends a process outright.
    pub fn kill(pid: u32) {
        // SAFETY: the handle is open.
        with_process(pid, |process| unsafe { TerminateProcess(process, 137) }).expect("it exists");
    }

    /// Stops all of a process's threads.
    pub fn pause(pid: u32) {
        assert_eq!(with_process(pid, |it| NtSuspendProcess(it)), Some(0));
    }

    /// Undoes [`pause`].
    pub fn resume(pid: u32) {
        assert_eq!(with_process(pid, |it| NtResumeProcess(it)), Some(0));
    }

    /// Whether a process has not ended yet.
    pub fn is_running(pid: u32) -> bool {
        with_process(pid, |process| is_readable(process as i64, Duration::ZERO)) == Some(false)
    }

    /// Whether an event loop would wake for this `raw_descriptor()` within `wait`.
    pub fn is_readable(descriptor: i64, wait: Duration) -> bool {
        // SAFETY: waiting on a handle that is not open only fails.
        unsafe { WaitForSingleObject(descriptor as _, wait.as_millis() as u32) == WAIT_OBJECT_0 }
    }
}
