//! The policy against a model of senders and a consumer, with generated batches and schedules.

use super::snapshot::{Account, Arena, ArenaState, Awaited, Lane, Loan, Snapshot, Waiting};
use super::{Action, Refusal, decide, history_after};
use crate::arena::FreeList;
use crate::channel::lane::protocol::{Ask, Class, suits};
use proptest::prelude::*;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

const MIB: usize = 1 << 20;
/// The sizes of each lane's batches' tensors.
type Work = Vec<Vec<Vec<usize>>>;
/// An arena's number, and an offset and a length in it.
type Block = (usize, usize, usize);

#[derive(Default)]
struct Sender {
    to_make: VecDeque<Vec<usize>>,
    writing: Vec<Block>,
    in_flight: VecDeque<Vec<Block>>,
}

struct World {
    pool: Snapshot,
    now: Instant,
    /// The number and the free ranges of each of the pool's arenas.
    memory: Vec<(usize, FreeList)>,
    senders: Vec<Sender>,
    /// The consumer holds the last `keeps` batches while it waits for the next.
    held: VecDeque<Vec<Block>>,
    keeps: usize,
    /// The lanes of the batches to come, if the consumer takes them in order.
    order: Option<VecDeque<u64>>,
    created: usize,
    peak: usize,
    refusals: Vec<Refusal>,
}

impl World {
    fn new(work: &Work, limit: usize, in_order: bool, keeps: usize) -> Self {
        let now = Instant::now();
        let lanes = 1..=work.len() as u64;
        let turns = (0..99).flat_map(|turn| {
            lanes
                .clone()
                .filter(move |&id| turn < work[id as usize - 1].len())
        });
        let pool = Snapshot {
            arenas: Vec::new(),
            lanes: lanes
                .clone()
                .map(|id| Lane {
                    id,
                    posted: 0,
                    in_flight: 0,
                    moved_at: now,
                    waiting: None,
                })
                .collect(),
            accounts: [Account {
                limit,
                ..Account::default()
            }; 2],
            awaited: if in_order {
                Awaited::Unknown
            } else {
                Awaited::Any
            },
            batches: 0,
            consumer_moved_at: now,
            is_changing: false,
            is_surplus: false,
            idle_timeout: Duration::from_secs(60),
            stall_timeout: Duration::from_secs(10),
            page_size: 4096,
        };
        let sender = |batches: &Vec<_>| Sender {
            to_make: batches.clone().into(),
            ..Sender::default()
        };
        Self {
            pool,
            now,
            memory: Vec::new(),
            senders: work.iter().map(sender).collect(),
            held: VecDeque::new(),
            keeps,
            order: in_order.then(|| turns.collect()),
            created: 0,
            peak: 0,
            refusals: Vec::new(),
        }
    }

    /// Follows the schedule, and then gives everyone turns until nobody can go on.
    fn run(mut self, schedule: &[usize]) -> Self {
        schedule
            .iter()
            .for_each(|&actor| _ = self.step(actor % (self.senders.len() + 2)));
        while (0..self.senders.len() + 2).fold(false, |moved, actor| self.step(actor) | moved) {}
        self
    }

    fn is_done(&self) -> bool {
        self.senders
            .iter()
            .all(|it| it.to_make.is_empty() && it.in_flight.is_empty())
    }

    fn step(&mut self, actor: usize) -> bool {
        match actor {
            0 => self.serve(),
            1 => self.consume(),
            _ => self.write(actor - 2),
        }
    }

    fn write(&mut self, lane: usize) -> bool {
        let (sender, facts) = (&mut self.senders[lane], &mut self.pool.lanes[lane]);
        let Some(batch) = sender.to_make.front().filter(|_| facts.in_flight < 2) else {
            return false;
        };
        let Some(&bytes) = batch.get(sender.writing.len()) else {
            sender.to_make.pop_front();
            sender
                .in_flight
                .push_back(std::mem::take(&mut sender.writing));
            (facts.posted, facts.in_flight) = (facts.posted + 1, facts.in_flight + 1);
            return true;
        };
        let class = Class::for_host(bytes);
        for (arena, (number, free)) in self.pool.arenas.iter_mut().zip(&mut self.memory) {
            if let Some(loan) = arena
                .loan()
                .filter(|it| it.lane == lane && it.term.covers(facts.posted))
                && (arena.class == class && suits(arena.unit, bytes))
                && let Some(offset) = free.alloc(bytes, class.align())
            {
                let before = if let ArenaState::Busy(_, bytes) = arena.state {
                    bytes
                } else {
                    0
                };
                arena.state = ArenaState::Busy(loan, before + bytes);
                sender.writing.push((*number, offset, bytes));
                facts.waiting = None;
                return true;
            }
        }
        let holding = sender.writing.iter().map(|block| block.2).sum();
        let ask = Ask {
            id: 0,
            class,
            bytes,
            holding,
            batch: facts.posted,
        };
        let asks = facts.waiting.is_none();
        facts.waiting.get_or_insert(Waiting {
            ask,
            since: self.now,
            is_refused: false,
            device_full_at: None,
        });
        asks
    }

    fn consume(&mut self) -> bool {
        let next = self.order.as_ref().map(|order| order.front().copied());
        let before = self.pool.awaited;
        if let Some(Some(id)) = next {
            self.pool.awaited = Awaited::Lane(id);
        }
        let is_due =
            |it: &&mut Lane| it.in_flight > 0 && next.is_none_or(|next| next == Some(it.id));
        let Some(facts) = self.pool.lanes.iter_mut().find(is_due) else {
            return self.pool.awaited != before;
        };
        facts.in_flight -= 1;
        let batch = self.senders[facts.id as usize - 1]
            .in_flight
            .pop_front()
            .unwrap();
        for &(number, _, len) in &batch {
            let index = self.find(number).unwrap();
            let arena = &mut self.pool.arenas[index];
            arena.state = match arena.state {
                ArenaState::Busy(loan, bytes) if bytes == len => ArenaState::Idle(loan),
                ArenaState::Busy(loan, bytes) => ArenaState::Busy(loan, bytes - len),
                other => panic!("a block came from an arena that is {other:?}"),
            };
            arena.held += len;
            self.pool.accounts[0].held += len;
        }
        self.held.push_back(batch);
        if self.held.len() > self.keeps {
            for (number, offset, len) in self.held.pop_front().unwrap() {
                self.pool.accounts[0].held -= len;
                match self.find(number) {
                    Some(index) => {
                        self.pool.arenas[index].held -= len;
                        self.memory[index].1.free(offset, len);
                    }
                    None => self.pool.accounts[0].used -= len,
                }
            }
        }
        if let Some(order) = &mut self.order {
            order.pop_front();
            self.pool.awaited = order
                .front()
                .map_or(Awaited::Unknown, |&id| Awaited::Later(id));
        }
        true
    }

    fn find(&self, number: usize) -> Option<usize> {
        self.memory.iter().position(|it| it.0 == number)
    }

    /// Applies the policy until it has nothing to do.
    fn serve(&mut self) -> bool {
        for steps in 0..10_000 {
            for (arena, (_, free)) in self.pool.arenas.iter_mut().zip(&self.memory) {
                arena.longest_gap = free.ranges().map(|range| range.1).max().unwrap_or(0);
            }
            match decide(&self.pool, self.now, &|| usize::MAX) {
                Some(action) => self.apply(action),
                None => return steps > 0,
            }
        }
        panic!("the policy never comes to rest");
    }

    fn apply(&mut self, action: Action) {
        if let Action::Lend { lane, .. } | Action::Create { lane, .. } = action {
            let ask = self.pool.lanes[lane].waiting.unwrap().ask;
            self.pool.accounts[0].history = history_after(&self.pool, &ask);
        }
        let (lane, arena, term) = match action {
            Action::Recall(arena) => return self.recall(arena),
            Action::Retire(arena) | Action::GiveBack(arena) => return self.retire(arena),
            Action::Refuse { lane, why } => {
                self.pool.lanes[lane].waiting.as_mut().unwrap().is_refused = true;
                return self.refusals.push(why);
            }
            Action::Lend { lane, arena, term } => (lane, arena, term),
            Action::Overdraw { lane, len, term } => (lane, self.create(lane, len), term),
            Action::Create {
                lane,
                len,
                term,
                replaces,
            } => {
                let account = self.pool.accounts[0];
                assert!(account.used + len <= account.limit);
                replaces.into_iter().for_each(|arena| self.retire(arena));
                (lane, self.create(lane, len), term)
            }
        };
        let ask = self.pool.lanes[lane].waiting.take().unwrap().ask;
        self.recall(arena);
        assert!(
            self.memory[arena]
                .1
                .clone()
                .alloc(ask.bytes, ask.class.align())
                .is_some()
        );
        self.pool.arenas[arena].state = ArenaState::Offered(Loan { lane, term });
        // The real sender acknowledges even if a release has met its ask meanwhile.
        self.write(lane);
        if let ArenaState::Offered(loan) = self.pool.arenas[arena].state {
            self.pool.arenas[arena].state = ArenaState::Idle(loan);
        }
    }

    fn recall(&mut self, arena: usize) {
        assert!(
            self.pool.arenas[arena].is_available(),
            "an arena was taken from a writer"
        );
        self.pool.arenas[arena].state = ArenaState::Unlent;
    }

    fn retire(&mut self, index: usize) {
        self.recall(index);
        self.memory.remove(index);
        let arena = self.pool.arenas.remove(index);
        self.pool.accounts[0].used -= arena.len - arena.held;
    }

    fn create(&mut self, lane: usize, len: usize) -> usize {
        let ask = self.pool.lanes[lane].waiting.unwrap().ask;
        self.created += 1;
        self.pool.accounts[0].used += len;
        self.peak = self.peak.max(self.pool.accounts[0].used);
        self.memory.push((self.created, FreeList::new(len)));
        self.pool.arenas.push(Arena {
            class: ask.class,
            len,
            unit: ask.bytes,
            state: ArenaState::Unlent,
            is_reserved: true,
            can_trim: true,
            held: 0,
            longest_gap: len,
            uses: 0,
            used_at: self.now,
            used_at_batch: 0,
        });
        self.memory.len() - 1
    }
}

fn work() -> impl Strategy<Value = Work> {
    use prop::collection::vec;
    let tensor =
        prop_oneof![1..100_usize, 200..8000_usize, 16_000..64_000_usize].prop_map(|it| it * 256);
    vec(vec(vec(tensor, 1..5), 1..10), 1..7)
}

fn schedule() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(0..840_usize, 0..600)
}

/// In whole pages for each tensor.
fn largest_batch(work: &Work) -> usize {
    let pages = |batch: &Vec<usize>| batch.iter().map(|it| it.next_multiple_of(4096)).sum();
    work.iter().flatten().map(pages).max().unwrap()
}

proptest! {
    #[test]
    fn a_limit_of_three_batches_holds(work in work(), schedule in schedule(), in_order: bool, extra in prop_oneof![Just(0), 0..50 * MIB]) {
        let limit = 3 * largest_batch(&work) + extra;
        let world = World::new(&work, limit, in_order, 1).run(&schedule);
        prop_assert!(world.is_done() && world.refusals.is_empty());
        prop_assert!(world.peak <= limit, "{} of {limit}", world.peak);
    }

    #[test]
    fn the_limit_holds_beside_a_batch_that_a_forked_child_keeps(work in work(), schedule in schedule(), in_order: bool) {
        // The leader's gaps need a little more than the three batches.
        let (kept, limit) = (largest_batch(&work), largest_batch(&work) * 31 / 10);
        let mut world = World::new(&work, limit, in_order, 1);
        let account = &mut world.pool.accounts[0];
        (account.used, account.held, account.inherited) = (kept, kept, kept);
        let world = world.run(&schedule);
        prop_assert!(world.is_done() && world.refusals.is_empty());
        prop_assert!(world.peak <= limit, "{} of {limit}", world.peak);
    }

    #[test]
    fn a_limit_of_one_batch_never_deadlocks(work in work(), schedule in schedule(), in_order: bool) {
        let limit = largest_batch(&work);
        let world = World::new(&work, limit, in_order, 0).run(&schedule);
        prop_assert!(world.is_done() && world.refusals.is_empty());
        prop_assert!(world.peak <= 3 * limit);
    }

    #[test]
    fn a_consumer_that_keeps_everything_is_refused_in_time(work in work(), schedule in schedule(), in_order: bool) {
        let mut world = World::new(&work, 2 * largest_batch(&work), in_order, 99).run(&schedule);
        prop_assert!(world.refusals.is_empty());
        world.now += world.pool.stall_timeout;
        let world = world.run(&[]);
        prop_assert!(world.is_done() || world.refusals.contains(&Refusal::Stalled));
    }

    #[test]
    fn idle_memory_goes_back(work in work(), schedule in schedule(), is_surplus: bool) {
        let mut world = World::new(&work, usize::MAX, true, 0).run(&schedule);
        prop_assert!(world.is_done() && !world.pool.arenas.is_empty());
        world.pool.is_surplus = is_surplus;
        world.now += world.pool.idle_timeout * u32::from(!is_surplus);
        prop_assert_eq!(world.run(&[]).pool.accounts[0].used, 0);
    }
}

#[test]
fn few_arenas_reach_any_size_and_waste_under_a_quarter() {
    for bytes in [30 << 10, 40 << 10, 3 * MIB, 38_535_168] {
        let work = vec![vec![vec![bytes]; 5000]];
        let world = World::new(&work, usize::MAX, false, 5000).run(&[]);
        assert!(
            world.created < 64 && world.peak < 5000 * bytes / 4 * 5,
            "{bytes}"
        );
    }
}

#[test]
fn one_large_batch_counts_once_in_the_peak_demand() {
    let work = vec![[8, 8, 8, 128].map(|mib| vec![mib * MIB]).to_vec()];
    let world = World::new(&work, usize::MAX, true, 0).run(&[]);
    let demand = world.pool.accounts[0].history.peak_demand;
    assert!((128 * MIB..=160 * MIB).contains(&demand), "{demand}");
}
