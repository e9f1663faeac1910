//! The likely first orders of the next epoch, which fill the window as this epoch runs out.
//!
//! ```text
//! unsent --room in the window--> sent --the epoch begins--> unconfirmed --submitted--> an order
//! ```

use std::collections::VecDeque;

use super::Schedule;

#[derive(Debug, Default)]
pub(super) struct Guess {
    unsent: VecDeque<Vec<u8>>,
    /// By their number, each with its worker.
    sent: VecDeque<(usize, Vec<u8>)>,
    /// How many of those each worker has; empty without a guess.
    counts: Vec<usize>,
}

impl Guess {
    pub fn count(&self, worker: usize) -> usize {
        self.counts.get(worker).copied().unwrap_or(0)
    }
}

impl Schedule {
    /// Takes the next epoch's likely orders. This epoch must have submitted all of its own.
    pub fn guess(&mut self, orders: Vec<Vec<u8>>) {
        self.guess = Guess {
            unsent: orders.into(),
            sent: VecDeque::new(),
            counts: vec![0; self.plan.workers],
        };
    }

    /// Gives out a guessed order if the window has room, and returns its worker and number.
    pub fn send_guess(&mut self, ready: impl Fn(usize) -> usize) -> Option<(usize, u64)> {
        let number = self.guess.sent.len();
        if self.guess.unsent.is_empty() || self.wanted(number).is_none() {
            return None;
        }
        let worker = self.choose(ready)?;
        let order = self.guess.unsent.pop_front()?;
        self.guess.sent.push_back((worker, order));
        self.guess.counts[worker] += 1;
        self.turn = (worker + 1) % self.plan.workers;
        Some((worker, number as u64))
    }

    /// The guessed orders that have been given out, by their number, each with its worker.
    pub fn guessed(&self) -> &VecDeque<(usize, Vec<u8>)> {
        &self.guess.sent
    }

    /// Forgets the guess of the next epoch.
    pub fn discard_guess(&mut self) {
        self.guess = Guess::default();
    }

    /// The order that the workers expect to be submitted next, at the start of a guessed epoch.
    pub fn unconfirmed(&self) -> Option<&[u8]> {
        self.unconfirmed.front().map(|(_, order)| &order[..])
    }

    /// Forgets every guess, because the workers will be given their open orders again.
    pub fn forget_guesses(&mut self) {
        self.discard_guess();
        self.unconfirmed.clear();
        let orders = self.queues.iter_mut().flatten();
        orders.for_each(|order| order.was_guessed = false);
    }
}
