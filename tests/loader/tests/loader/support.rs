use std::path::Path;
use std::process::Command;

use loader_tests::{Counter, Numbers, Seen, Spec};
use pinlane::Result;
use pinlane_loader::{Loader, LoaderBuilder};
pub use test_support::{PATIENCE, assert_error, eventually};

#[derive(Clone, Copy, Debug)]
pub enum Workers {
    None,
    Threads(usize),
    Processes(usize),
}

pub const EACH_KIND: [Workers; 3] = [Workers::None, Workers::Threads(2), Workers::Processes(2)];

pub fn actor(role: &str, spec: &Spec) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_loader-actor"));
    command.args([role, &serde_json::to_string(spec).unwrap()]);
    for launcher in ["RANK", "WORLD_SIZE", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"] {
        command.env_remove(launcher);
    }
    command
}

/// Batches of 4, and a hang becomes a failure.
pub fn builder() -> LoaderBuilder {
    Loader::builder().batch_size(4).timeout(PATIENCE)
}

pub fn try_start(builder: LoaderBuilder, workers: Workers, spec: &Spec) -> Result<Loader> {
    let threads = match workers {
        Workers::Processes(count) => return builder.command(count, actor("worker", spec)),
        Workers::Threads(count) => count,
        Workers::None => 0,
    };
    match spec.is_stream {
        true => builder.threads(threads, Counter(spec.clone(), 0)),
        false => builder.threads(threads, Numbers(spec.clone(), 0)),
    }
}

#[track_caller]
pub fn start(builder: LoaderBuilder, workers: Workers, spec: &Spec) -> Loader {
    try_start(builder, workers, spec).unwrap()
}

#[track_caller]
pub fn next(loader: &mut Loader) -> Option<Seen> {
    loader.next_batch().unwrap().as_ref().map(Seen::of)
}

pub fn rest_of_epoch(loader: &mut Loader) -> Vec<Seen> {
    std::iter::from_fn(|| next(loader)).collect()
}

pub fn indices(batches: &[Seen]) -> Vec<usize> {
    batches.iter().flat_map(|b| b.indices.clone()).collect()
}

pub fn sorted<T: Ord>(mut items: Vec<T>) -> Vec<T> {
    items.sort();
    items
}

pub fn all(len: usize) -> Vec<usize> {
    (0..len).collect()
}

/// The samples that the dataset has been asked for, worker by worker.
pub fn read_log(log: &Path) -> Vec<usize> {
    let files = std::fs::read_dir(log).into_iter().flatten();
    let text: String = files
        .map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap())
        .collect();
    text.lines().map(|line| line.parse().unwrap()).collect()
}

/// The batches that the role `train` prints.
pub fn train(command: &mut Command) -> Vec<Seen> {
    let output = command.output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
    let batches = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    batches.map(Result::unwrap).collect()
}

pub fn seeded() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases: 2000,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
