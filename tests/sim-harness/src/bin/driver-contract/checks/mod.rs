//! The checks. An answer is a few words: a result code for a call (0 is success), or a value.

mod capture;
mod contexts;
mod ipc;
mod memory;
mod ordering;
#[cfg(target_os = "linux")]
mod unix;

use std::fmt;
use std::process::ExitStatus;

use sim_harness::Facts;
use sim_harness::cuda::{self, Result, Stream};

const MIB: usize = 1 << 20;
const PAGE: usize = 1 << 16;

pub struct Check {
    pub name: &'static str,
    pub observe: fn() -> Result<String>,
    pub applies: fn(&Facts) -> bool,
    /// The driver promises nothing here, and the simulator picks the harshest behaviour.
    pub is_a_choice: bool,
    /// pinlane does not make these calls.
    pub is_unused: bool,
    expected: Expected,
}

enum Expected {
    Always(&'static str),
    ByProfile(fn(&Facts) -> String),
}

impl Check {
    fn new(name: &'static str, expected: &'static str, observe: fn() -> Result<String>) -> Self {
        Self {
            name,
            observe,
            applies: |_| true,
            is_a_choice: false,
            is_unused: false,
            expected: Expected::Always(expected),
        }
    }

    fn by_profile(
        name: &'static str,
        expected: fn(&Facts) -> String,
        observe: fn() -> Result<String>,
    ) -> Self {
        Self {
            expected: Expected::ByProfile(expected),
            ..Self::new(name, "", observe)
        }
    }

    fn when(self, applies: fn(&Facts) -> bool) -> Self {
        Self { applies, ..self }
    }

    fn choice(self) -> Self {
        Self {
            is_a_choice: true,
            ..self
        }
    }

    fn unused(self) -> Self {
        Self {
            is_unused: true,
            ..self
        }
    }

    pub fn expected(&self, facts: &Facts) -> String {
        match self.expected {
            Expected::Always(answer) => answer.to_owned(),
            Expected::ByProfile(answer) => answer(facts),
        }
    }
}

pub fn all() -> impl Iterator<Item = Check> {
    let checks = [
        contexts::checks(),
        memory::checks(),
        ordering::checks(),
        capture::checks(),
        ipc::checks(),
    ];
    let checks = checks.into_iter().flatten();
    #[cfg(target_os = "linux")]
    let checks = checks.chain(unix::checks());
    checks
}

pub fn describe_crash(status: ExitStatus) -> String {
    #[cfg(unix)]
    if let Some(signal) = std::os::unix::process::ExitStatusExt::signal(&status) {
        return format!("signal {signal}");
    }
    format!("ended with {status}")
}

/// Joins values, evaluated from left to right, into an answer.
macro_rules! answer {
    ($($value:expr),* $(,)?) => {
        Ok([$($value.to_string()),*].join(" "))
    };
}
use answer;

/// A result code. It prints with a mark, by which the comparison tells it from a value.
#[derive(Clone, Copy)]
struct Code(i32);

pub const CODE_MARK: char = '#';

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{CODE_MARK}{}", self.0)
    }
}

fn code<T>(result: Result<T>) -> Code {
    Code(result.err().unwrap_or(0))
}

fn can_register(facts: &Facts) -> bool {
    facts.can_register
}

fn has_context_fence(facts: &Facts) -> bool {
    facts.driver_version >= 12050
}

/// Starts the driver, and gives 2 MiB of device memory full of `byte`.
fn start_with_memory(byte: u8) -> Result<u64> {
    cuda::start(0)?;
    let address = cuda::alloc(2 * MIB)?;
    cuda::fill(address, byte, 2 * MIB, Stream::LEGACY)?;
    cuda::synchronize_context().map(|()| address)
}

fn first_byte(address: u64, stream: Stream) -> Result<u8> {
    Ok(cuda::read(address, 1, stream)?[0])
}
