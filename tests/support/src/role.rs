//! Runs a function of this executable in a new process.

use crate::{Child, this_program};
use std::env;
use std::process::{self, Command};

/// The function's distance from [`enter`], which address randomisation does not change.
const FUNCTION: &str = "PINLANE_TEST_FUNCTION";
const ARGUMENTS: &str = "PINLANE_TEST_ARGUMENTS";
const SEPARATOR: &str = "\u{1f}";

type Body = fn(&[&str]);

// It runs before `main`, so the child has one thread, no test runner, and SIGPIPE at its default.
#[used]
#[cfg_attr(target_os = "linux", unsafe(link_section = ".init_array"))]
#[cfg_attr(target_os = "macos", unsafe(link_section = "__DATA,__mod_init_func"))]
#[cfg_attr(windows, unsafe(link_section = ".CRT$XCU"))]
static ENTER: extern "C" fn() = enter;

extern "C" fn enter() {
    let Some(distance) = env::var(FUNCTION)
        .ok()
        .and_then(|text| text.parse::<usize>().ok())
    else {
        return;
    };
    let arguments = env::var(ARGUMENTS).unwrap_or_default();
    // SAFETY: this process has one thread. The parent is the same executable, and took the distance
    // from a function of this type.
    let body: Body = unsafe {
        env::remove_var(FUNCTION);
        std::mem::transmute((ENTER as *const ()).wrapping_byte_add(distance))
    };
    let outcome = std::panic::catch_unwind(|| body(&Vec::from_iter(arguments.split(SEPARATOR))));
    process::exit(if outcome.is_ok() { 0 } else { 101 });
}

/// A function and its arguments, ready to start as a process.
pub struct Role(Command);

impl Role {
    /// `body` may be a closure that captures nothing.
    pub fn new(arguments: &[&str], body: Body) -> Self {
        let distance = (body as usize).wrapping_sub(ENTER as usize);
        let mut command = this_program();
        command.env(FUNCTION, distance.to_string());
        command.env(ARGUMENTS, arguments.join(SEPARATOR));
        Self(command)
    }

    /// Runs it through another command, such as `unshare`.
    pub fn under(self, wrapper: &[&str]) -> Self {
        let mut command = Command::new(wrapper[0]);
        command
            .args(&wrapper[1..])
            .arg(self.0.get_program())
            .args(self.0.get_args());
        command.envs(
            self.0
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        Self(command)
    }

    /// For its environment and the like.
    pub fn command(&mut self) -> &mut Command {
        &mut self.0
    }

    /// Starts it.
    pub fn spawn(mut self) -> Child {
        Child::spawn(&mut self.0)
    }

    /// Runs it to its end, which must be a success.
    #[track_caller]
    pub fn run(self) {
        self.spawn().finish();
    }
}

/// In a child: says a line to the parent.
pub fn tell_parent(line: &str) {
    println!("{line}");
}

/// In a child: waits for a line from the parent. It is empty if the parent is gone.
pub fn hear_parent() -> String {
    std::io::stdin()
        .lines()
        .next()
        .and_then(Result::ok)
        .unwrap_or_default()
}

/// In a child: does nothing more, and runs no destructor, until it is killed or the parent is gone.
pub fn hang() -> ! {
    std::io::stdin()
        .lines()
        .map_while(Result::ok)
        .for_each(drop);
    process::abort()
}
