//! A receiver's counters.

use pinlane::Stats;

use crate::boundary::versioned;
use crate::device::count_by_route;
use crate::status::nanoseconds;

/// What a receiver has delivered so far, and what it holds now.
#[repr(C)]
pub struct pinlane_stats {
    /// The size of this struct.
    pub size: usize,
    /// Batches delivered.
    pub batches: u64,
    /// Those batches, by their pinlane_route.
    pub batches_by: [u64; 8],
    /// The bytes in their tensors.
    pub bytes: u64,
    /// Those batches that their sender had to download from a device.
    pub downloaded: u64,
    /// Receives that found nothing ready and waited.
    pub waits: u64,
    /// The time that they waited.
    pub wait_ns: u64,
    /// Host and device arenas.
    pub arenas: usize,
    /// The bytes in host arenas.
    pub arena_bytes: usize,
    /// The most that `arena_bytes` has been.
    pub peak_arena_bytes: usize,
    /// The part of `arena_bytes` that has been received and not yet released.
    pub held_bytes: usize,
    /// The part of `arena_bytes` that is pinned.
    pub pinned_bytes: usize,
    /// The bytes in device arenas.
    pub device_bytes: usize,
}
versioned!(pinlane_stats, device_bytes);

impl From<Stats> for pinlane_stats {
    fn from(stats: Stats) -> Self {
        Self {
            size: 0,
            batches: stats.batches,
            batches_by: count_by_route(|route| stats.batches_by(route)),
            bytes: stats.bytes,
            downloaded: stats.downloaded,
            waits: stats.waits,
            wait_ns: nanoseconds(stats.wait),
            arenas: stats.arenas,
            arena_bytes: stats.arena_bytes,
            peak_arena_bytes: stats.peak_arena_bytes,
            held_bytes: stats.held_bytes,
            pinned_bytes: stats.pinned_bytes,
            device_bytes: stats.device_bytes,
        }
    }
}
