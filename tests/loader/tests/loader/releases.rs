//! What every later release owes to the users of this one.

use loader_tests::{Seen, Spec};
use pinlane_loader::{Loader, LoaderBuilder, Shard, State};
use serde::Deserialize;

use crate::resume::Curriculum;
use crate::support::*;

/// A state as 0.1.0 wrote it, and the rest of its epoch and the next as that loader went on.
#[derive(Deserialize)]
struct Saved {
    name: String,
    state: serde_json::Value,
    epochs: [Vec<Seen>; 2],
}

fn loader_of(name: &str, builder: LoaderBuilder) -> Loader {
    let second_rank = Shard::new(1, 3).unwrap();
    let weights: Vec<f64> = (0..18).map(f64::from).collect();
    let (builder, spec) = match name {
        "sequential" => (builder.drop_last(true), Spec::numbers(18)),
        "shuffled" | "out of order" => (builder.shuffle(true), Spec::numbers(18)),
        "padded shard" => (
            builder.shuffle(true).shard(second_rank).pad_shards(true),
            Spec::numbers(40),
        ),
        "weighted" => (builder.weighted(weights, 15), Spec::numbers(18)),
        "stateful sampler" => (builder.sampler(Curriculum(5)), Spec::numbers(30)),
        "stateful dataset" => (builder, Spec::numbers(18).stateful()),
        "stream" => (builder.shard(second_rank), Spec::stream(50).stateful()),
        _ => panic!("no loader is called {name}"),
    };
    start(builder, Workers::Threads(2), &spec)
}

/// The file is never written again: a new format gets a file of its own.
#[test]
fn states_of_the_first_release_give_the_same_batches() {
    let lines = include_str!("../../fixtures/states-0.1.0.jsonl").lines();
    let all: Vec<Saved> = lines.map(|it| serde_json::from_str(it).unwrap()).collect();
    assert_eq!(all.len(), 8);
    for Saved {
        name,
        state,
        epochs,
    } in all
    {
        let mut loader = loader_of(&name, builder());
        let state = State::from_json(&state.to_string()).unwrap();
        loader.load_state(&state).unwrap();
        assert_eq!(
            [(); 2].map(|()| rest_of_epoch(&mut loader)),
            epochs,
            "{name}"
        );
    }
}

/// A private field can take these from a type, and so break its users.
#[test]
fn the_public_types_keep_their_threads() {
    use pinlane::*;
    fn moves<T: Send>() {}
    fn is_shared<T: Send + Sync>() {}
    macro_rules! each {
        ($check:ident: $($name:ty),+) => { $($check::<$name>();)+ };
    }
    each!(moves: Loader, LoaderBuilder, Receiver, Sender, BatchMut<'_>, pinlane_loader::Epoch<'_>);
    each!(is_shared: Arena, Batch, Tensor, TensorMut, Value<Tensor>, Event, Error, Interrupter);
    each!(is_shared: ReceiverOptions, SenderOptions, Device, Stream, Probe, Stats);
    each!(is_shared: State, pinlane_loader::FileDataset, pinlane_loader::Stats);
}
