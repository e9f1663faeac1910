//! Which part of the data belongs to this process.

use pinlane::Result;
use serde::{Deserialize, Serialize};

use crate::error::{ensure, fault};

/// One rank's place among the processes that share a dataset. The default is rank 0 of 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Shard {
    rank: usize,
    world_size: usize,
}

#[derive(Deserialize)]
struct Unchecked {
    rank: usize,
    world_size: usize,
}

impl TryFrom<Unchecked> for Shard {
    type Error = pinlane::Error;

    fn try_from(Unchecked { rank, world_size }: Unchecked) -> Result<Self> {
        Self::new(rank, world_size)
    }
}

/// Each launcher's variables for rank, world size and rank on this machine. The order matters:
/// `torchrun` and `mpirun` are often started by Slurm, and then they know best.
const LAUNCHERS: [[&str; 3]; 3] = [
    ["RANK", "WORLD_SIZE", "LOCAL_RANK"],
    [
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_RANK",
    ],
    ["SLURM_PROCID", SLURM_SIZE, "SLURM_LOCALID"],
];
/// Only `srun` sets this. A batch script has a `SLURM_PROCID` too, but is the only process.
const SLURM_SIZE: &str = "SLURM_STEP_NUM_TASKS";

fn variable(name: &str) -> Result<Option<usize>> {
    let Some(text) = std::env::var_os(name).filter(|text| !text.is_empty()) else {
        return Ok(None);
    };
    match text.to_str().and_then(|text| text.trim().parse().ok()) {
        Some(number) => Ok(Some(number)),
        None => Err(fault!(InvalidInput, "{name} is {text:?}, not a count")),
    }
}

/// The variables of the launcher that started this process, and its rank.
fn launcher() -> Result<Option<([&'static str; 3], usize)>> {
    for names @ [rank, world_size, _] in LAUNCHERS {
        if world_size == SLURM_SIZE && variable(SLURM_SIZE)?.is_none() {
            continue;
        }
        if let Some(rank) = variable(rank)? {
            return Ok(Some((names, rank)));
        }
        // Ignoring this would give every rank the whole dataset.
        ensure!(
            variable(world_size)?.is_none_or(|size| size == 1),
            InvalidInput,
            "{world_size} is set, but {rank} is not"
        );
    }
    Ok(None)
}

impl Shard {
    /// Rank `rank` of `world_size`, counted from 0.
    pub fn new(rank: usize, world_size: usize) -> Result<Self> {
        ensure!(
            rank < world_size,
            InvalidInput,
            "rank {rank} is not below the world size {world_size}"
        );
        Ok(Self { rank, world_size })
    }

    /// The shard that `torchrun` (`RANK`, `WORLD_SIZE`), Open MPI or `srun` has given this process,
    /// asked in that order. Without a launcher it is rank 0 of 1.
    pub fn from_env() -> Result<Self> {
        let Some(([rank_name, size_name, _], rank)) = launcher()? else {
            return Ok(Self::default());
        };
        let missing = || fault!(InvalidInput, "{rank_name} is set, but {size_name} is not");
        let shard = Self::new(rank, variable(size_name)?.ok_or_else(missing)?);
        shard.map_err(|error| error.context(format_args!("{rank_name} and {size_name}")))
    }

    /// The launcher's number for this process on its machine, which usually picks its GPU.
    pub fn local_rank_from_env() -> Result<Option<usize>> {
        launcher()?.map_or(Ok(None), |([.., local_rank], _)| variable(local_rank))
    }

    /// This process's number, from 0.
    pub fn rank(self) -> usize {
        self.rank
    }

    /// How many processes share the data.
    pub fn world_size(self) -> usize {
        self.world_size
    }
}

impl Default for Shard {
    fn default() -> Self {
        Self {
            rank: 0,
            world_size: 1,
        }
    }
}
