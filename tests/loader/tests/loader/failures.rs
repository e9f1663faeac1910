//! Errors, panics, timeouts and wrong use.

use std::fs::File;
use std::process::Command;
use std::time::Duration;

use loader_tests::{Mishap, Numbers, Seen, Spec};
use pinlane::ErrorKind::{self, InvalidInput};
use pinlane_loader::{Rng, serve};

use crate::support::*;

#[test]
fn an_error_or_a_panic_takes_its_batchs_place() {
    let spec = Spec::numbers(20)
        .with(5, Mishap::Fail)
        .with(14, Mishap::Panic);
    for workers in EACH_KIND {
        let mut loader = start(builder(), workers, &spec);
        let mut epoch = loader
            .epoch(0)
            .map(|batch| Ok(Seen::of(&batch?).indices[0]));
        let mut next = || epoch.next().unwrap();
        assert_eq!(next().unwrap(), 0);
        let phrases = ["batch 1", "[4, 5, 6, 7]", "sample 5 is corrupt"];
        assert_error(next(), ErrorKind::Worker, &phrases);
        assert_eq!(next().unwrap(), 8);
        assert_error(
            next(),
            ErrorKind::Worker,
            &["panicked: sample 14 is cursed"],
        );
        assert_eq!(next().unwrap(), 16);
        assert!(epoch.next().is_none());
    }
}

#[test]
fn a_timeout_names_the_worker_and_indices_and_loses_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let gate = directory.path().join("gate");
    let spec = Spec::numbers(20).with(6, Mishap::WaitFor(gate.clone()));
    let mut loader = start(builder(), Workers::Processes(2), &spec);
    next(&mut loader);
    let late = loader.next_batch_within(Duration::from_millis(30));
    assert_error(
        late,
        ErrorKind::Timeout,
        &["worker ", "(pid ", "[4, 5, 6, 7]"],
    );

    let interrupter = loader.interrupter().unwrap();
    let thread = std::thread::spawn(move || interrupter.interrupt());
    assert_error(loader.next_batch(), ErrorKind::Interrupted, &[]);
    thread.join().unwrap();

    File::create(gate).unwrap();
    assert_eq!(indices(&rest_of_epoch(&mut loader)), all(20)[4..]);
}

#[test]
fn a_batch_above_the_memory_limit_is_an_error_with_the_bytes() {
    let spec = Spec {
        width: 1 << 20,
        ..Spec::numbers(8)
    };
    let mut loader = start(
        builder().memory_limit(1 << 20),
        Workers::Processes(1),
        &spec,
    );
    assert_error(loader.next_batch(), ErrorKind::OutOfMemory, &["4194304"]);
}

#[test]
fn wrong_options_are_refused_with_their_values() {
    let (numbers, stream) = (Spec::numbers(3), Spec::stream(3));
    for (builder, spec, phrase) in [
        (builder().batch_size(0), &numbers, "batch_size"),
        (builder().prefetch(0), &numbers, "prefetch"),
        (builder().prefetch(usize::MAX), &numbers, "prefetch"),
        (builder().max_tries(0), &numbers, "max_tries"),
        (
            builder().weighted([1.0, -2.0, 1.0], 5),
            &numbers,
            "weight 1 is -2",
        ),
        (
            builder().weighted([1.0], 5),
            &numbers,
            "1 weights for 3 samples",
        ),
        (
            builder()
                .batch_size(usize::MAX)
                .weighted([1.0; 3], usize::MAX),
            &numbers,
            "the limit is 134217728",
        ),
        (builder().shuffle(true), &stream, "a stream has no indices"),
    ] {
        assert_error(
            try_start(builder, Workers::Threads(1), spec),
            InvalidInput,
            &[phrase],
        );
    }
    let none = try_start(builder(), Workers::Processes(0), &numbers);
    assert_error(none, InvalidInput, &["workers", "not 0"]);
}

#[test]
fn a_batch_size_beyond_the_dataset_gives_one_batch() {
    let mut loader = start(
        builder().batch_size(usize::MAX),
        Workers::Threads(2),
        &Spec::numbers(5),
    );
    assert_eq!(indices(&rest_of_epoch(&mut loader)), all(5));
}

#[test]
fn a_samplers_index_outside_the_dataset_never_reaches_a_worker() {
    let builder = builder().sampler(|len, _, _: &mut Rng| vec![0, len]);
    let mut loader = start(builder, Workers::None, &Spec::numbers(3));
    assert_error(loader.next_batch(), InvalidInput, &["index 3", "3 samples"]);
    assert_eq!(loader.epoch(0).count(), 1);
}

#[test]
fn workers_that_cannot_start_say_why() {
    let spec = Spec::numbers(8);
    let start = |command| builder().command(2, command);
    let missing = start(Command::new("./no-such-worker"));
    assert_error(missing, ErrorKind::NotFound, &["no-such-worker"]);
    let phrases = ["exit code 3", "before it had connected through `serve`"];
    assert_error(start(actor("exit", &spec)), ErrorKind::PeerDied, &phrases);
    let phrases = ["exit code 69", "could not find this loader"];
    assert_error(start(actor("astray", &spec)), ErrorKind::PeerDied, &phrases);
    let phrases = ["cannot build the dataset: no such shard"];
    assert_error(
        start(actor("fail-to-build", &spec)),
        ErrorKind::Worker,
        &phrases,
    );

    let directory = tempfile::tempdir().unwrap();
    let mut disagree = actor("disagree", &spec);
    disagree.arg(directory.path().join("first"));
    assert_error(start(disagree), InvalidInput, &["8 samples", "9 samples"]);
}

#[test]
fn a_worker_that_starts_the_same_loader_is_told_so_and_so_is_its_parent() {
    let mut command = actor("forget-to-serve", &Spec::numbers(8));
    command.stderr(std::process::Stdio::null());
    let phrases = ["is a loader's worker", "is_worker()"];
    assert_error(builder().command(1, command), InvalidInput, &phrases);
}

#[test]
fn serve_returns_in_a_process_that_is_no_worker() {
    let served = serve(Numbers(Spec::numbers(1), 0));
    assert_error(served, InvalidInput, &["no loader started this process"]);
}
