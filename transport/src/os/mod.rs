//! All platform code: segments, the lane's link, sleeping and waking, fork handling.
//!
//! Each platform supplies the same names, so nothing above this module has a platform condition.

mod clock;
pub(crate) mod names;

#[cfg(unix)]
mod unix;
#[cfg(unix)]
use unix as platform;
#[cfg(windows)]
mod windows;
#[cfg(windows)]
use windows as platform;

#[cfg(test)]
pub(crate) mod tests;

pub(crate) use clock::coarse_time;
pub use platform::process;
pub(crate) use platform::store::{StoreMemory, largest_store, store_bytes, sweep_stores};
pub(crate) use platform::{
    Bell, BellSet, Exposed, ForkMark, Handle, Link, Listener, Mapping, MappingWatch, NameLock,
    Origin, Peer, Readiness, Segment, UserHold, available_memory, impl_pollable, page_size,
    process_token, shm_has_room, spawn_quiet, sweep, wait_any,
};

/// The first bytes of a store's memory, which are the platform's.
pub(crate) const STORE_PREFIX: usize = 128;

/// How a sleep ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Woken {
    /// Something is ready, or the time is up.
    Normally,
    /// A signal handler ran.
    BySignal,
}

/// The outcome of a read from a link, which never blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Received {
    Bytes(usize),
    Nothing,
    Closed,
}
