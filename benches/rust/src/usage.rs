//! What this process and its children have used, from `/proc`.

use crate::Result;
use std::fs;
use std::process::{Command, Stdio};

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub own_cpu_seconds: f64,
    pub tree_cpu_seconds: f64,
    pub page_faults: u64,
    pub descriptors: usize,
}

fn threads_of(pid: u32) -> Result<Vec<std::path::PathBuf>> {
    Ok(fs::read_dir(format!("/proc/{pid}/task"))?
        .flatten()
        .map(|task| task.path())
        .collect())
}

/// This process, then its children.
pub fn tree() -> Result<Vec<u32>> {
    let mut pids = vec![std::process::id()];
    for entry in fs::read_dir("/proc")?.flatten() {
        let pid = entry.file_name().to_string_lossy().parse().unwrap_or(0);
        if stat_field(pid, 4).is_ok_and(|parent| parent == u64::from(pids[0])) {
            pids.push(pid);
        }
    }
    Ok(pids)
}

/// A field of `/proc/PID/stat`, numbered as in proc(5).
fn stat_field(pid: u32, number: usize) -> Result<u64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let field = stat
        .rsplit(") ")
        .next()
        .and_then(|rest| rest.split(' ').nth(number - 3));
    Ok(field.ok_or("a short stat file")?.parse()?)
}

impl Usage {
    pub fn of(tree: &[u32]) -> Result<Self> {
        let mut usage = Self::default();
        for &pid in tree.iter().rev() {
            usage.own_cpu_seconds = 0.0;
            for thread in threads_of(pid)? {
                let times = fs::read_to_string(thread.join("schedstat")).unwrap_or_default();
                usage.own_cpu_seconds += times
                    .split(' ')
                    .next()
                    .and_then(|ns| ns.parse().ok())
                    .unwrap_or(0.0)
                    / 1e9;
            }
            usage.tree_cpu_seconds += usage.own_cpu_seconds;
            usage.page_faults += stat_field(pid, 10)? + stat_field(pid, 12)?;
            usage.descriptors += fs::read_dir(format!("/proc/{pid}/fd"))?.count();
        }
        Ok(usage)
    }
}

/// The machine's shared memory, in bytes.
pub fn shared_memory() -> Result<u64> {
    let text = fs::read_to_string("/proc/meminfo")?;
    let line = text.lines().find_map(|line| line.strip_prefix("Shmem:"));
    Ok(1024
        * line
            .ok_or("no Shmem line")?
            .trim_end_matches("kB")
            .trim()
            .parse::<u64>()?)
}

/// The calls that map memory or make a descriptor, made by `tree` during `work`. None without strace.
pub fn mapping_calls(tree: &[u32], work: impl FnOnce() -> Result) -> Result<Option<usize>> {
    let log = std::env::temp_dir().join(pinlane::unique_name());
    let mut strace = Command::new("strace");
    strace
        .args(["-f", "-qq", "-e", "signal=none", "-o"])
        .arg(&log)
        .stderr(Stdio::null());
    strace.args(["-e", "trace=mmap,openat,memfd_create,fallocate,getppid"]);
    strace.args(tree.iter().map(|pid| format!("-p{pid}")));
    let Ok(mut strace) = strace.spawn() else {
        return Ok(None);
    };
    std::thread::sleep(std::time::Duration::from_millis(500));
    // This call shows that the trace was on.
    let _ = std::os::unix::process::parent_id();
    work()?;
    // SAFETY: the call takes two integers, and the process is our child.
    unsafe { libc::kill(strace.id() as i32, libc::SIGINT) };
    strace.wait()?;
    let calls = fs::read_to_string(&log).unwrap_or_default();
    let _ = fs::remove_file(log);
    let is_counted = |line: &&str| !line.contains("getppid") && !line.contains("resumed");
    Ok(calls
        .contains("getppid")
        .then(|| calls.lines().filter(is_counted).count()))
}
