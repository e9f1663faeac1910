//! One simulated machine: its settings, its libraries and its reports.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{env, fmt, fs};

use crate::{Profile, Report, install};

const SEARCH_PATH: &str = if cfg!(windows) {
    "PATH"
} else {
    "LD_LIBRARY_PATH"
};

/// A simulated machine. Its temporary directory is made on first use and removed on drop.
pub struct Simulator {
    profile: Profile,
    variables: BTreeMap<String, String>,
    without: Vec<String>,
    directory: OnceLock<PathBuf>,
    pub(crate) patience: Duration,
}

impl Simulator {
    /// A machine with the profile's defaults.
    pub fn new(profile: Profile) -> Self {
        Self {
            profile,
            variables: BTreeMap::new(),
            without: Vec::new(),
            directory: OnceLock::new(),
            patience: Duration::from_secs(300),
        }
    }

    /// The machine's profile.
    pub fn profile(&self) -> Profile {
        self.profile
    }

    /// Makes every call of `call` return `code`.
    pub fn fault(self, call: &str, code: i32) -> Self {
        self.add_fault(format!("{call}={code}"))
    }

    /// Makes the `nth` call of `call` in each process return `code`, counting from 1.
    pub fn fault_at(self, call: &str, code: i32, nth: u64) -> Self {
        self.add_fault(format!("{call}={code}@{nth}"))
    }

    /// Makes the `nth` call of `call` in each process, and all later ones, return `code`.
    pub fn fault_from(self, call: &str, code: i32, nth: u64) -> Self {
        self.add_fault(format!("{call}={code}@{nth}+"))
    }

    /// Makes every call of `call` slow.
    pub fn delay(self, call: &str, time: Duration) -> Self {
        self.add_fault(format!("{call}={}ms", time.as_millis()))
    }

    /// Removes an export. A name without `_v2` removes both versions.
    pub fn without_symbol(mut self, symbol: &str) -> Self {
        self.without.push(symbol.to_owned());
        self
    }

    /// Sets the bytes that one process may have registered.
    pub fn pin_budget(self, bytes: usize) -> Self {
        self.env("CUDA_SIM_PIN_BUDGET", bytes)
    }

    /// Sets the bytes that one process may allocate on each device.
    pub fn device_bytes(self, bytes: usize) -> Self {
        self.env("CUDA_SIM_DEVICE_BYTES", bytes)
    }

    /// Keeps polled work pending for `queries` queries, or for `time` after the first one.
    pub fn polls(self, queries: u32, time: Duration) -> Self {
        self.env("CUDA_SIM_POLLS", queries)
            .env("CUDA_SIM_POLL_MS", time.as_millis())
    }

    /// Makes asynchronous copies touch pageable memory late, as they do pinned memory.
    pub fn late_pageable(self) -> Self {
        self.env("CUDA_SIM_PAGEABLE", "late")
    }

    /// Sets `CUDA_VISIBLE_DEVICES`, which is otherwise unset.
    pub fn visible_devices(self, list: &str) -> Self {
        self.env("CUDA_VISIBLE_DEVICES", list)
    }

    /// Sets how long [`run`](crate::run) lets a body take. The default is five minutes.
    pub fn patience(mut self, time: Duration) -> Self {
        self.patience = time;
        self
    }

    /// Sets any other variable for the machine's processes.
    pub fn env(mut self, name: &str, value: impl ToString) -> Self {
        self.variables.insert(name.to_owned(), value.to_string());
        self
    }

    /// Makes `command`, and whatever it starts, run on this machine.
    pub fn apply<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        let inherited = env::var_os(SEARCH_PATH).unwrap_or_default();
        let others = env::split_paths(&inherited).filter(|path| !path.as_os_str().is_empty());
        let search = env::join_paths([self.directory().join("lib")].into_iter().chain(others));
        command
            .env(
                SEARCH_PATH,
                search.expect("the temporary directory fits a search path"),
            )
            .env_remove("CUDA_VISIBLE_DEVICES")
            .env("CUDA_SIM_PROFILE", self.profile.facts().name)
            .env("CUDA_SIM_REPORTS", self.directory().join("reports"))
            .env("CUDA_SIM_MISSING", self.without.join(","))
            .envs(&self.variables)
    }

    /// What the machine's processes, living and dead, have done so far.
    pub fn report(&self) -> Report {
        Report::read(&self.directory().join("reports"))
    }

    fn add_fault(mut self, rule: String) -> Self {
        let rules = self
            .variables
            .entry("CUDA_SIM_FAULTS".to_owned())
            .or_default();
        *rules += &format!("{rule},");
        self
    }

    pub(crate) fn directory(&self) -> &Path {
        static MADE: AtomicU32 = AtomicU32::new(0);
        self.directory.get_or_init(|| {
            let directory = loop {
                let number = MADE.fetch_add(1, Ordering::Relaxed);
                let path = env::temp_dir().join(format!("sim-cuda-{}-{number}", process::id()));
                match fs::create_dir(&path) {
                    Ok(()) => break path,
                    Err(_) if path.exists() => {}
                    Err(error) => panic!("cannot create {}: {error}", path.display()),
                }
            };
            fs::create_dir(directory.join("reports")).expect("create the report directory");
            install(&directory.join("lib"), self.profile, &self.without)
                .expect("install the simulator");
            directory
        })
    }
}

impl From<Profile> for Simulator {
    fn from(profile: Profile) -> Self {
        Self::new(profile)
    }
}

impl fmt::Debug for Simulator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} {:?} without {:?}",
            self.profile.facts().name,
            self.variables,
            self.without
        )
    }
}

impl Drop for Simulator {
    fn drop(&mut self) {
        if let Some(directory) = self.directory.get() {
            let _ = fs::remove_dir_all(directory);
        }
    }
}
