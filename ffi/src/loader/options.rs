//! A loader's options.

use std::time::Duration;

use pinlane::Result;
use pinlane_loader::{Loader, LoaderBuilder, OnWorkerDeath, Shard};

use super::sampler::pinlane_sampler;
use crate::boundary::{
    fault, guard, offer, owned_slice, read, read_or_default, set, unless_zero, versioned,
};
use crate::channel::{check_reserved, pinlane_receiver_options};
use crate::status::{pinlane_bool, pinlane_status};

/// What a loader does when a worker dies.
pub type pinlane_on_worker_death = i32;
/// Reports PINLANE_PEER_DIED. The next call starts a replacement, and redoes its batches.
pub const PINLANE_ON_WORKER_DEATH_RAISE: pinlane_on_worker_death = 0;
/// Replaces the worker and redoes its batches. The epoch arrives complete, once each and in order.
pub const PINLANE_ON_WORKER_DEATH_RESPAWN: pinlane_on_worker_death = 1;

/// How to start a loader. Of `shuffle`, `weights` and `sampler`, set at most one.
#[repr(C)]
pub struct pinlane_loader_options {
    /// The size of this struct.
    pub size: usize,
    /// How many samples make a batch; 1 by default.
    pub batch_size: usize,
    /// How many batches are made ahead for each worker; 2 by default.
    pub prefetch: usize,
    /// The source of all randomness. Give every rank the same.
    pub seed: u64,
    /// This process's number among those that share the data; see pinlane_shard_from_env.
    pub rank: usize,
    /// How many processes share the data; 1 by default.
    pub world_size: usize,
    /// Draws samples with replacement, each as likely as its weight says. They are copied.
    pub weights: *const f64,
    /// The number of `weights`, which must be the dataset's length.
    pub weight_count: usize,
    /// How many samples an epoch draws by `weights`; `weight_count` by default.
    pub draws: usize,
    /// Chooses each epoch's samples. The loader shares it.
    pub sampler: *const pinlane_sampler,
    /// The device, pinning, memory limits and so on. The loader itself decides `in_flight` and
    /// `expected_lanes`.
    pub receiver_options: *const pinlane_receiver_options,
    /// How long to wait for the workers to open their datasets. By default there is no limit.
    pub start_timeout_ns: u64,
    /// Gives each epoch its own random order.
    pub shuffle: pinlane_bool,
    /// Drops batches that are not full.
    pub drop_last: pinlane_bool,
    /// Repeats the epoch's first samples so that all ranks get equally many. Not for a stream.
    pub pad_shards: pinlane_bool,
    /// Delivers batches as they are ready, and not in the sampler's order.
    pub out_of_order: pinlane_bool,
    /// What to do when a worker dies.
    pub on_worker_death: pinlane_on_worker_death,
    /// How many workers one batch may kill before respawning gives up; 3 by default.
    pub max_tries: u32,
    /// Lets the workers start on the next epoch as this one runs out. The batches stay the
    /// same; see pinlane_loader_discard_prefetched. Not for a stream or a dataset with a state.
    /// `sampler` is then asked ahead of time, also for the epoch after your last, and restored.
    pub prefetch_epochs: pinlane_bool,
    /// Must be zero.
    pub reserved: i32,
}
versioned!(pinlane_loader_options, reserved);

/// # Safety
/// `options` is null, or as the header describes it.
pub(super) unsafe fn builder(options: *const pinlane_loader_options) -> Result<LoaderBuilder> {
    // SAFETY: the caller's promise.
    let given = unsafe { read_or_default("options", options) }?;
    check_reserved(given.reserved)?;
    let is_weighted = !given.weights.is_null() || given.weight_count > 0 || given.draws > 0;
    let choices = [given.shuffle != 0, is_weighted, !given.sampler.is_null()];
    if choices.into_iter().filter(|&is_set| is_set).count() > 1 {
        return Err(fault!(
            InvalidInput,
            "set at most one of `shuffle`, `weights` and `sampler`"
        ));
    }
    let on_worker_death = match given.on_worker_death {
        PINLANE_ON_WORKER_DEATH_RAISE => OnWorkerDeath::Raise,
        PINLANE_ON_WORKER_DEATH_RESPAWN => OnWorkerDeath::Respawn,
        code => {
            return Err(fault!(
                InvalidInput,
                "{code} is not a pinlane_on_worker_death"
            ));
        }
    };
    let mut builder = Loader::builder()
        .seed(given.seed)
        .shuffle(given.shuffle != 0)
        .drop_last(given.drop_last != 0)
        .shard(Shard::new(given.rank, given.world_size.max(1))?)
        .pad_shards(given.pad_shards != 0)
        .in_order(given.out_of_order == 0)
        .prefetch_epochs(given.prefetch_epochs != 0)
        .on_worker_death(on_worker_death);
    // SAFETY: the caller's promise.
    let sampler = unsafe { given.sampler.as_ref() };
    set!(builder {
        batch_size: unless_zero(given.batch_size),
        prefetch: unless_zero(given.prefetch),
        max_tries: unless_zero(given.max_tries),
        timeout: unless_zero(given.start_timeout_ns).map(Duration::from_nanos),
        sampler: sampler.cloned(),
    });
    if is_weighted {
        // SAFETY: the caller's promise.
        let weights = unsafe { owned_slice("weights", given.weights, given.weight_count) }?;
        builder = builder.weighted(
            weights,
            unless_zero(given.draws).unwrap_or(given.weight_count),
        );
    }
    if !given.receiver_options.is_null() {
        // SAFETY: the caller's promise.
        let receiver = unsafe { read("receiver_options", given.receiver_options)?.resolve() }?;
        builder = builder.receiver_options(|_| receiver);
    }
    Ok(builder)
}

/// What torchrun, Open MPI or srun has told this process: its rank, the world size, and its number
/// on this machine, which usually picks its GPU. Without a launcher they are 0, 1 and 0. Any output
/// may be NULL.
///
/// Ownership: none. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_shard_from_env(
    rank: Option<&mut usize>,
    world_size: Option<&mut usize>,
    local_rank: Option<&mut usize>,
) -> pinlane_status {
    guard(|| {
        let (shard, local) = (Shard::from_env()?, Shard::local_rank_from_env()?);
        offer(rank, shard.rank());
        offer(world_size, shard.world_size());
        offer(local_rank, local.unwrap_or(0));
        Ok(())
    })
}
