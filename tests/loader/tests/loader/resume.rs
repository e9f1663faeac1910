//! Saved states.

use std::fs::File;

use loader_tests::{Counter, Mishap, Numbers, Seen, Spec};
use pinlane::ErrorKind::{InvalidData, Unsupported};
use pinlane_loader::{
    Dataset, DatasetResult, Loader, LoaderBuilder, Rng, Sampler, Shard, State, StreamDataset,
};
use proptest::prelude::*;

use crate::support::*;

fn saved(loader: &Loader) -> State {
    State::from_json(&loader.state().unwrap().to_json()).unwrap()
}

/// Saves after every step of two epochs, their ends included, and resumes from each.
fn assert_resumes_anywhere(options: fn() -> LoaderBuilder, spec: &Spec, pair: [Workers; 2]) {
    let mut original = start(options().seed(9), pair[0], spec);
    let (mut states, mut steps) = (Vec::new(), Vec::new());
    while original.current_epoch() < 4 {
        states.push(saved(&original));
        steps.push(next(&mut original));
    }
    for (at, state) in states.iter().enumerate().filter(|(_, it)| it.epoch() < 2) {
        let mut resumed = start(options(), pair[1], spec);
        resumed.load_state(state).unwrap();
        assert_eq!(&saved(&resumed), state);
        let rest: Vec<_> = (at..steps.len()).map(|_| next(&mut resumed)).collect();
        assert_eq!(rest, steps[at..], "resumed at step {at}");
    }
}

#[test]
fn a_resume_is_exact_at_every_step_and_under_another_worker_count() {
    let spec = Spec::numbers(18);
    let shuffled = || builder().shuffle(true);
    assert_resumes_anywhere(
        shuffled,
        &spec,
        [Workers::Processes(2), Workers::Threads(3)],
    );
    assert_resumes_anywhere(shuffled, &spec, [Workers::Threads(3), Workers::None]);
    let weighted = || {
        builder()
            .weighted([1.5; 18], 25)
            .shard(Shard::new(1, 2).unwrap())
    };
    assert_resumes_anywhere(weighted, &spec, [Workers::None, Workers::Threads(2)]);
}

#[test]
fn stateful_datasets_and_streams_resume_exactly() {
    for spec in [Spec::numbers(18).stateful(), Spec::stream(26).stateful()] {
        assert_resumes_anywhere(builder, &spec, [Workers::Processes(3), Workers::Threads(3)]);
        assert_resumes_anywhere(builder, &spec, [Workers::None, Workers::Threads(1)]);
        assert_resumes_anywhere(builder, &spec, [Workers::Threads(1), Workers::None]);
    }
}

/// Takes more samples each time that it is asked.
pub struct Curriculum(pub u8);

impl Sampler for Curriculum {
    fn indices(&mut self, _: usize, _: u64, rng: &mut Rng) -> DatasetResult<Vec<usize>> {
        self.0 += 5;
        let mut indices = all(self.0.into());
        rng.shuffle(&mut indices);
        Ok(indices)
    }

    fn state(&self) -> DatasetResult<Option<Vec<u8>>> {
        Ok(Some(vec![self.0]))
    }

    fn restore(&mut self, state: &[u8]) -> DatasetResult {
        [self.0] = state.try_into()?;
        Ok(())
    }
}

#[test]
fn a_stateful_sampler_resumes_exactly() {
    let options = || builder().sampler(Curriculum(0));
    assert_resumes_anywhere(
        options,
        &Spec::numbers(20),
        [Workers::Threads(2), Workers::None],
    );
}

#[test]
fn a_sampler_with_a_state_refuses_the_state_of_one_without() {
    let spec = Spec::numbers(20);
    let plain = builder().sampler(|len, _, _: &mut Rng| all(len));
    let state = saved(&start(plain, Workers::None, &spec));
    let boxed: Box<dyn Sampler> = Box::new(Curriculum(0));
    let mut loader = start(builder().sampler(boxed), Workers::None, &spec);
    let phrases = ["a sampler that has no state"];
    assert_error(loader.load_state(&state), InvalidData, &phrases);
}

#[test]
fn boxed_datasets_keep_their_states() {
    let numbers =
        || -> Box<dyn Dataset + Send> { Box::new(Numbers(Spec::numbers(9).stateful(), 0)) };
    let stream =
        || -> Box<dyn StreamDataset + Send> { Box::new(Counter(Spec::stream(9).stateful(), 0)) };
    for [mut first, mut second] in [
        [(); 2].map(|()| builder().no_workers(numbers()).unwrap()),
        [(); 2].map(|()| builder().no_workers(stream()).unwrap()),
    ] {
        next(&mut first);
        second.load_state(&saved(&first)).unwrap();
        let rest = rest_of_epoch(&mut second);
        assert_eq!(indices(&rest), [4, 5, 6, 7, 8]);
        assert_eq!(rest, rest_of_epoch(&mut first));
    }
}

#[test]
fn a_new_process_resumes_without_reading_the_skipped_samples() {
    let directory = tempfile::tempdir().unwrap();
    let (spec, log) = (Spec::numbers(30), directory.path().join("log"));
    let mut loader = start(
        builder().shuffle(true).seed(3),
        Workers::Processes(2),
        &spec,
    );
    let mut epoch = loader.epoch(1);
    assert_eq!(epoch.by_ref().take(3).count(), 3);
    let state = epoch.loader().state().unwrap().to_json();
    let resumed = train(actor("train", &spec.logged(&log)).arg(state));
    assert_eq!(resumed, rest_of_epoch(&mut loader));
    assert_eq!(sorted(read_log(&log)), sorted(indices(&resumed)));
}

#[test]
fn unordered_delivery_resumes_with_exactly_the_missing_batches() {
    let directory = tempfile::tempdir().unwrap();
    let (spec, gate) = (Spec::numbers(80), directory.path().join("gate"));
    let stuck = spec.clone().with(0, Mishap::WaitFor(gate.clone()));
    let mut loader = start(builder().in_order(false), Workers::Threads(2), &stuck);
    let before: Vec<Seen> = (0..9).map(|_| next(&mut loader).unwrap()).collect();
    // A worker is stuck, so this shows too that taking a state waits for none.
    let state = saved(&loader);
    File::create(gate).unwrap();
    let whole = rest_of_epoch(&mut start(builder(), Workers::None, &spec));
    for workers in EACH_KIND {
        let mut resumed = start(builder(), workers, &spec);
        resumed.load_state(&state).unwrap();
        assert_eq!(
            sorted([before.clone(), rest_of_epoch(&mut resumed)].concat()),
            whole
        );
    }
}

#[test]
fn a_running_loader_can_be_rolled_back() {
    for spec in [Spec::numbers(40).stateful(), Spec::stream(40).stateful()] {
        let mut loader = start(builder(), Workers::Processes(2), &spec);
        for _ in 0..3 {
            let state = saved(&loader);
            let ahead = [(); 3].map(|()| next(&mut loader));
            loader.load_state(&state).unwrap();
            assert_eq!([(); 3].map(|()| next(&mut loader)), ahead);
        }
    }
}

/// A small state for the tests to spoil.
const VERSION_1: &str = r#"{"version":1,"dataset":{"len":10,"is_stateful":false},
"batching":{"batch_size":4,"drop_last":false,"shard":{"rank":0,"world_size":1},"pad_shards":false},
"sampler":"shuffle","seed":7,"epoch":3,"sampler_state":null,
"position":{"delivered":1,"ahead":[],"next_worker":0,"workers":[]}}"#;

fn load(builder: LoaderBuilder, spec: &Spec, json: &str) -> pinlane::Result<Loader> {
    let mut loader = start(builder, Workers::None, spec);
    let before = saved(&loader);
    let loaded = State::from_json(json).and_then(|state| loader.load_state(&state));
    assert!(loaded.is_ok() || saved(&loader) == before);
    loaded.map(|()| loader)
}

#[test]
fn the_small_state_loads_until_it_is_spoiled() {
    let mut loader = load(builder().shuffle(true), &Spec::numbers(10), VERSION_1).unwrap();
    assert_eq!(indices(&rest_of_epoch(&mut loader)), [7, 5, 6, 1, 3, 8]);
}

#[test]
fn a_state_that_does_not_fit_is_refused_with_both_values() {
    let shuffled = || builder().shuffle(true);
    for (builder, len, phrases) in [
        (shuffled(), 11, ["10 samples", "11 samples"]),
        (
            shuffled().batch_size(5),
            10,
            ["batch size 4", "batch size 5"],
        ),
        (
            shuffled().drop_last(true),
            10,
            ["drop_last false", "drop_last true"],
        ),
        (
            shuffled().shard(Shard::new(1, 2).unwrap()),
            10,
            ["0 of 1", "1 of 2"],
        ),
        (builder(), 10, ["shuffle", "sequential"]),
    ] {
        assert_error(
            load(builder, &Spec::numbers(len), VERSION_1),
            InvalidData,
            &phrases,
        );
    }
    for (from, to, phrase) in [
        (r#""version":1"#, r#""version":3,"new":0"#, "version 3"),
        (r#""delivered":1"#, r#""delivered":4"#, "batch 4"),
        (r#""ahead":[]"#, r#""ahead":[0]"#, "damaged"),
        ("}}", "", "not a loader's state"),
    ] {
        let loaded = load(shuffled(), &Spec::numbers(10), &VERSION_1.replace(from, to));
        assert_error(loaded, InvalidData, &[phrase]);
    }
}

#[test]
fn a_datasets_own_state_needs_the_same_worker_count() {
    let spec = Spec::stream(40).stateful();
    let mut loader = start(builder(), Workers::Threads(2), &spec);
    next(&mut loader);
    let loaded = load(builder(), &spec, &saved(&loader).to_json());
    assert_error(loaded, InvalidData, &["2 workers", "has 1"]);
}

#[test]
fn a_stream_without_a_state_can_be_saved_only_between_epochs() {
    let mut loader = start(builder(), Workers::Threads(2), &Spec::stream(40));
    next(&mut loader);
    assert_error(loader.state(), Unsupported, &["`state` and `restore`"]);
    rest_of_epoch(&mut loader);
    let resumed = load(builder(), &Spec::stream(40), &saved(&loader).to_json());
    assert_eq!(resumed.unwrap().current_epoch(), 1);
}

proptest! {
    #![proptest_config(crate::support::seeded())]

    #[test]
    fn a_damaged_state_is_refused_or_gives_part_of_an_epoch(
        at in 0..VERSION_1.len(),
        len in 0..3usize,
        patch in "[0-9]{0,20}|18446744073709551615|-1|null|\\[[0-9]\\]|[ -~]",
    ) {
        let mut json = VERSION_1.to_owned();
        json.replace_range(at..(at + len).min(json.len()), &patch);
        if let Ok(mut loader) = load(builder().shuffle(true), &Spec::numbers(10), &json) {
            let rest = sorted(indices(&rest_of_epoch(&mut loader)));
            prop_assert!(rest.is_sorted_by(|a, b| a < b));
        }
    }
}

/// What the first release of format 2 wrote after one batch of `backwards`. It never changes.
const VERSION_2: &str = r#"{"version":2,"dataset":{"len":8,"is_stateful":false},
"batching":{"batch_size":4,"drop_last":false,"shard":{"rank":0,"world_size":1},"pad_shards":false},
"sampler":"custom","seed":0,"epoch":0,"sampler_state":null,
"position":{"delivered":1,"ahead":[],"next_worker":0,"workers":[]},
"order_checksum":12711519189011686189}"#;

#[test]
fn a_custom_sampler_that_gives_other_indices_is_refused() {
    let backwards = || builder().sampler(|len, _, _: &mut Rng| (0..len).rev().collect());
    let forwards = builder().sampler(|len, _, _: &mut Rng| all(len));
    let [mut first, mut same, mut other] =
        [backwards(), backwards(), forwards].map(|it| start(it, Workers::None, &Spec::numbers(8)));
    next(&mut first);
    assert_eq!(
        first.state().unwrap().to_json(),
        VERSION_2.replace('\n', "")
    );

    let state = State::from_json(VERSION_2).unwrap();
    same.load_state(&state).unwrap();
    assert_eq!(indices(&rest_of_epoch(&mut same)), [3, 2, 1, 0]);
    other.load_state(&state).unwrap();
    assert_error(other.next_batch(), InvalidData, &["did not repeat"]);
    assert_eq!(other.epoch(1).count(), 2);
}
