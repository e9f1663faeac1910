//! The command line, which every process of a run shares.

use crate::vandal::Target;
use clap::{Parser, ValueEnum};
use pinlane::{Backing, Device, ReceiverOptions, Route};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Kind {
    /// Senders die and stop while one receiver goes on.
    Storm,
    /// The receiver dies or stops, alone or with all its senders.
    Upheaval,
    /// A loader's workers die, and are replaced.
    Loader,
    /// A loader's process dies, and its workers must follow.
    Orphans,
    /// No run: writes good inputs for each fuzz target under the current directory.
    Corpus,
}

/// Stresses pinlane until all the targets are met, and checks every byte.
#[derive(Debug, Parser)]
#[command(args_override_self = true)]
pub struct Scenario {
    pub kind: Kind,
    /// Fixes every batch and every fate.
    #[arg(long, default_value_t = 1)]
    pub seed: u64,

    /// Target: this many kills.
    #[arg(long, default_value_t = 0)]
    pub kills: u64,
    /// Target: this many batches.
    #[arg(long, default_value_t = 0)]
    pub batches: u64,
    /// Target: this much time.
    #[arg(long, default_value_t = 0)]
    pub seconds: u64,
    /// Target: a kill and a stop at each step of the protocol.
    #[arg(long)]
    pub every_step: bool,
    /// Target: this many senders that write garbage.
    #[arg(long, default_value_t = 0)]
    pub vandals: u64,
    /// Target: senders have been refused memory or a lane this often. Without it, that is a failure.
    #[arg(long, default_value_t = 0)]
    pub refusals: u64,

    /// Senders or workers at a time.
    #[arg(long, default_value_t = 4)]
    pub senders: usize,
    /// The most batches before a process meets its fate.
    #[arg(long, default_value_t = 60)]
    pub life: u64,
    /// The least time for which a process is stopped.
    #[arg(long, default_value_t = 0)]
    pub pause_ms: u64,
    /// The most tensors in a batch.
    #[arg(long, default_value_t = 4)]
    pub tensors: u64,
    /// The most bytes in a tensor.
    #[arg(long, default_value_t = 1 << 20)]
    pub largest: u64,
    /// Only one tensor in this many may pass 256 bytes.
    #[arg(long, default_value_t = 1)]
    pub large_one_in: u64,
    /// One batch in this many is held by other threads, and released in any order.
    #[arg(long, default_value_t = 2)]
    pub hold_one_in: u64,
    /// The garbage goes into the marks by which a sender says which device arenas it has open.
    #[arg(long, requires = "vandals")]
    pub false_marks: bool,
    /// Fork at random, in the receiver and in senders.
    #[arg(long)]
    pub forks: bool,

    /// Any route but `shared` needs a driver.
    #[arg(long, default_value = "shared")]
    pub route: Route,
    /// Senders make half of their tensors on the device.
    #[arg(long)]
    pub device_made: bool,
    #[arg(long, default_value_t = 4)]
    pub in_flight: usize,
    #[arg(long, default_value = "auto")]
    pub backing: Backing,
    #[arg(long)]
    pub memory_limit: Option<usize>,
    /// A short time keeps the pool shrinking and growing.
    #[arg(long, default_value_t = 20)]
    pub idle_ms: u64,
    /// As `ulimit -n`.
    #[arg(long)]
    pub descriptors: Option<u64>,
    /// No other program uses `/dev/shm`, so it must end up empty.
    #[arg(long)]
    pub own_shm: bool,
    /// Fill `/dev/shm` to the brim at random moments.
    #[arg(long, requires = "own_shm")]
    pub hog: bool,

    /// Fail if the receiver's memory grows over the run.
    #[arg(long)]
    pub flat: bool,
    /// Fail if a death takes longer than this to have its effect.
    #[arg(long)]
    pub within_ms: Option<u64>,
    /// Drop held tensors too early, to show that the checks notice.
    #[arg(long)]
    pub release_early: bool,
}

impl Scenario {
    pub(crate) fn vandals_targets(&self) -> &'static [Target] {
        match self.false_marks {
            true => &[Target::ImportMarks],
            false => &Target::USUAL,
        }
    }

    pub fn configure(&self, options: ReceiverOptions) -> ReceiverOptions {
        let mut options = options
            .in_flight(self.in_flight)
            .backing(self.backing)
            .idle_timeout(Duration::from_millis(self.idle_ms))
            .stall_timeout(test_support::PATIENCE);
        if let Some(bytes) = self.memory_limit {
            options = options.memory_limit(bytes);
        }
        // The route is not forced: the machine must lead to it.
        match self.route {
            Route::Shared => options,
            _ => options.device(Device::cuda(0)),
        }
    }

    pub fn pause(&self) -> Duration {
        Duration::from_millis(self.pause_ms)
    }
}
