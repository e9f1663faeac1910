//! Reads the files in which simulated processes record what they did.

use std::collections::BTreeMap;
use std::path::Path;
use std::{env, fs, process};

use crate::profile::base_name;

/// Something that the real driver leaves undefined, or gets wrong in silence.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Violation {
    /// The rule that was broken, such as `free-before-close`.
    pub kind: String,
    /// The addresses and calls involved.
    pub message: String,
}

/// What one process has done. All is zero for one that never called the driver or NVML.
#[derive(Clone, Debug, Default)]
pub struct Process {
    /// The process id.
    pub pid: u32,
    /// The rules it broke, oldest first.
    pub violations: Vec<Violation>,
    counters: BTreeMap<String, u64>,
}

impl Process {
    /// What the calling process has done so far.
    pub fn current() -> Self {
        Report::current().process(process::id())
    }

    /// Any counter of the report, such as `bytes.download`.
    pub fn counter(&self, key: &str) -> u64 {
        self.counters.get(key).copied().unwrap_or(0)
    }

    /// Calls of an entry point, failed ones included. A `_v2` suffix makes no difference.
    pub fn calls(&self, name: &str) -> u64 {
        self.counter(&format!("call.{}", base_name(name)))
    }

    /// The `cu*` entry points that it called, each with its count.
    pub fn each_call(&self) -> impl Iterator<Item = (&str, u64)> {
        self.group("call.")
            .filter(|&(name, count)| name.starts_with("cu") && count > 0)
    }

    /// Calls of all `cu*` entry points together.
    pub fn driver_calls(&self) -> u64 {
        self.group("call.cu").map(|(_, count)| count).sum()
    }

    /// How often a context was created on a device, numbered as in the machine.
    pub fn contexts(&self, device: usize) -> u64 {
        self.counter(&format!("contexts.{device}"))
    }

    /// How many of a kind of resource, such as `registration`, it has not released.
    pub fn live(&self, kind: &str) -> u64 {
        self.counter(&format!("live.{kind}"))
    }

    /// Whether it ended through `exit` or by returning from `main`.
    pub fn exited(&self) -> bool {
        self.counter("process.exited") != 0
    }

    /// What it had not released when it exited. A killed or running process has leaked nothing.
    pub fn leaks(&self) -> Vec<String> {
        // After a permanent error, the driver refuses to release anything.
        let could_release = self.exited() && self.counter("process.failed") == 0;
        let left = self
            .group("live.")
            .filter(|&(_, count)| count > 0 && could_release);
        left.map(|(kind, count)| format!("{count} {kind}"))
            .collect()
    }

    fn group(&self, prefix: &str) -> impl Iterator<Item = (&str, u64)> {
        self.counters
            .iter()
            .filter_map(move |(key, &count)| Some((key.strip_prefix(prefix)?, count)))
    }

    fn add_line(&mut self, line: &str) {
        let Some((key, rest)) = line.split_once(' ') else {
            return;
        };
        if key == "violation" {
            let (kind, message) = rest.split_once(' ').unwrap_or((rest, ""));
            self.violations.push(Violation {
                kind: kind.to_owned(),
                message: message.to_owned(),
            });
        } else if let Ok(count) = rest.trim().parse::<u64>() {
            *self.counters.entry(key.to_owned()).or_default() += count;
        }
    }
}

/// What all processes of one simulated machine have done.
#[derive(Clone, Debug, Default)]
pub struct Report {
    processes: BTreeMap<u32, Process>,
}

impl Report {
    /// The report of the machine on which the calling process runs.
    pub fn current() -> Self {
        let directory =
            env::var_os("CUDA_SIM_REPORTS").expect("this process runs under the simulator");
        Self::read(Path::new(&directory))
    }

    /// Reads a directory that `CUDA_SIM_REPORTS` named.
    pub fn read(directory: &Path) -> Self {
        let mut report = Self::default();
        for entry in fs::read_dir(directory).expect("list the reports") {
            let path = entry.expect("list the reports").path();
            let name = path
                .file_name()
                .and_then(|name| name.to_str()?.strip_suffix(".report"));
            let Some(pid) = name.and_then(|name| name.split('-').next()?.parse().ok()) else {
                continue;
            };
            let process = report.processes.entry(pid).or_default();
            process.pid = pid;
            for line in fs::read_to_string(&path).expect("read a report").lines() {
                process.add_line(line);
            }
        }
        report
    }

    /// The processes that called the driver or NVML.
    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.processes.values()
    }

    /// One process, whether or not it made any call.
    pub fn process(&self, pid: u32) -> Process {
        self.processes.get(&pid).cloned().unwrap_or(Process {
            pid,
            ..Process::default()
        })
    }

    /// Calls of an entry point in all processes.
    pub fn calls(&self, name: &str) -> u64 {
        self.processes().map(|process| process.calls(name)).sum()
    }

    /// Contexts that any process ever created on a device.
    pub fn contexts(&self, device: usize) -> u64 {
        self.processes()
            .map(|process| process.contexts(device))
            .sum()
    }

    /// The violations of all processes.
    pub fn violations(&self) -> Vec<&Violation> {
        self.processes()
            .flat_map(|process| &process.violations)
            .collect()
    }

    /// Whether any process broke the rule `kind`.
    pub fn has_violation(&self, kind: &str) -> bool {
        self.violations()
            .iter()
            .any(|violation| violation.kind == kind)
    }

    /// The leaks of all processes.
    pub fn leaks(&self) -> Vec<String> {
        self.processes().flat_map(Process::leaks).collect()
    }

    /// Panics if any process broke a rule or leaked.
    #[track_caller]
    pub fn assert_clean(&self) {
        for process in self.processes() {
            let (pid, violations, leaks) = (process.pid, &process.violations, process.leaks());
            assert!(
                violations.is_empty(),
                "process {pid} broke the driver's rules: {violations:#?}"
            );
            assert!(leaks.is_empty(), "process {pid} leaked {leaks:?}");
        }
    }
}
