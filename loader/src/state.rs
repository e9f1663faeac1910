//! A loader's saved position.

use pinlane::Result;
use serde::{Deserialize, Serialize};

use crate::error::{ensure, fault};
use crate::sampling::Batching;
use crate::schedule::Position;
use crate::worker::{Description, Setup};

/// Raised when an older release could misread a state. Every release reads all earlier versions.
/// Version 2 adds `order_checksum`.
const VERSION: u32 = 2;

/// Where a loader stands: plain data to keep with a checkpoint, as JSON or through `serde`.
///
/// It counts the batches that were delivered, and not those that were prefetched.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct State {
    version: u32,
    dataset: Description,
    batching: Batching,
    sampler: String,
    pub(crate) seed: u64,
    pub(crate) epoch: u64,
    /// As it was before the sampler was asked for this epoch.
    pub(crate) sampler_state: Option<Vec<u8>>,
    pub(crate) position: Position,
    /// Of the indices that a custom sampler gave, if the state is from inside their epoch.
    #[serde(default)]
    pub(crate) order_checksum: Option<u64>,
}

fn check_version(version: u64) -> Result<()> {
    ensure!(
        (1..=u64::from(VERSION)).contains(&version),
        InvalidData,
        "the state has format version {version}, but this release reads 1 to {VERSION}"
    );
    Ok(())
}

impl State {
    pub(crate) fn new(
        setup: &Setup,
        sampler: &str,
        epoch: u64,
        sampler_state: Option<Vec<u8>>,
        position: Position,
        order_checksum: Option<u64>,
    ) -> Self {
        Self {
            version: VERSION,
            dataset: setup.dataset,
            batching: setup.batching,
            sampler: sampler.into(),
            seed: setup.seed,
            epoch,
            sampler_state,
            order_checksum: order_checksum.filter(|_| !position.is_start()),
            position,
        }
    }

    /// The epoch that a loader with this state is in, or starts next.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    /// The state as one JSON object.
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("numbers, flags and strings always serialise")
    }

    /// Reads what [`to_json`](Self::to_json) wrote, in this release or an earlier one.
    pub fn from_json(json: &str) -> Result<Self> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u64,
        }
        let malformed = |error| fault!(InvalidData, "this is not a loader's state: {error}");
        // The version first: it explains any other difference.
        let Versioned { version } = serde_json::from_str(json).map_err(malformed)?;
        check_version(version)?;
        serde_json::from_str(json).map_err(malformed)
    }

    /// Refuses a state from which this loader would not give the batches that its owner would have.
    pub(crate) fn check(&self, setup: &Setup, sampler: &str) -> Result<()> {
        check_version(self.version.into())?;
        let facts = |dataset: &Description, batching: &Batching, sampler: &str| {
            let (rank, world_size) = (batching.shard.rank(), batching.shard.world_size());
            [
                dataset.to_string(),
                format!("batch size {}", batching.batch_size),
                format!("drop_last {}", batching.drop_last),
                format!("rank {rank} of {world_size}"),
                format!("pad_shards {}", batching.pad_shards),
                format!("the sampler {sampler:?}"),
            ]
        };
        let saved = facts(&self.dataset, &self.batching, &self.sampler);
        let actual = facts(&setup.dataset, &setup.batching, sampler);
        for (saved, actual) in saved.iter().zip(&actual) {
            ensure!(
                saved == actual,
                InvalidData,
                "the state was saved with {saved}, but this loader has {actual}"
            );
        }
        let (saved, workers) = (self.position.workers.len(), setup.workers);
        ensure!(
            saved == 0 || saved == workers,
            InvalidData,
            "the state holds the dataset's own state for {saved} workers, but this loader has {workers}"
        );
        let has_ended = self.position.workers.iter().any(|worker| worker.ended);
        let fits = match setup.dataset.is_stream() {
            true => self.position.is_start() || (saved > 0 && setup.dataset.is_stateful),
            false => !has_ended,
        };
        let dataset = setup.dataset;
        ensure!(
            fits,
            InvalidData,
            "the state's position does not fit {dataset}"
        );
        let checked = self.position.check(workers);
        checked.map_err(|why| fault!(InvalidData, "the state is damaged: {why}"))
    }
}
