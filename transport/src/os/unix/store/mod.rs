//! The memory of a store: shared by name, with no owner, and committed as it fills.

#[cfg(any(test, not(target_os = "linux")))]
#[cfg_attr(target_os = "linux", expect(dead_code, reason = "built for its test"))]
mod posix;
#[cfg(target_os = "linux")]
mod system_v;

#[cfg(not(target_os = "linux"))]
pub(crate) use posix::{StoreMemory, store_bytes, sweep_stores};
#[cfg(target_os = "linux")]
pub(crate) use system_v::{StoreMemory, store_bytes, sweep_stores};

use nix::sys::resource::{Resource, getrlimit};

/// The most that a store can hold. Each maps twice its size, which counts against `ulimit -v`.
pub(crate) fn largest_store() -> usize {
    // SAFETY: sysconf only reads a setting.
    let pages = usize::try_from(unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) });
    let physical = pages.map_or(usize::MAX, |pages| pages.saturating_mul(super::page_size()));
    let addresses = getrlimit(Resource::RLIMIT_AS).map_or(u64::MAX, |(soft, _)| soft);
    physical.min(usize::try_from(addresses / 8).unwrap_or(usize::MAX))
}
