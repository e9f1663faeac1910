//! Seeded property tests: the schedule against simulated workers that finish at random.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::rng::Rng;

/// What the workers are asked for.
#[derive(Clone)]
enum Load {
    /// This many numbered batches.
    Indexed(u64),
    /// A stream of this many batches for each worker.
    Streams(Vec<u64>),
}

struct World {
    schedule: Schedule,
    load: Load,
    /// Replies that each worker has finished and the consumer has not taken.
    ready: Vec<usize>,
    bytes: usize,
    rng: Rng,
}

/// A delivered batch: its worker, that worker's count of batches, and the order's number.
type Delivery = (usize, u64, u64);

impl World {
    fn new(plan: Plan, load: Load, from: Position, seed: u64) -> Self {
        let mut schedule = Schedule::new(plan);
        schedule.begin(from).unwrap();
        let mut rng = Rng::new(seed);
        let bytes = 1 << rng.below(30);
        let ready = vec![0; plan.workers];
        Self {
            schedule,
            load,
            ready,
            bytes,
            rng,
        }
    }

    fn top_up(&mut self) {
        let count = match self.load {
            Load::Indexed(count) => count,
            Load::Streams(_) => u64::MAX,
        };
        while let Some(number) = self.schedule.wanted(0).filter(|&it| it < count) {
            self.schedule
                .submit(&number.to_le_bytes(), |worker| self.ready[worker]);
        }
        let plan = self.schedule.plan;
        assert!(self.schedule.outstanding <= plan.prefetch * plan.workers);
    }

    fn take(&mut self, worker: usize) -> Option<Delivery> {
        let order = &self.schedule.orders(worker)[0];
        assert_eq!(order.bytes, order.number.to_le_bytes());
        let (number, made) = (order.number, self.schedule.position.workers[worker].batches);
        if matches!(&self.load, Load::Streams(lengths) if lengths[worker] == made) {
            self.ready[worker] = 0;
            self.schedule.take(worker, None, None);
            return None;
        }
        self.ready[worker] -= 1;
        self.schedule.take(worker, Some(self.bytes), None);
        Some((worker, made, number))
    }

    fn next(&mut self) -> Option<Delivery> {
        loop {
            self.top_up();
            let worker = self.rng.below(self.ready.len() as u64) as usize;
            let may_deliver = match self.schedule.awaited() {
                Awaited::Nobody => return None,
                Awaited::Anybody => true,
                Awaited::Worker(awaited) => awaited == worker,
            };
            let (ready, queued) = (self.ready[worker], self.schedule.orders(worker).len());
            match self.rng.below(16) {
                0..8 if ready < queued => self.ready[worker] += 1,
                8.. if ready > 0 && may_deliver => {
                    if let Some(delivery) = self.take(worker) {
                        return Some(delivery);
                    }
                }
                _ => {}
            }
        }
    }

    fn run(&mut self, most: usize) -> Vec<Delivery> {
        std::iter::from_fn(|| self.next()).take(most).collect()
    }
}

fn plan(workers: usize, prefetch: usize, dispatch: Dispatch, in_order: bool) -> Plan {
    Plan {
        workers,
        prefetch,
        dispatch,
        in_order,
    }
}

fn plans() -> impl Strategy<Value = Plan> {
    let dispatch = prop_oneof![Just(Dispatch::Rotation), Just(Dispatch::Free)];
    (1..6usize, 1..4usize, dispatch, any::<bool>()).prop_map(|(w, p, d, o)| plan(w, p, d, o))
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_batch_arrives_once_across_a_resume_under_another_plan(
        first in plans(), second in plans(), count in 0..60u64, stop in 0..60usize, seed: u64,
    ) {
        let mut world = World::new(first, Load::Indexed(count), Position::default(), seed);
        let before = world.run(stop);
        let from = Position { workers: Vec::new(), ..world.schedule.position.clone() };
        let after = World::new(second, Load::Indexed(count), from, !seed).run(usize::MAX);

        for (plan, part) in [(first, &before), (second, &after)] {
            prop_assert!(!plan.in_order || part.is_sorted_by_key(|delivery| delivery.2));
        }
        let mut all: Vec<u64> = before.iter().chain(&after).map(|d| d.2).collect();
        all.sort_unstable();
        prop_assert_eq!(all, (0..count).collect::<Vec<_>>());
    }

    #[test]
    fn rotation_gives_batch_k_to_worker_k_modulo_workers(
        workers in 1..6usize, prefetch in 1..4usize, seed: u64,
    ) {
        let plan = plan(workers, prefetch, Dispatch::Rotation, true);
        let all = World::new(plan, Load::Indexed(40), Position::default(), seed).run(usize::MAX);
        prop_assert_eq!(all.len(), 40);
        prop_assert!(all.iter().all(|&(worker, _, k)| worker == k as usize % workers));
    }

    #[test]
    fn streams_interleave_in_turn_across_a_resume(
        lengths in prop::collection::vec(0..8u64, 1..6),
        prefetch in 1..4usize, stop in 0..30usize, seed: u64,
    ) {
        let plan = plan(lengths.len(), prefetch, Dispatch::Rotation, true);
        let load = Load::Streams(lengths.clone());
        let mut world = World::new(plan, load.clone(), Position::default(), seed);
        let mut all = world.run(stop);
        all.extend(World::new(plan, load, world.schedule.position.clone(), !seed).run(usize::MAX));

        let expected: Vec<(usize, u64)> = (0..8)
            .flat_map(|round| (0..lengths.len()).map(move |worker| (worker, round)))
            .filter(|&(worker, round)| round < lengths[worker])
            .collect();
        prop_assert_eq!(all.iter().map(|d| (d.0, d.1)).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn large_batches_cost_a_worker_no_more_memory_than_a_rotation(
        workers in 1..6usize, prefetch in 1..4usize, seed: u64,
    ) {
        let plan = plan(workers, prefetch, Dispatch::Free, true);
        let mut world = World::new(plan, Load::Indexed(100), Position::default(), seed);
        world.bytes = 1 << 25;
        while let Some((held, ..)) = world.next() {
            world.top_up();
            for worker in 0..workers {
                let blocks = world.schedule.orders(worker).len() + usize::from(worker == held);
                prop_assert!(blocks <= prefetch + 1);
            }
        }
    }
}

#[test]
fn a_fast_worker_gets_more_than_its_share() {
    let mut schedule = Schedule::new(plan(2, 2, Dispatch::Free, true));
    schedule.begin(Position::default()).unwrap();
    for _ in 0..100 {
        while schedule.wanted(0).is_some() {
            // Worker 1 finishes at once, and worker 0 only when it is waited for.
            schedule.submit(&[], |worker| worker * usize::MAX);
        }
        let Awaited::Worker(worker) = schedule.awaited() else {
            panic!("orders are outstanding");
        };
        schedule.take(worker, Some(1024), None);
    }
    assert!(schedule.position.workers[1].batches >= 75);
}

#[test]
fn an_impossible_position_is_refused() {
    let at = |delivered, ahead: &[u64], workers| Position {
        delivered,
        ahead: ahead.to_vec(),
        next_worker: 0,
        workers: vec![WorkerPosition::default(); workers],
    };
    let mut schedule = Schedule::new(plan(2, 2, Dispatch::Free, true));
    assert!(schedule.begin(at(3, &[5, 9], 2)).is_ok());
    for wrong in [
        at(3, &[3], 2),
        at(3, &[9, 5], 2),
        at(u64::MAX, &[], 2),
        at(3, &[], 3),
    ] {
        assert!(schedule.begin(wrong).is_err());
        assert_eq!(schedule.position, at(3, &[5, 9], 2));
    }
}
