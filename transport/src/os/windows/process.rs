//! Processes and threads.

use super::user::{own_user, user_of};
use super::{Handle, Outcome, check, failure};
use crate::error::{Result, bail, error};
use std::os::windows::io::AsRawHandle;
use std::os::windows::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::ptr::null;
use std::sync::OnceLock;
use std::thread::JoinHandle;
use windows_sys::Win32::Foundation::{
    ERROR_ACCESS_DENIED, ERROR_INVALID_PARAMETER, STATUS_ACCESS_VIOLATION, STATUS_CONTROL_C_EXIT,
    STATUS_DLL_NOT_FOUND, STATUS_STACK_BUFFER_OVERRUN, STATUS_STACK_OVERFLOW,
};
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_BREAKAWAY_OK,
    JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE, JOBOBJECT_EXTENDED_LIMIT_INFORMATION,
    JobObjectExtendedLimitInformation, SetInformationJobObject,
};
use windows_sys::Win32::System::Threading::{
    CREATE_NEW_PROCESS_GROUP, GetCurrentProcess, OpenProcess, PROCESS_DUP_HANDLE,
    PROCESS_QUERY_LIMITED_INFORMATION, PROCESS_SYNCHRONIZE, TerminateProcess,
};

/// Says how a process ended, such as `exit code 3` or `status 0xc0000005 (access violation)`.
pub fn describe_exit(status: ExitStatus) -> String {
    let code = status.code().unwrap_or_default();
    let meaning = match code {
        STATUS_ACCESS_VIOLATION => "access violation",
        STATUS_CONTROL_C_EXIT => "Ctrl-C",
        STATUS_DLL_NOT_FOUND => "a library is missing",
        STATUS_STACK_BUFFER_OVERRUN => "abort",
        STATUS_STACK_OVERFLOW => "stack overflow",
        ..-0xffff => return format!("status {code:#x}"),
        _ => return format!("exit code {code}"),
    };
    format!("status {code:#x} ({meaning})")
}

/// Ends this process without exit handlers, which a thread inside user code could deadlock.
pub fn exit_now(code: i32) -> ! {
    // SAFETY: the pseudo-handle is always valid, and the call does not return.
    unsafe { TerminateProcess(GetCurrentProcess(), code as u32) };
    std::process::abort()
}

/// Gives a worker its own process group, so that Ctrl-C reaches only the parent.
pub fn prepare_worker(command: &mut Command) {
    command.creation_flags(CREATE_NEW_PROCESS_GROUP);
}

/// On Windows a program's name is always its path.
pub fn set_name(_command: &mut Command, _name: &std::ffi::OsStr) {}

/// Ties a worker's life to this process, through a job that the system ends with its last handle.
pub fn adopt_worker(worker: &Child) -> Result<()> {
    static JOB: OnceLock<Outcome<Handle>> = OnceLock::new();
    let assigned = JOB.get_or_init(create_job).clone().and_then(|job| {
        // SAFETY: both handles are open.
        check(unsafe { AssignProcessToJobObject(job.raw(), worker.as_raw_handle()) })
    });
    match assigned {
        // The worker has ended already, or is in another job. Its watchdog still ends it.
        Ok(()) | Err(ERROR_ACCESS_DENIED) => Ok(()),
        Err(code) => Err(failure("tie a worker to this process", code)),
    }
}

fn create_job() -> Outcome<Handle> {
    let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    limits.BasicLimitInformation.LimitFlags =
        JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_BREAKAWAY_OK;
    let (class, len) = (JobObjectExtendedLimitInformation, size_of_val(&limits));
    // SAFETY: the job is new, and the limits are of the stated class and length.
    unsafe {
        let job = Handle::own(CreateJobObjectW(null(), null()))?;
        let limits = (&raw const limits).cast();
        check(SetInformationJobObject(
            job.raw(),
            class,
            limits,
            len as u32,
        ))?;
        Ok(job)
    }
}

/// Starts a thread. Windows has no signals to keep from it.
pub(crate) fn spawn_quiet(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let thread = std::thread::Builder::new().name(name.into()).spawn(work);
    thread.map_err(|cause| error!(ResourceLimit, "cannot start thread {name}: {cause}"))
}

/// The process at the other end of a link. Its id is not reused while this exists.
#[derive(Clone, Debug)]
pub(crate) struct Peer {
    pid: u32,
    pub(super) process: Handle,
}

impl Peer {
    /// Opens a process, which must be this user's. The kind is `PeerDied` if it no longer exists.
    pub(super) fn open(pid: u32) -> Result<Self> {
        // SAFETY: on success the result is a new handle that nothing else owns.
        let open = |access| unsafe { Handle::own(OpenProcess(access, 0, pid)) };
        let watch = PROCESS_QUERY_LIMITED_INFORMATION | PROCESS_SYNCHRONIZE;
        // An elevated process grants only the second, which is all that a sender needs.
        let process = open(watch | PROCESS_DUP_HANDLE).or_else(|_| open(watch));
        let (user, process) = match process.and_then(|process| Ok((user_of(&process)?, process))) {
            Ok(found) => found,
            Err(ERROR_INVALID_PARAMETER) => bail!(PeerDied, "process {pid} has ended"),
            Err(code) => return Err(failure(format_args!("identify process {pid}"), code)),
        };
        let own = own_user()?;
        if user != own {
            bail!(
                PermissionDenied,
                "a channel joins processes of one user, but these are users {own} and {user}"
            );
        }
        Ok(Self { pid, process })
    }

    pub(crate) fn pid(&self) -> Option<u32> {
        Some(self.pid)
    }

    /// True only if the process is sure to write no more.
    pub(crate) fn is_gone(&self) -> bool {
        self.process.is_signalled()
    }
}
