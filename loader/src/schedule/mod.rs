//! The schedule: which order goes to which worker, whose reply comes next, and how far the
//! epoch has come. A pure state machine, with no clock, channel or thread.
//!
//! Each worker answers its orders in the order given, and its orders ascend. So delivery in order
//! needs no buffer: the next batch is the next reply of the worker that has the lowest order.

mod guess;
mod position;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use guess::Guess;
pub use position::{Position, Receipt, WorkerPosition};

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
    /// Its worker got it before the epoch began.
    pub was_guessed: bool,
}

/// Each worker keeps memory for its deepest queue. So a fast one may run ahead of its share only
/// by as many batches as fit in this, and by one more that costs it nothing.
const SPARE_BYTES: usize = 8 << 20;

#[derive(Debug)]
pub(crate) struct Schedule {
    pub plan: Plan,
    /// Each worker's unanswered orders.
    queues: Vec<VecDeque<Order>>,
    /// Counts every reply that has been taken.
    position: Position,
    outstanding: usize,
    /// Workers whose stream has not ended.
    active: usize,
    next_number: u64,
    /// Where the search for the next order's worker starts.
    turn: usize,
    /// Whose batch the consumer was given last, and so probably still holds.
    held: Option<usize>,
    batch_bytes: usize,
    /// Buffers of finished orders, so that the steady state allocates nothing.
    buffers: Vec<Vec<u8>>,
    guess: Guess,
    /// Guessed orders of this epoch that have not been submitted yet, each with its worker.
    unconfirmed: VecDeque<(usize, Vec<u8>)>,
}

impl Schedule {
    /// It has no room for orders until an epoch begins.
    pub fn new(plan: Plan) -> Self {
        Self {
            plan,
            queues: (0..plan.workers).map(|_| VecDeque::new()).collect(),
            position: Position {
                workers: vec![WorkerPosition::default(); plan.workers],
                ..Position::default()
            },
            outstanding: 0,
            active: 0,
            next_number: 0,
            turn: 0,
            held: None,
            batch_bytes: usize::MAX,
            buffers: Vec::new(),
            guess: Guess::default(),
            unconfirmed: VecDeque::new(),
        }
    }

    /// Starts an epoch at `from`, or says what is wrong with it and changes nothing.
    pub fn begin(&mut self, from: Position) -> Result<(), String> {
        self.position = from.for_workers(self.plan.workers)?;
        self.cancel();
        self.active = self.position.workers.iter().filter(|w| !w.ended).count();
        self.next_number = self.position.first_open(0);
        self.turn = self.position.next_worker;
        self.held = None;
        Ok(())
    }

    /// Starts the epoch that was guessed, from its first order.
    pub fn begin_guessed(&mut self) -> Result<(), String> {
        let guessed = self.guessed().clone();
        self.begin(Position::default())?;
        self.unconfirmed = guessed;
        Ok(())
    }

    /// Forgets the outstanding orders, and takes no more. The position stays.
    pub fn cancel(&mut self) {
        self.forget_guesses();
        for queue in &mut self.queues {
            self.buffers
                .extend(queue.drain(..).map(|order| order.bytes));
        }
        (self.outstanding, self.active) = (0, 0);
    }

    /// The next order's number, if there is room for it beside `reserved` other batches.
    pub fn wanted(&self, reserved: usize) -> Option<u64> {
        let window = self.plan.prefetch.saturating_mul(self.active);
        (self.outstanding + reserved < window).then_some(self.next_number)
    }

    /// The number that the next order will get.
    pub fn next_number(&self) -> u64 {
        self.next_number
    }

    /// Queues the next order, and returns its worker and number; `None` if no worker takes orders.
    /// `ready` counts a worker's replies that have not been taken. If an order is
    /// [unconfirmed](Self::unconfirmed), this must be the same.
    pub fn submit(&mut self, order: &[u8], ready: impl Fn(usize) -> usize) -> Option<(usize, u64)> {
        let guesser = self.unconfirmed.pop_front().map(|(worker, _)| worker);
        let worker = guesser.or_else(|| self.choose(ready).filter(|_| self.active > 0))?;
        let number = self.next_number;
        self.next_number = self.position.first_open(number + 1);
        let mut bytes = self.buffers.pop().unwrap_or_default();
        bytes.clear();
        bytes.extend_from_slice(order);
        self.queues[worker].push_back(Order {
            number,
            bytes,
            was_guessed: guesser.is_some(),
        });
        self.outstanding += 1;
        self.turn = (worker + 1) % self.plan.workers;
        Some((worker, number))
    }

    fn choose(&self, ready: impl Fn(usize) -> usize) -> Option<usize> {
        let mut in_turn = (self.turn..self.plan.workers)
            .chain(0..self.turn)
            .filter(|&worker| !self.position.workers[worker].ended);
        if self.plan.dispatch == Dispatch::Rotation {
            return in_turn.next();
        }
        let spare = 1 + SPARE_BYTES / self.batch_bytes.max(1);
        let most = (self.plan.prefetch.saturating_add(spare)).min(self.plan.deepest_queue());
        in_turn.min_by_key(|&worker| {
            let queued = self.queues[worker].len() + self.guess.count(worker);
            let is_full = queued + usize::from(self.held == Some(worker)) >= most;
            (is_full, queued.saturating_sub(ready(worker)), queued)
        })
    }

    pub fn awaited(&self) -> Awaited {
        if self.outstanding > 0 && !self.plan.in_order {
            return Awaited::Anybody;
        }
        let queues = self.queues.iter().enumerate();
        queues
            .filter_map(|(worker, queue)| Some((queue.front()?.number, worker)))
            .min()
            .map_or(Awaited::Nobody, |(_, worker)| Awaited::Worker(worker))
    }

    /// The orders that `worker` has yet to answer, which a replacement must redo.
    pub fn orders(&self, worker: usize) -> &VecDeque<Order> {
        &self.queues[worker]
    }

    /// Takes the reply to `worker`'s first order, if it has one. `bytes` is the size of the batch,
    /// or `None` for the end of its stream.
    pub fn take(
        &mut self,
        worker: usize,
        bytes: Option<usize>,
        state: Option<Vec<u8>>,
    ) -> Option<Receipt> {
        let number = self.pop(worker)?;
        let mut ended_with = None;
        if let Some(bytes) = bytes {
            (self.batch_bytes, self.held) = (bytes, Some(worker));
        } else {
            ended_with = Some(std::iter::from_fn(|| self.pop(worker)).collect());
            self.active -= 1;
        }
        let receipt = Receipt {
            worker,
            number,
            ended_with,
            state,
        };
        self.position.advance(&receipt);
        Some(receipt)
    }

    fn pop(&mut self, worker: usize) -> Option<u64> {
        let Order { number, bytes, .. } = self.queues[worker].pop_front()?;
        self.buffers.push(bytes);
        self.outstanding -= 1;
        Some(number)
    }

    /// The order whose reply was taken last, until the next is submitted.
    pub fn last_order(&self) -> &[u8] {
        self.buffers.last().map_or(&[], Vec::as_slice)
    }

    pub fn position(&self) -> &Position {
        &self.position
    }
}
