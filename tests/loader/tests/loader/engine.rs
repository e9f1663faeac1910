//! The engine as the Python loader uses it, with workers that the test starts.

use std::thread::{self, JoinHandle};

use pinlane::{DType, ErrorKind, Layout, ReceiverOptions, SenderOptions, Value, Wait};
use pinlane_loader::internal::{
    Death, Dispatch, Engine, Life, Plan, Policy, Position, Reply, Step, Task, Work, Worker,
};

use crate::support::{PATIENCE, assert_error};

const PLAN: Plan = Plan {
    workers: 2,
    prefetch: 2,
    dispatch: Dispatch::Rotation,
    in_order: true,
};

/// Answers with a large tensor that starts with the epoch's setup and the order.
fn echo(address: &str) -> JoinHandle<()> {
    let mut worker = connect(address);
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

fn connect(address: &str) -> Worker {
    Worker::connect(address, SenderOptions::new()).unwrap()
}

fn bind() -> Engine {
    Engine::bind(ReceiverOptions::new(), PLAN, Policy::default()).unwrap()
}

/// The address of the worker that the engine wants started.
fn start(engine: &mut Engine) -> String {
    let Ok(Step::Perform(worker, Task::Start(_))) = engine.next(Wait::Never) else {
        panic!("no worker is wanted");
    };
    engine.observe(worker, Life::Running(None));
    engine.address(worker)
}

/// The next step but a task. Asked about a worker, it says that only `ended` have ended.
fn next(engine: &mut Engine, ended: &[usize]) -> Step {
    loop {
        match engine.next(PATIENCE).unwrap() {
            Step::Perform(worker, Task::Check) if !ended.contains(&worker) => {
                engine.observe(worker, Life::Running(None));
            }
            Step::Perform(worker, _) => engine.observe(worker, Life::Ended(None)),
            step => return step,
        }
    }
}

fn next_echo(engine: &mut Engine) -> (usize, [u8; 2]) {
    let Step::Reply(Reply::Batch(batch), receipt) = next(engine, &[]) else {
        panic!("no batch");
    };
    let bytes = batch.value().as_tensor().unwrap().as_bytes().unwrap();
    (receipt.worker, [bytes[0], bytes[1]])
}

fn next_death(engine: &mut Engine) -> Death {
    match next(engine, &[0]) {
        Step::Died(death) => *death,
        step => panic!("{step:?}"),
    }
}

fn begin(engine: &mut Engine, setup: u8) {
    engine
        .begin_epoch(0, &[setup], Position::default())
        .unwrap();
    (0..4).for_each(|order| engine.submit(&[order]));
    assert_eq!(engine.wanted(0), None);
}

fn dismiss(engine: &mut Engine, threads: impl IntoIterator<Item = JoinHandle<()>>) {
    engine.dismiss(PATIENCE);
    assert!(matches!(next(engine, &[0, 1]), Step::Idle));
    threads.into_iter().for_each(|it| it.join().unwrap());
}

#[test]
fn generations_of_workers_share_the_arenas_and_none_of_the_batches() {
    let mut engine = bind();
    for generation in 0..10 {
        begin(&mut engine, generation);
        let threads = [(); 2].map(|()| echo(&start(&mut engine)));
        for order in 0..3 {
            let worker = usize::from(order % 2);
            assert_eq!(next_echo(&mut engine), (worker, [generation, order]));
        }
        dismiss(&mut engine, threads);
        engine.restart(PLAN, Policy::default()).unwrap();
    }
    let stats = engine.receiver().stats();
    assert!(stats.peak_arena_bytes < 12 << 20, "{stats:?}");
}

#[test]
fn an_abandoned_epoch_delivers_nothing_more() {
    let mut engine = bind();
    let threads = [(); 2].map(|()| echo(&start(&mut engine)));
    engine.await_start(PATIENCE.into()).unwrap();
    begin(&mut engine, 1);
    assert_eq!(next_echo(&mut engine), (0, [1, 0]));
    assert_eq!(engine.position().delivered, 1);
    begin(&mut engine, 2);
    let echoes = [next_echo(&mut engine), next_echo(&mut engine)];
    assert_eq!(echoes, [(0, [2, 0]), (1, [2, 1])]);
    dismiss(&mut engine, threads);
}

#[test]
fn a_worker_that_was_given_up_cannot_take_its_replacements_orders() {
    let mut engine = bind();
    let [old, _] = [(); 2].map(|()| start(&mut engine));
    begin(&mut engine, 1);
    assert_eq!(engine.awaited()[0].order, [0]);
    for _ in 0..2 {
        let death = next_death(&mut engine);
        assert_eq!((death.worker, death.lost.unwrap().number), (0, 0));
    }
    engine.retry(0);
    let address = start(&mut engine);
    let mut late = connect(&old);
    let replacement = echo(&address);
    assert_eq!(next_echo(&mut engine), (0, [1, 0]));
    assert_eq!(late.next(PATIENCE).unwrap(), Work::Stop);
    dismiss(&mut engine, [replacement]);
}

#[test]
fn a_worker_that_ends_right_after_connecting_has_connected() {
    let mut engine = bind();
    let [mut address, _] = [(); 2].map(|()| start(&mut engine));
    begin(&mut engine, 1);
    for _ in 0..200 {
        drop(connect(&address));
        engine.observe(0, Life::Ended(None));
        assert!(next_death(&mut engine).had_connected);
        engine.retry(0);
        address = start(&mut engine);
    }
}

#[test]
fn a_worker_that_answers_out_of_turn_costs_only_its_own_lane() {
    let mut engine = bind();
    let [mut worker, _other] = [(); 2].map(|()| connect(&start(&mut engine)));
    begin(&mut engine, 1);
    engine.await_start(PATIENCE.into()).unwrap();
    assert_error(worker.end(PATIENCE), ErrorKind::InvalidInput, &["no order"]);
    // The epoch, the first order, which is left unanswered, and the second.
    (0..3).for_each(|_| assert_ne!(worker.next(PATIENCE).unwrap(), Work::Stop));
    worker.reply(&mut Value::None, PATIENCE).unwrap();
    let summary = next_death(&mut engine).summary;
    assert_eq!(summary, "worker 0 was lost (it answered out of turn)");
}

#[test]
fn a_worker_does_not_wait_for_an_engine_that_is_gone() {
    let address = start(&mut bind());
    let connected = Worker::connect(&address, SenderOptions::new());
    assert_error(connected.map(drop), ErrorKind::NotFound, &[]);
}
