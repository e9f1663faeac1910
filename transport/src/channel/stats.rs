//! A receiver's counters.

use super::Batch;
use crate::device::Route;
use std::time::Duration;

/// What a receiver has delivered so far, and what it holds now.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Batches delivered.
    pub batches: u64,
    /// The bytes in their tensors.
    pub bytes: u64,
    /// Those of them that their sender had to download from a device.
    pub downloaded: u64,
    /// Receives that found nothing ready and waited.
    pub waits: u64,
    /// The time that they waited.
    pub wait: Duration,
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
    by_route: [u64; Route::ALL.len()],
}

impl Stats {
    /// The batches delivered over `route`.
    pub fn batches_by(&self, route: Route) -> u64 {
        self.by_route[route as usize]
    }

    #[inline]
    pub(crate) fn count(&mut self, batch: &Batch) {
        self.batches += 1;
        self.bytes = self.bytes.wrapping_add(batch.byte_len as u64);
        self.downloaded += u64::from(batch.downloaded);
        self.by_route[batch.route as usize] += 1;
    }
}
