//! The Windows back end: page-file sections, named pipes and events.

mod fork;
mod handle;
mod link;
mod listener;
mod mapping;
mod pipe;
pub mod process;
mod readiness;
mod segment;
pub(super) mod store;
mod user;
mod wake;

pub(crate) use fork::{ForkMark, MappingWatch, Origin, UserHold, process_token};
pub(crate) use handle::{Exposed, Handle, impl_pollable};
pub(crate) use link::Link;
pub(crate) use listener::Listener;
pub(crate) use mapping::{Mapping, available_memory, page_size};
pub(crate) use process::{Peer, spawn_quiet};
pub(crate) use readiness::Readiness;
pub(crate) use segment::{NameLock, Segment, shm_has_room, sweep};
pub(crate) use wake::{Bell, BellSet, Source, wait_any};

use crate::error::{Error, ErrorKind};
use std::fmt::Display;
use std::io;
use windows_sys::Win32::Foundation::{
    ERROR_COMMITMENT_LIMIT, ERROR_NO_SYSTEM_RESOURCES, ERROR_TOO_MANY_OPEN_FILES, WIN32_ERROR,
};

/// The result of a system call, before it is put into words.
type Outcome<T = ()> = Result<T, WIN32_ERROR>;

fn last_error() -> WIN32_ERROR {
    io::Error::last_os_error().raw_os_error().unwrap_or(0) as WIN32_ERROR
}

/// Reads the result of a call that returns zero when it fails.
fn check(succeeded: i32) -> Outcome {
    match succeeded {
        0 => Err(last_error()),
        _ => Ok(()),
    }
}

/// Turns a failed system call into an error that says what was being done.
fn failure(doing: impl Display, code: WIN32_ERROR) -> Error {
    let error = Error::from(io::Error::from_raw_os_error(code as i32))
        .context(format_args!("cannot {doing}"));
    match code {
        ERROR_COMMITMENT_LIMIT | ERROR_NO_SYSTEM_RESOURCES => {
            error.with_kind(ErrorKind::OutOfMemory)
        }
        ERROR_TOO_MANY_OPEN_FILES => error.with_kind(ErrorKind::ResourceLimit),
        _ => error,
    }
}

/// Text as the system takes it: UTF-16 with a closing NUL.
fn wide(text: &str) -> Vec<u16> {
    text.encode_utf16().chain([0]).collect()
}
