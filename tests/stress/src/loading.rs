//! Loaders whose workers die, and workers whose loader dies.

use crate::board::Seat;
use crate::census::Delays;
use crate::content;
use crate::fate::{Blow, Fate};
use crate::holders::Holders;
use crate::random::{self, Draw};
use crate::role::{self, Cast, Role};
use crate::scenario::{Kind, Scenario};
use crate::system::{self, Change, SIGKILL, SIGSTOP};
use pinlane::faults::Step;
use pinlane_loader::{
    BatchMut, Context, Dataset, DatasetResult, Loader, LoaderBuilder, OnWorkerDeath,
};
use std::time::{Duration, Instant};

/// What a batch's bytes follow from: its samples and its random numbers.
fn key(indices: &[usize], context: &mut Context) -> u64 {
    let mix = |key, &index: &usize| random::derive(key, index as u64).next_u64();
    indices.iter().fold(context.rng().next_u64(), mix)
}

/// A dataset that is one function.
#[derive(Clone)]
struct Samples<F>(F);

impl<F: FnMut(u64, &mut BatchMut<'_>) -> pinlane::Result<()>> Dataset for Samples<F> {
    fn len(&self) -> usize {
        500
    }

    fn fill(
        &mut self,
        indices: &[usize],
        batch: &mut BatchMut<'_>,
        context: &mut Context,
    ) -> DatasetResult {
        Ok(self.0(key(indices, context), batch)?)
    }
}

fn builder(scenario: &Scenario) -> LoaderBuilder {
    Loader::builder()
        .batch_size(3)
        .shuffle(true)
        .seed(scenario.seed)
}

fn start_loader(cast: &Cast) -> Loader {
    builder(cast.scenario)
        .on_worker_death(OnWorkerDeath::Respawn)
        .max_tries(1000)
        .receiver_options(|options| cast.scenario.configure(options))
        .command(cast.scenario.senders, cast.command(Role::Worker))
        .unwrap()
}

pub fn play_worker(cast: &Cast) {
    let (scenario, board) = (cast.scenario, cast.board);
    let number = board.workers_started.bump();
    let rng = &mut random::derive(scenario.seed, number);
    let seat: &Seat = &board.senders[0];
    let signal = if rng.one_in(4) { SIGSTOP } else { SIGKILL };
    let fate = match scenario.kind {
        Kind::Orphans => Fate::ENDLESS,
        // A death before the first workers have all started is an error of the builder's.
        _ if number < scenario.senders as u64 => Fate {
            blow: Blow::Timed {
                signal: SIGKILL,
                after: 1,
                micros: 0,
            },
            ..Fate::ENDLESS
        },
        _ if rng.one_in(2) => Fate::timed(signal, scenario.life, rng),
        _ => Fate::at_step(
            Step::SENDER[rng.index(Step::SENDER.len())],
            signal,
            scenario.life,
            rng,
        ),
    };
    fate.approach(0, seat);
    let sticks = scenario.kind == Kind::Orphans && rng.one_in(2);
    let mut made = 0;
    let served = pinlane_loader::serve(Samples(|key, batch: &mut BatchMut<'_>| {
        made += 1;
        fate.approach(made, seat);
        if made > fate.batches {
            system::send(std::process::id() as i32, SIGKILL);
        }
        // By now the trainer is about to die, and this worker is deep in user code.
        if sticks && board.consumer.struck_at.is_set() {
            std::thread::sleep(2 * test_support::PATIENCE);
        }
        content::write(scenario, key, batch)
    }));
    panic!("{served:?}");
}

/// Every epoch must equal that of a loader with no workers.
pub fn run_with_deaths(cast: &Cast) {
    let (scenario, start) = (cast.scenario, Instant::now());
    let keys_only = Samples(|key, batch: &mut BatchMut<'_>| {
        batch.set(pinlane::Value::Int(key as i64));
        Ok(())
    });
    let board = cast.board;
    let waker = std::thread::spawn(|| {
        while !board.over.is_set() {
            std::thread::sleep(Duration::from_millis(20));
            system::resume_children();
        }
    });
    let mut reference = builder(scenario).no_workers(keys_only).unwrap();
    let (mut loader, mut holders) = (start_loader(cast), Holders::start(scenario));
    let mut epochs = 0;
    while loader.stats().respawns < scenario.kills
        || loader.stats().batches < scenario.batches
        || start.elapsed().as_secs() < scenario.seconds
    {
        for expected in reference.epoch(epochs) {
            let key = expected.unwrap().value().as_int().unwrap() as u64;
            holders.check(
                key,
                &loader.next_batch().unwrap().expect("the epoch is short"),
            );
            board.progress.bump();
        }
        assert!(loader.next_batch().unwrap().is_none(), "the epoch is long");
        epochs += 1;
    }
    let stats = loader.stats();
    let (batches, kills, time) = (stats.batches, stats.respawns, start.elapsed());
    println!("{batches} batches in {time:.1?}, in {epochs} epochs: {kills} workers replaced");
    assert!(
        stats.batches_by(scenario.route) > 0,
        "{}",
        loader.route_reason()
    );
    drop(loader);
    board.over.set(1);
    waker.join().unwrap();
    holders.finish();
}

pub fn play_trainer(cast: &Cast, fate: Fate) {
    system::die_with_parent();
    fate.approach(0, &cast.board.consumer);
    let mut loader = start_loader(cast);
    for batches in 1.. {
        loader.next_batch().unwrap();
        fate.approach(batches, &cast.board.consumer);
    }
}

pub fn run_orphans(cast: &Cast) {
    let (scenario, board, mut delays) = (cast.scenario, cast.board, Delays::default());
    for round in 0..scenario.kills {
        board.consumer.give_to(round);
        let fate = Fate::timed(
            SIGKILL,
            scenario.life,
            &mut random::derive(scenario.seed, round),
        );
        let trainer = role::start(&mut cast.command(Role::Trainer(fate)));
        while let Some((pid, change)) = system::next_change() {
            match pid == trainer {
                true => assert_eq!(change, Change::Killed),
                // Between orders, by the watchdog, or before it had connected.
                false => assert!(matches!(change, Change::Exited(0 | 1 | 69)), "{change:?}"),
            }
        }
        delays.add(board.consumer.struck_at.get(), system::now());
        board.progress.bump();
    }
    pinlane::clean().unwrap();
    delays.report("workers gone after", scenario.within_ms);
}
