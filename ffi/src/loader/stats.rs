//! A loader's counters.

use ::pinlane_loader::Bottleneck;

use super::running::pinlane_loader;
use crate::boundary::{guard, need, versioned, write};
use crate::channel::pinlane_stats;
use crate::device::count_by_route;
use crate::status::{nanoseconds, pinlane_status};

/// The slower side of a loader. It is 64 bits wide, like the counters beside it.
pub type pinlane_bottleneck = i64;
/// No batch has been delivered yet.
pub const PINLANE_BOTTLENECK_UNKNOWN: pinlane_bottleneck = 0;
/// Waiting for batches took more than a tenth of the consumer's time: more workers would help.
pub const PINLANE_BOTTLENECK_WORKERS: pinlane_bottleneck = 1;
/// Batches wait for the consumer.
pub const PINLANE_BOTTLENECK_CONSUMER: pinlane_bottleneck = 2;

/// A loader's counters since it started.
#[repr(C)]
pub struct pinlane_loader_stats {
    /// The size of this struct.
    pub size: usize,
    /// Batches delivered.
    pub batches: u64,
    /// Those batches, by their pinlane_route.
    pub batches_by: [u64; 8],
    /// The bytes in their tensors.
    pub bytes: u64,
    /// How often the next batch was not ready when it was asked for.
    pub waits: u64,
    /// The time spent waiting for those batches.
    pub wait_ns: u64,
    /// The time that the consumer spent between taking a batch and asking for the next.
    pub busy_ns: u64,
    /// Workers that were replaced.
    pub respawns: u64,
    /// Who sets the pace.
    pub bottleneck: pinlane_bottleneck,
    /// Epochs whose first batches were made early, under `prefetch_epochs`, and kept.
    pub right_guesses: u64,
    /// Epochs whose early batches were dropped.
    pub wrong_guesses: u64,
}
versioned!(pinlane_loader_stats, wrong_guesses);

/// Fills `stats`.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_loader_get_stats(
    loader: Option<&mut pinlane_loader>,
    stats: *mut pinlane_loader_stats,
) -> pinlane_status {
    guard(|| {
        need!(loader);
        let counted = loader.0.stats();
        let ours = pinlane_loader_stats {
            size: 0,
            batches: counted.batches,
            batches_by: count_by_route(|route| counted.batches_by(route)),
            bytes: counted.bytes,
            waits: counted.waits,
            wait_ns: nanoseconds(counted.wait),
            busy_ns: nanoseconds(counted.busy),
            respawns: counted.respawns,
            right_guesses: counted.right_guesses,
            wrong_guesses: counted.wrong_guesses,
            bottleneck: match counted.bottleneck() {
                Some(Bottleneck::Workers) => PINLANE_BOTTLENECK_WORKERS,
                Some(Bottleneck::Consumer) => PINLANE_BOTTLENECK_CONSUMER,
                _ => PINLANE_BOTTLENECK_UNKNOWN,
            },
        };
        // SAFETY: the header asks for a struct that has its size.
        unsafe { write("stats", stats, || Ok(ours)) }
    })
}

/// Fills `stats` for the loader's channel: arenas, pinned bytes and so on. Its batches include those
/// that were never delivered, and the loader's own messages.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_loader_get_transport_stats(
    loader: Option<&mut pinlane_loader>,
    stats: *mut pinlane_stats,
) -> pinlane_status {
    guard(|| {
        need!(loader);
        // SAFETY: the header asks for a struct that has its size.
        unsafe { write("stats", stats, || Ok(loader.0.stats().transport.into())) }
    })
}
