//! The engine as the Python and C loaders use it, with workers that it did not start.

use std::thread::{self, JoinHandle};

use pinlane::{DType, ErrorKind, Layout, ReceiverOptions, SenderOptions, Value, Wait};
use pinlane_loader::engine::{Dispatch, Engine, Plan, Position, Step, Work, Worker};

use crate::support::{PATIENCE, assert_error, eventually};

const PLAN: Plan = Plan {
    workers: 2,
    prefetch: 2,
    dispatch: Dispatch::Rotation,
    in_order: true,
};

/// Answers with a large tensor that starts with the epoch's setup and the order.
fn echo(engine: &Engine, worker: usize) -> JoinHandle<()> {
    let mut worker = Worker::connect(&engine.address(worker), SenderOptions::new()).unwrap();
    thread::spawn(move || {
        let mut prefix = Vec::new();
        loop {
            let order = match worker.next(PATIENCE).unwrap() {
                Work::Epoch { setup, .. } => {
                    prefix = setup.to_vec();
                    continue;
                }
                Work::Order { order, .. } => [&prefix, order].concat(),
                Work::Stop => return,
            };
            let layout = Layout::new(DType::U8, [1 << 20]).unwrap();
            let mut tensor = worker.sender().reserve(layout, PATIENCE).unwrap();
            tensor.write_at(0, &order).unwrap();
            worker.reply(&mut tensor.into(), PATIENCE).unwrap();
        }
    })
}

fn next_echo(engine: &mut Engine) -> (usize, [u8; 2]) {
    let Step::Batch(reply) = engine.next(PATIENCE).unwrap() else {
        panic!("no batch");
    };
    let bytes = reply.batch.value().as_tensor().unwrap().as_bytes().unwrap();
    (reply.worker, [bytes[0], bytes[1]])
}

fn begin(engine: &mut Engine, setup: u8) {
    engine
        .begin_epoch(0, &[setup], Position::default())
        .unwrap();
    assert!((0..4).all(|order| engine.submit(&[order])) && !engine.has_room());
}

#[test]
fn generations_of_workers_share_the_arenas_and_none_of_the_batches() {
    let mut engine = Engine::bind(ReceiverOptions::new(), PLAN).unwrap();
    for generation in 0..10 {
        begin(&mut engine, generation);
        let threads = [echo(&engine, 0), echo(&engine, 1)];
        for order in 0..3 {
            assert_eq!(
                next_echo(&mut engine),
                (usize::from(order % 2), [generation, order])
            );
        }
        engine.restart(PLAN).unwrap();
        engine.drain(PATIENCE).unwrap();
        threads.into_iter().for_each(|it| it.join().unwrap());
        assert!(matches!(engine.next(Wait::Never), Ok(Step::Idle)));
    }
    let stats = engine.stats();
    assert!(
        stats.batches == 30 && stats.transport.peak_arena_bytes < 12 << 20,
        "{stats:?}"
    );
}

#[test]
fn a_cancelled_epoch_delivers_nothing_more() {
    let mut engine = Engine::bind(ReceiverOptions::new(), PLAN).unwrap();
    let threads = [echo(&engine, 0), echo(&engine, 1)];
    eventually(|| engine.poll().is_ok() && engine.has_joined(0) && engine.has_joined(1));
    begin(&mut engine, 1);
    assert_eq!(next_echo(&mut engine), (0, [1, 0]));
    engine.cancel();
    assert!(!engine.submit(&[9]) && engine.position().delivered == 1);
    assert!(matches!(engine.next(Wait::Never), Ok(Step::Idle)));
    begin(&mut engine, 2);
    assert_eq!(
        [next_echo(&mut engine), next_echo(&mut engine)],
        [(0, [2, 0]), (1, [2, 1])]
    );
    engine.dismiss();
    threads.into_iter().for_each(|it| it.join().unwrap());
}

#[test]
fn a_worker_that_was_given_up_cannot_take_its_replacements_orders() {
    let mut engine = Engine::bind(ReceiverOptions::new(), PLAN).unwrap();
    begin(&mut engine, 1);
    assert_eq!(engine.awaited()[0].order, [0]);
    let old = engine.address(0);
    engine.notice_exit(0).unwrap();
    for _ in 0..2 {
        let Ok(Step::Died(death)) = engine.next(PATIENCE) else {
            panic!("no death");
        };
        let lost: Vec<u64> = death.lost.iter().map(|order| order.number).collect();
        assert_eq!((death.worker, death.tries, lost), (0, 1, vec![0, 2]));
    }
    engine.replace(0);
    let mut late = Worker::connect(&old, SenderOptions::new()).unwrap();
    let replacement = echo(&engine, 0);
    assert_eq!(next_echo(&mut engine), (0, [1, 0]));
    assert_eq!(late.next(PATIENCE).unwrap(), Work::Stop);
    engine.dismiss();
    replacement.join().unwrap();
}

#[test]
fn a_worker_that_ends_right_after_connecting_has_joined() {
    let mut engine = Engine::bind(ReceiverOptions::new(), PLAN).unwrap();
    for _ in 0..200 {
        drop(Worker::connect(&engine.address(0), SenderOptions::new()).unwrap());
        engine.notice_exit(0).unwrap();
        begin(&mut engine, 1);
        let Ok(Step::Died(death)) = engine.next(PATIENCE) else {
            panic!("no death");
        };
        assert!(death.had_joined);
        engine.replace(0);
    }
}

#[test]
fn a_worker_that_answers_out_of_turn_costs_only_its_own_lane() {
    let mut engine = Engine::bind(ReceiverOptions::new(), PLAN).unwrap();
    begin(&mut engine, 1);
    let mut worker = Worker::connect(&engine.address(0), SenderOptions::new()).unwrap();
    eventually(|| engine.poll().is_ok() && engine.has_joined(0));
    assert_error(worker.end(PATIENCE), ErrorKind::InvalidInput, &["no order"]);
    // The epoch, the first order, which is left unanswered, and the second.
    (0..3).for_each(|_| assert_ne!(worker.next(PATIENCE).unwrap(), Work::Stop));
    worker.reply(&mut Value::None, PATIENCE).unwrap();
    let Ok(Step::Died(death)) = engine.next(PATIENCE) else {
        panic!("no death");
    };
    assert_eq!(
        (death.cause.kind(), death.lost.len()),
        (ErrorKind::Protocol, 2)
    );
}

#[test]
fn a_worker_does_not_wait_for_an_engine_that_is_gone() {
    let address = Engine::bind(ReceiverOptions::new(), PLAN)
        .unwrap()
        .address(0);
    let connected = Worker::connect(&address, SenderOptions::new());
    assert_error(connected.map(drop), ErrorKind::NotFound, &[]);
}
