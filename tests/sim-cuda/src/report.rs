//! The text file in which a process records what it does.
//!
//! Counters are lines of a fixed width at the start of the file, rewritten through a shared mapping,
//! so they cost no system call and survive a kill. Violations are appended after them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::process;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::os::Pages;

const LINES: usize = 192;
const KEY_WIDTH: usize = 48;
const LINE_WIDTH: usize = 64;
/// A broken loop must not fill the disk.
const MOST_VIOLATIONS_OF_A_KIND: u32 = 20;

pub struct Report {
    file: Option<(PathBuf, Pages)>,
    /// Each counter's line and value.
    counters: BTreeMap<(&'static str, &'static str), (usize, u64)>,
    violations: BTreeMap<&'static str, u32>,
}

impl Report {
    pub fn new(directory: Option<&Path>) -> Self {
        let file = directory.and_then(|directory| {
            // A worker may outlive the test that owned the directory.
            let complain =
                |error: &_| eprintln!("sim-cuda: no report in {}: {error}", directory.display());
            create(directory).inspect_err(complain).ok()
        });
        Self {
            file,
            counters: BTreeMap::new(),
            violations: BTreeMap::new(),
        }
    }

    /// Changes the counter `group.name`, and returns its new value.
    pub fn add(&mut self, group: &'static str, name: &'static str, change: i64) -> u64 {
        let unused = self.counters.len();
        let (line, value) = self.counters.entry((group, name)).or_insert((unused, 0));
        *value = value.wrapping_add_signed(change);
        if let Some((_, pages)) = &self.file {
            if *line == unused {
                store(
                    pages,
                    *line,
                    0,
                    format!("{:KEY_WIDTH$}", format!("{group}.{name}")).as_bytes(),
                );
            }
            let mut text = *b"              0\n";
            let mut rest = *value;
            for digit in text
                .iter_mut()
                .rev()
                .skip(1)
                .take(value.checked_ilog10().map_or(1, |n| n + 1) as usize)
            {
                *digit = b'0' + (rest % 10) as u8;
                rest /= 10;
            }
            store(pages, *line, KEY_WIDTH, &text);
        }
        *value
    }

    pub fn acquired(&mut self, kind: &'static str) {
        self.add("live", kind, 1);
    }

    pub fn released(&mut self, kind: &'static str) {
        self.add("live", kind, -1);
    }

    pub fn violation(&mut self, kind: &'static str, message: &str) {
        let count = self.violations.entry(kind).or_default();
        if *count == MOST_VIOLATIONS_OF_A_KIND {
            return;
        }
        *count += 1;
        let line = format!("violation {kind} {message}\n");
        let _ = io::stderr().write_all(format!("sim-cuda[{}]: {line}", process::id()).as_bytes());
        if let Some((path, _)) = &self.file {
            let _ = File::options()
                .append(true)
                .open(path)
                .and_then(|mut file| file.write_all(line.as_bytes()));
        }
    }
}

fn create(directory: &Path) -> io::Result<(PathBuf, Pages)> {
    let mut number = 0;
    loop {
        let path = directory.join(format!("{}-{number}.report", process::id()));
        match File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(&path)
        {
            Ok(mut file) => {
                file.write_all(format!("{:>LINE_WIDTH$}", "\n").repeat(LINES).as_bytes())?;
                return Ok((path, Pages::of_file(&file, LINES * LINE_WIDTH)?));
            }
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            Err(error) => return Err(error),
        }
    }
}

/// Writes eight characters at a time, so that a reader does not see half of a carry.
fn store(pages: &Pages, line: usize, column: usize, text: &[u8]) {
    assert!(
        line < LINES && column + text.len() <= LINE_WIDTH,
        "the report is full"
    );
    let words = (pages.address() + line * LINE_WIDTH + column) as *const AtomicU64;
    for (index, &word) in text.as_chunks().0.iter().enumerate() {
        // SAFETY: the word is aligned, and inside the mapping by the check above.
        unsafe { &*words.add(index) }.store(u64::from_ne_bytes(word), Ordering::Release);
    }
}
