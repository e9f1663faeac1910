//! Seeded property tests: the supervisor against simulated workers that start late, die anywhere
//! and leave slowly, on a simulated clock.

use std::collections::VecDeque;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::rng::Rng;
use crate::schedule::Dispatch;

const TICK: Duration = Duration::from_millis(10);

/// A worker's process and its lane.
#[derive(Default)]
struct Process {
    is_alive: bool,
    has_lane: bool,
    has_connected: bool,
    /// The next item of its stream.
    cursor: u8,
    /// Replies that wait in its lane: an item, or the end of its stream.
    replies: VecDeque<Option<u8>>,
    was_killed: bool,
}

struct World {
    supervisor: Supervisor,
    processes: Vec<Process>,
    /// The length of each worker's stream.
    lengths: Vec<u8>,
    sends_state: bool,
    /// How many more workers will die.
    deaths: u32,
    now: Instant,
    rng: Rng,
}

impl World {
    fn new(lengths: &[u8], policy: Policy, from: Position, deaths: u32, seed: u64) -> Self {
        let mut rng = Rng::new(seed);
        let plan = Plan {
            workers: lengths.len(),
            prefetch: 1 + rng.below(3) as usize,
            dispatch: Dispatch::Rotation,
            in_order: true,
        };
        let mut supervisor = Supervisor::new(plan, policy);
        supervisor.begin(from).unwrap();
        Self {
            supervisor,
            processes: lengths.iter().map(|_| Process::default()).collect(),
            lengths: lengths.to_vec(),
            sends_state: policy.replay == Replay::Always,
            deaths,
            now: Instant::now(),
            rng,
        }
    }

    fn perform(&mut self, worker: usize, task: &Task) {
        let process = &mut self.processes[worker];
        match task {
            Task::Start(_) => {
                assert!(!process.is_alive, "two processes in one place");
                *process = Process::default();
                process.is_alive = true;
            }
            Task::Check => {}
            Task::Kill => (process.is_alive, process.was_killed) = (false, true),
        }
        let life = match process.is_alive {
            true => Life::Running(Some(7)),
            false => Life::Ended(Some("died".into())),
        };
        self.supervisor.observe(worker, life, self.now);
    }

    fn close_lane(&mut self, worker: usize) {
        self.processes[worker].has_lane = false;
        let end = LaneEnd::Left(fault!(PeerDied, "gone"));
        self.supervisor.lane_ended(worker, end, self.now);
    }

    /// One worker does one thing.
    fn tick(&mut self, awaited: Awaited) -> Option<(usize, u8)> {
        self.now += TICK;
        let worker = self.rng.below(self.lengths.len() as u64) as usize;
        let process = &mut self.processes[worker];
        let schedule = &self.supervisor.schedule;
        match self.rng.below(12) {
            0 if process.is_alive && self.deaths > 0 => {
                (process.is_alive, self.deaths) = (false, self.deaths - 1);
            }
            1..3 if process.is_alive && !process.has_connected => {
                let state = schedule.position().workers[worker].state.as_ref();
                process.cursor = state.map_or(0, |it| it[0]);
                (process.has_lane, process.has_connected) = (true, true);
                assert!(self.supervisor.connected(worker));
            }
            3..7 if process.is_alive
                && process.has_lane
                && process.replies.len() < schedule.orders(worker).len()
                && process.replies.back() != Some(&None) =>
            {
                let item = Some(process.cursor).filter(|&it| it < self.lengths[worker]);
                process.cursor += u8::from(item.is_some());
                process.replies.push_back(item);
            }
            7..11 if awaited == Awaited::Worker(worker) && !process.replies.is_empty() => {
                let item = process.replies.pop_front().flatten();
                let state = item.filter(|_| self.sends_state).map(|it| vec![it + 1]);
                self.supervisor
                    .replied(worker, item.map(|_| 1), state)
                    .unwrap();
                return item.map(|item| (worker, item));
            }
            11 if !process.is_alive && process.has_lane && process.replies.is_empty() => {
                self.close_lane(worker);
            }
            _ => {}
        }
        None
    }

    /// The next item, as a loader would get it.
    fn next(&mut self) -> Result<Option<(usize, u8)>, Box<Death>> {
        for _ in 0..100_000 {
            while self.supervisor.schedule.wanted(0).is_some() {
                self.supervisor.schedule.submit(&[], |_| 0);
            }
            match self.supervisor.action(self.now) {
                // An interrupt may keep the loader from doing what it is asked.
                Action::Perform(..) if self.rng.below(4) == 0 => {}
                Action::Perform(worker, task) => self.perform(worker, &task),
                Action::Raise(death) => return Err(death),
                Action::Idle => return Ok(None),
                Action::Receive(awaited, _) => {
                    if let Some(item) = self.tick(awaited) {
                        return Ok(Some(item));
                    }
                }
            }
        }
        panic!("the supervisor hangs");
    }

    /// Up to `most` items, and whether a death stopped them for good.
    fn run(&mut self, most: usize) -> (Vec<(usize, u8)>, bool) {
        let mut items = Vec::new();
        while items.len() < most {
            match self.next() {
                Ok(Some(item)) => items.push(item),
                Ok(None) => break,
                Err(death) if death.verdict == Verdict::NoReplay => return (items, true),
                Err(death) => self.supervisor.retry(death.worker),
            }
        }
        (items, false)
    }
}

fn undisturbed(lengths: &[u8]) -> Vec<(usize, u8)> {
    let all = (0..8).flat_map(|item| (0..lengths.len()).map(move |worker| (worker, item)));
    all.filter(|&(worker, item)| item < lengths[worker])
        .collect()
}

fn policy(respawns: bool, replay: Replay) -> Policy {
    Policy {
        on_death: [OnWorkerDeath::Raise, OnWorkerDeath::Respawn][usize::from(respawns)],
        max_tries: 3,
        replay,
    }
}

fn lengths() -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(0..8u8, 1..5)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn deaths_and_a_resume_change_nothing(
        lengths in lengths(), respawns: bool, deaths in 0..8u32, stop in 0..20usize, seed: u64,
    ) {
        let policy = policy(respawns, Replay::Always);
        let mut world = World::new(&lengths, policy, Position::default(), deaths, seed);
        let (mut all, _) = world.run(stop);
        let saved = world.supervisor.schedule.position().clone();
        all.extend(World::new(&lengths, policy, saved, deaths, !seed).run(usize::MAX).0);
        prop_assert_eq!(all, undisturbed(&lengths));
    }

    #[test]
    fn a_stream_without_a_state_is_exact_or_refused(
        lengths in lengths(), respawns: bool, deaths in 0..3u32, seed: u64,
    ) {
        let policy = policy(respawns, Replay::FromState);
        let mut world = World::new(&lengths, policy, Position::default(), deaths, seed);
        let (items, is_refused) = world.run(usize::MAX);
        let want = undisturbed(&lengths);
        prop_assert!(want.starts_with(&items));
        prop_assert!(want == items || (is_refused && deaths > 0));
    }

    #[test]
    fn dismissed_workers_all_go_and_only_the_overdue_are_killed(
        // In ticks: how long each takes to finish its batch, and then to exit.
        delays in prop::collection::vec((0..150u32, 0..3000u32), 1..5), seed: u64,
    ) {
        let lengths = vec![7; delays.len()];
        let mut world = World::new(&lengths, Policy::default(), Position::default(), 0, seed);
        world.run(delays.len());
        let start = world.now;
        world.supervisor.dismiss(start + TICK * 100);
        for tick in 0.. {
            world.now = start + TICK * tick;
            for (worker, &(batch, exit)) in delays.iter().enumerate() {
                if tick == batch {
                    world.close_lane(worker);
                }
                world.processes[worker].is_alive &= tick < batch + exit;
            }
            let mut action = world.supervisor.action(world.now);
            while let Action::Perform(worker, task) = action {
                prop_assert!(!matches!(task, Task::Start(_)));
                world.perform(worker, &task);
                action = world.supervisor.action(world.now);
            }
            if matches!(action, Action::Idle) {
                break;
            }
            prop_assert!(tick <= 100 + 500 * 4 && matches!(action, Action::Receive(_, Some(_))));
        }
        for (process, &(batch, exit)) in world.processes.iter().zip(&delays) {
            let is_overdue = batch > 100 || exit > 500 * delays.len() as u32;
            prop_assert_eq!((process.is_alive, process.was_killed), (false, is_overdue));
        }
    }
}

#[test]
fn tries_are_counted_until_the_worker_replies() {
    let policy = policy(true, Replay::Always);
    let mut world = World::new(&[7], policy, Position::default(), 0, 1);
    let die = |world: &mut World| {
        if let Action::Perform(worker, task) = world.supervisor.action(world.now) {
            world.perform(worker, &task);
        }
        world.close_lane(0);
        world.perform(0, &Task::Kill);
        match world.supervisor.action(world.now) {
            Action::Raise(death) | Action::Perform(_, Task::Start(Some(death))) => death.verdict,
            action => panic!("{action:?}"),
        }
    };
    assert_eq!([die(&mut world), die(&mut world)], [Verdict::Replace; 2]);
    world.run(1);
    let verdicts = [(); 3].map(|()| die(&mut world));
    assert_eq!(
        verdicts,
        [Verdict::Replace, Verdict::Replace, Verdict::GiveUp(3)]
    );
}
