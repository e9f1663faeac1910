//! The schedule: which order goes to which worker, whose reply comes next, what to redo after a
//! death, and where to resume. A pure state machine, with no clock, channel or thread.
//!
//! Each worker answers its orders in the order given, and its orders ascend. So delivery in order
//! needs no buffer: the next batch is the next reply of the worker that has the lowest order.

mod position;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

pub use position::{Position, WorkerPosition};

/// The shape of a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plan {
    /// How many workers there are; at least one.
    pub workers: usize,
    /// How many orders are outstanding for each worker, on average; at least one.
    pub prefetch: usize,
    /// Who gets an order.
    pub dispatch: Dispatch,
    /// Whether replies are delivered in the order of submission.
    pub in_order: bool,
}

impl Plan {
    /// The most orders that one worker is given, however much faster than the others it is.
    pub(crate) fn deepest_queue(&self) -> usize {
        self.prefetch.saturating_mul(3)
    }
}

/// Who gets the next order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dispatch {
    /// The next worker in turn whose stream has not ended.
    Rotation,
    /// The worker with the least work left.
    Free,
}

/// Whose reply may be delivered next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Awaited {
    Nobody,
    Anybody,
    Worker(usize),
}

/// An order that is not done yet.
#[derive(Debug)]
pub(crate) struct Order {
    pub number: u64,
    pub bytes: Vec<u8>,
}

#[derive(Debug, Default)]
struct Slot {
    queue: VecDeque<Order>,
    position: WorkerPosition,
    /// Deaths in this epoch since its last delivered reply.
    deaths: u32,
}

/// Each worker keeps memory for its deepest queue. So a fast one may run ahead of its share only
/// by as many batches as fit in this, and by one more that costs it nothing.
const SPARE_BYTES: usize = 8 << 20;

#[derive(Debug)]
pub(crate) struct Schedule {
    plan: Plan,
    slots: Vec<Slot>,
    outstanding: usize,
    /// Workers whose stream has not ended.
    active: usize,
    next_number: u64,
    delivered: u64,
    ahead: VecDeque<u64>,
    /// Where the search for the next order's worker starts.
    turn: usize,
    /// The worker after the one that replied last: where a resumed rotation starts.
    resume_turn: usize,
    /// Whose batch the consumer was given last, and so probably still holds.
    held: Option<usize>,
    batch_bytes: usize,
    /// Buffers of finished orders, so that the steady state allocates nothing.
    buffers: Vec<Vec<u8>>,
}

impl Schedule {
    pub fn new(plan: Plan) -> Self {
        Self {
            plan,
            slots: (0..plan.workers).map(|_| Slot::default()).collect(),
            outstanding: 0,
            active: plan.workers,
            next_number: 0,
            delivered: 0,
            ahead: VecDeque::new(),
            turn: 0,
            resume_turn: 0,
            held: None,
            batch_bytes: usize::MAX,
            buffers: Vec::new(),
        }
    }

    pub fn plan(&self) -> Plan {
        self.plan
    }

    pub fn set_dispatch(&mut self, dispatch: Dispatch) {
        self.plan.dispatch = dispatch;
    }

    /// Starts an epoch at `from`, or says what is wrong with it and changes nothing.
    pub fn begin(&mut self, from: Position) -> Result<(), String> {
        from.check(self.plan.workers)?;
        self.cancel();
        let mut workers = from.workers.into_iter();
        for slot in &mut self.slots {
            slot.position = workers.next().unwrap_or_default();
            slot.deaths = 0;
        }
        self.active = self.slots.iter().filter(|s| !s.position.ended).count();
        self.next_number = from.delivered;
        self.delivered = from.delivered;
        self.ahead = from.ahead.into();
        self.turn = from.next_worker % self.plan.workers;
        self.resume_turn = self.turn;
        self.held = None;
        Ok(())
    }

    /// Forgets the outstanding orders. The position stays.
    pub fn cancel(&mut self) {
        for slot in &mut self.slots {
            self.buffers
                .extend(slot.queue.drain(..).map(|order| order.bytes));
        }
        self.outstanding = 0;
    }

    pub fn outstanding(&self) -> usize {
        self.outstanding
    }

    pub fn next_number(&self) -> u64 {
        self.next_number
    }

    pub fn is_exhausted(&self) -> bool {
        self.active == 0
    }

    pub fn has_room(&self) -> bool {
        self.outstanding < self.plan.prefetch.saturating_mul(self.active)
    }

    /// Queues the next order and returns its worker; `None` if that number was done before a
    /// resume, or if every worker has ended. `ready` counts a worker's undelivered replies.
    pub fn submit(&mut self, order: &[u8], ready: impl Fn(usize) -> usize) -> Option<usize> {
        let worker = self.choose(ready)?;
        let number = self.next_number;
        self.next_number += 1;
        if number < self.delivered || self.ahead.binary_search(&number).is_ok() {
            return None;
        }
        let mut bytes = self.buffers.pop().unwrap_or_default();
        bytes.clear();
        bytes.extend_from_slice(order);
        self.slots[worker].queue.push_back(Order { number, bytes });
        self.outstanding += 1;
        self.turn = (worker + 1) % self.plan.workers;
        Some(worker)
    }

    fn choose(&self, ready: impl Fn(usize) -> usize) -> Option<usize> {
        let mut in_turn = (self.turn..self.plan.workers)
            .chain(0..self.turn)
            .filter(|&worker| !self.slots[worker].position.ended);
        if self.plan.dispatch == Dispatch::Rotation {
            return in_turn.next();
        }
        let spare = 1 + SPARE_BYTES / self.batch_bytes.max(1);
        let most = (self.plan.prefetch.saturating_add(spare)).min(self.plan.deepest_queue());
        in_turn.min_by_key(|&worker| {
            let queued = self.slots[worker].queue.len();
            let is_full = queued + usize::from(self.held == Some(worker)) >= most;
            (is_full, queued.saturating_sub(ready(worker)), queued)
        })
    }

    pub fn awaited(&self) -> Awaited {
        if self.outstanding > 0 && !self.plan.in_order {
            return Awaited::Anybody;
        }
        let firsts = self.slots.iter().enumerate();
        firsts
            .filter_map(|(worker, slot)| Some((slot.queue.front()?.number, worker)))
            .min()
            .map_or(Awaited::Nobody, |(_, worker)| Awaited::Worker(worker))
    }

    /// The orders that `worker` has yet to deliver, which a replacement must redo.
    pub fn orders(&self, worker: usize) -> &VecDeque<Order> {
        &self.slots[worker].queue
    }

    /// The reply to `worker`'s first order, of `bytes` bytes, goes to the consumer.
    pub fn deliver(&mut self, worker: usize, bytes: usize, state: Option<Vec<u8>>) {
        if self.finish_first(worker) {
            self.slots[worker].position.batches += 1;
            self.batch_bytes = bytes;
            self.held = Some(worker);
            self.note_reply(worker, state);
        }
    }

    /// The order that was delivered last, until the next is submitted.
    pub fn last_order(&self) -> &[u8] {
        self.buffers.last().map_or(&[], Vec::as_slice)
    }

    /// `worker`'s stream is over: its orders count as done, and it gets no more.
    pub fn end(&mut self, worker: usize, state: Option<Vec<u8>>) {
        while self.finish_first(worker) {}
        if !std::mem::replace(&mut self.slots[worker].position.ended, true) {
            self.active -= 1;
        }
        self.note_reply(worker, state);
    }

    /// Counts a death. Returns how often `worker` has died since it last replied, which is how
    /// often its first order has been tried.
    pub fn note_death(&mut self, worker: usize) -> u32 {
        let deaths = &mut self.slots[worker].deaths;
        *deaths = deaths.saturating_add(1);
        *deaths
    }

    pub fn worker_position(&self, worker: usize) -> &WorkerPosition {
        &self.slots[worker].position
    }

    pub fn position(&self) -> Position {
        Position {
            delivered: self.delivered,
            ahead: self.ahead.iter().copied().collect(),
            next_worker: self.resume_turn,
            workers: self.slots.iter().map(|s| s.position.clone()).collect(),
        }
    }

    fn note_reply(&mut self, worker: usize, state: Option<Vec<u8>>) {
        let slot = &mut self.slots[worker];
        slot.deaths = 0;
        if state.is_some() {
            slot.position.state = state;
        }
        self.resume_turn = (worker + 1) % self.plan.workers;
    }

    fn finish_first(&mut self, worker: usize) -> bool {
        let Some(Order { number, bytes }) = self.slots[worker].queue.pop_front() else {
            return false;
        };
        self.buffers.push(bytes);
        self.outstanding -= 1;
        let at = self.ahead.partition_point(|&done| done < number);
        self.ahead.insert(at, number);
        while self.ahead.front() == Some(&self.delivered) {
            self.ahead.pop_front();
            self.delivered += 1;
        }
        true
    }
}
