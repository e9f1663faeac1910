//! Everything that depends on the operating system.

#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(windows), path = "linux.rs")]
mod platform;

pub use platform::*;

/// How a process is attached to a [`Segment`].
#[derive(Clone, Copy)]
pub enum Role {
    Creator,
    Guest,
}

/// What lies behind a range of this process's addresses.
pub struct Backing {
    pub writable: bool,
    /// A shared mapping of a file on disk, which Linux will not pin for writing.
    pub on_disk: bool,
    /// Changes when another object is mapped at the same address.
    pub identity: u64,
}
