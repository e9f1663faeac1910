//! The Unix back end: tuned for Linux, with plain POSIX for the rest.
//!
//! Each group of modules below uses only the groups above it.

mod flock;
#[cfg(target_os = "linux")]
mod memfd;
mod page;

mod fork;

mod handle;

mod mapping;
mod shm;
mod socket;
mod wake;

mod memory;
mod name_lock;
pub mod process;

#[cfg(target_os = "linux")]
mod reserve;
mod socket_path;
pub(super) mod store;

mod link;
mod sweep;

mod readiness;
mod segment;

mod mapping_watch;

pub(crate) use fork::{ForkMark, Origin, UserHold, process_token};
pub(crate) use handle::{Exposed, Handle, impl_pollable};
pub(crate) use link::{Link, Listener};
pub(crate) use mapping::Mapping;
pub(crate) use mapping_watch::MappingWatch;
pub(crate) use memory::{available_memory, shm_has_room};
pub(crate) use name_lock::NameLock;
pub(crate) use page::page_size;
pub(crate) use process::{Peer, spawn_quiet};
pub(crate) use readiness::Readiness;
pub(crate) use segment::Segment;
pub(crate) use sweep::sweep;
pub(crate) use wake::{Bell, BellSet, Source, wait_any};

use crate::error::{Error, ErrorKind, error};
use nix::errno::Errno;
use nix::sys::resource::{Resource, getrlimit};
use std::fmt::Display;

/// Turns a failed system call into an error that says what was being done.
fn failure(doing: impl Display, errno: Errno) -> Error {
    match errno {
        Errno::EMFILE | Errno::ENFILE | Errno::ETOOMANYREFS => {
            let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(0, |(soft, _)| soft);
            error!(
                ResourceLimit,
                "cannot {doing}: too many open descriptors (the limit is {limit}; raise it with `ulimit -n`)"
            )
        }
        Errno::ENOSYS => Error::new(ErrorKind::Unsupported, format!("cannot {doing}: {errno}")),
        _ => Error::from(std::io::Error::from(errno)).context(format_args!("cannot {doing}")),
    }
}

fn own_uid() -> u32 {
    nix::unistd::geteuid().as_raw()
}
