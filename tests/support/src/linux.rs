//! Counters from `/proc`, limits, forks and namespaces.

use std::fs;
use std::process::{Command, Stdio};

/// The descriptors that this process has open.
pub fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd")
        .expect("list descriptors")
        .count()
}

/// The threads of this process.
pub fn threads() -> usize {
    fs::read_dir("/proc/self/task")
        .expect("list threads")
        .count()
}

/// The lines of this process's memory map that are pinlane's.
pub fn mappings() -> Vec<String> {
    let maps = fs::read_to_string("/proc/self/maps").expect("read the map");
    let ours = |line: &&str| line.contains("/dev/shm/pinlane") || line.contains("memfd:pinlane");
    maps.lines().filter(ours).map(str::to_owned).collect()
}

/// The names in `/dev/shm`.
pub fn shm_names() -> Vec<String> {
    let entries = fs::read_dir("/dev/shm").expect("list /dev/shm");
    entries
        .map(|entry| {
            entry
                .expect("an entry")
                .file_name()
                .to_string_lossy()
                .into_owned()
        })
        .collect()
}

/// The bytes in use in `/dev/shm`, named or not.
pub fn shm_bytes() -> u64 {
    // SAFETY: all zeros is a valid buffer, and the path is a C string.
    let status = unsafe {
        let mut status: libc::statvfs = std::mem::zeroed();
        assert_eq!(libc::statvfs(c"/dev/shm".as_ptr(), &mut status), 0);
        status
    };
    (status.f_blocks - status.f_bfree) * status.f_frsize
}

/// As `ulimit -n`.
pub fn limit_descriptors(count: u64) {
    let limit = libc::rlimit {
        rlim_cur: count,
        rlim_max: count,
    };
    // SAFETY: the struct outlives the call.
    assert_eq!(unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &limit) }, 0);
}

/// The words that run a command with an empty `/dev/shm` of its own, of a size such as `16m`.
pub fn with_own_shm(size: &str) -> [&str; 6] {
    let script = r#"mount -t tmpfs -o size="$0" tmpfs /dev/shm && exec "$@""#;
    ["unshare", "-m", "sh", "-c", script, size]
}

/// The words that run a command as process 1 of a pid namespace of its own.
pub const AS_PID_1: [&str; 5] = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"];

/// Whether this user may use a wrapper. If not, the calling test is reported as skipped.
pub fn can_run(wrapper: &[&str]) -> bool {
    let mut command = Command::new(wrapper[0]);
    let status = command
        .args(&wrapper[1..])
        .arg("true")
        .stderr(Stdio::null())
        .status();
    let works = status.is_ok_and(|status| status.success());
    if !works {
        crate::report_skipped(&format!("`{}` is not allowed here", wrapper[..2].join(" ")));
    }
    works
}

/// A forked child, which waits for [`finish`](Self::finish) and then runs its body.
pub struct Forked {
    pid: i32,
    go: std::io::PipeWriter,
}

impl Forked {
    /// Forks. Use it in a [`Role`](crate::Role), where no other test's threads hold locks.
    pub fn new(body: impl FnOnce()) -> Self {
        use std::io::Read;
        let (mut wait, go) = std::io::pipe().expect("make a pipe");
        // SAFETY: the child runs only the body, and leaves without the parent's exit handlers.
        let pid = unsafe { libc::fork() };
        assert!(pid >= 0, "cannot fork");
        if pid == 0 {
            drop(go);
            let _ = wait.read(&mut [0]);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(body));
            pinlane::internal::process::exit_now(i32::from(outcome.is_err()));
        }
        // The body's captures are the child's; the parent's copies are dropped here.
        Self { pid, go }
    }

    /// Its process id.
    pub fn id(&self) -> i32 {
        self.pid
    }

    /// Lets the body run, and waits for it to pass.
    #[track_caller]
    pub fn finish(mut self) {
        std::io::Write::write_all(&mut self.go, &[0]).expect("the child waits");
        let mut status = 0;
        // SAFETY: the process is our child, and the status outlives the call.
        assert_eq!(unsafe { libc::waitpid(self.pid, &mut status, 0) }, self.pid);
        assert_eq!(status, 0, "the forked child failed");
    }
}
