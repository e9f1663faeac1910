//! C as a loader's worker and as its consumer.

use std::fs;

use pinlane::{BatchMut, ErrorKind, Result};
use pinlane_loader::{Context, Dataset, DatasetResult, Loader, LoaderBuilder};

use crate::program::{PATIENCE, program, run, scratch, source};
use crate::sample::{pattern, render};

/// What `datasets.h` has.
struct Model;

impl Dataset for Model {
    fn len(&self) -> usize {
        40
    }

    fn fill(
        &mut self,
        indices: &[usize],
        batch: &mut BatchMut,
        context: &mut Context,
    ) -> DatasetResult {
        let rows: Vec<u8> = indices.iter().flat_map(|&it| pattern(300, it)).collect();
        let numbers: Vec<u64> = indices.iter().map(|&it| it as u64).collect();
        batch.copy("x", [indices.len(), 300], &rows)?;
        batch.copy("index", [indices.len()], &numbers)?;
        Ok(batch.copy("seed", [], &[context.rng().next_u64()])?)
    }
}

fn builder() -> LoaderBuilder {
    Loader::builder()
        .batch_size(6)
        .shuffle(true)
        .seed(3)
        .timeout(PATIENCE)
}

fn rendered(loader: &mut Loader, epoch: u64) -> Result<Vec<String>> {
    loader
        .epoch(epoch)
        .map(|batch| Ok(render(batch?.value())))
        .collect()
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn c_workers_feed_the_rust_loader() -> Result<()> {
    let worker = program("tests/c/worker.c", &["indexed", "none", "no-marker"]);
    let (mut loader, mut model) = (builder().command(2, worker)?, builder().no_workers(Model)?);
    for epoch in 0..2 {
        let batches = rendered(&mut loader, epoch)?;
        assert_eq!((batches.len(), batches), (7, rendered(&mut model, epoch)?));
    }
    Ok(())
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn a_c_worker_s_failure_reaches_rust_with_its_message() -> Result<()> {
    let worker = program("tests/c/worker.c", &["indexed", "fails", "no-marker"]);
    let error = rendered(&mut builder().command(1, worker)?, 0).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Worker);
    assert!(error.to_string().contains("sample 17 is torn"), "{error}");
    Ok(())
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn a_c_loader_respawns_times_out_and_resumes() {
    let worker = program("tests/c/worker.c", &[]);
    let mut consumer = program("tests/c/loader_processes.c", &[]);
    consumer.arg(scratch("marker")).arg(worker.get_program());
    run(consumer.args(worker.get_args()));
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn a_c_loader_runs_callbacks_on_threads() {
    let header = b"{'descr': '|u1', 'fortran_order': False, 'shape': (6, 5), }\n";
    let len = (header.len() as u16).to_le_bytes();
    let file = [&b"\x93NUMPY\x01\x00"[..], &len, header, &pattern(30, 1)].concat();
    fs::write(scratch("x.npy"), file).unwrap();
    let mut consumer = program("tests/c/loader_threads.c", &[]);
    consumer.envs([("RANK", "2"), ("WORLD_SIZE", "3"), ("LOCAL_RANK", "1")]);
    let released = fs::read_to_string(source("../tests/loader/fixtures/states-0.1.0.jsonl"));
    let released = released.unwrap();
    let (_, state) = released.split_once(r#""shuffled","state":"#).unwrap();
    let (state, _) = state.split_once(r#","epochs""#).unwrap();
    run(consumer.arg(scratch("x.npy")).arg(state));
}
