//! Starting on the next epoch before it has begun.
//!
//! Guessed orders belong to the run after the current one. A right guess makes that run current,
//! and anything else skips it, which makes its replies stale.

use super::{Engine, ready};
use crate::engine::message::Message;
use crate::schedule::Position;

/// How many epochs began with a guess.
#[derive(Clone, Copy, Debug, Default)]
pub struct Guesses {
    /// Their first orders were the guessed ones.
    pub right: u64,
    /// They were not, or the guess was discarded.
    pub wrong: u64,
}

impl Engine {
    /// Has the workers start on the likely first `orders` of the next epoch, as this one leaves
    /// room. Call it when this epoch's orders have all been submitted; later calls do nothing.
    ///
    /// A reply must follow from the epoch, its setup and the order alone.
    pub fn guess_epoch(&mut self, epoch: u64, setup: &[u8], orders: Vec<Vec<u8>>) {
        self.check_confirmed();
        if self.has_guessed || orders.is_empty() || self.supervisor.is_dismissed() {
            return;
        }
        (self.next_epoch, self.has_guessed) = (Some((epoch, setup.to_vec())), true);
        self.supervisor.schedule.guess(orders);
        // Any error will be met again when a worker has to be started.
        let _ = self.receiver.set_idle(false);
        (0..self.contacts.len()).for_each(|worker| self.brief_guess(worker));
        self.send_guesses();
    }

    /// Makes sure that nothing which has been guessed of the next epoch so far is delivered.
    pub fn discard_guess(&mut self) {
        if self.next_epoch.take().is_some() {
            self.guesses.wrong += 1;
            self.supervisor.schedule.discard_guess();
            for contact in &mut self.contacts {
                contact.early.retain(|it| it.0 == self.run);
            }
        }
    }

    /// The counters.
    pub fn guesses(&self) -> Guesses {
        self.guesses
    }

    pub(super) fn is_guessed(&self, epoch: u64, setup: &[u8], from: &Position) -> bool {
        let is_same = |it: &(u64, Vec<u8>)| it.0 == epoch && it.1 == setup;
        self.next_epoch.as_ref().is_some_and(is_same)
            && from.is_start()
            && !self.schedule().guessed().is_empty()
    }

    /// Call it before `order` is submitted. Returns whether its worker has it already.
    pub(super) fn confirm(&mut self, order: &[u8]) -> bool {
        let expected = self.schedule().unconfirmed();
        let is_right = expected == Some(order);
        // Workers that have been told of the next epoch would count this order to it.
        if self.has_guessed || (expected.is_some() && !is_right) {
            self.start_over();
        }
        is_right
    }

    /// The guess was wrong if the epoch's first orders have been submitted and some of it is left.
    pub(super) fn check_confirmed(&mut self) {
        if self.schedule().unconfirmed().is_some() {
            self.start_over();
        }
    }

    /// Drops whatever was made on a guess, and gives the workers their open orders again.
    pub(super) fn start_over(&mut self) {
        self.guesses.wrong += u64::from(self.schedule().unconfirmed().is_some());
        self.new_run();
        self.supervisor.forget_guesses();
        (0..self.contacts.len()).for_each(|worker| self.brief(worker));
    }

    /// Makes all replies so far stale, those to guessed orders too.
    pub(super) fn new_run(&mut self) {
        self.discard_guess();
        (self.run, self.has_guessed) = (self.run + 2, false);
    }

    pub(super) fn send_guesses(&mut self) {
        while let Some((worker, number)) =
            (self.supervisor).send_guess(|it| ready(&self.receiver, &self.contacts[it]))
        {
            self.send_guess(worker, number);
        }
        self.expect_next();
    }

    /// Tells a worker of the guessed epoch, if there is one, and of its orders in it.
    pub(super) fn brief_guess(&mut self, worker: usize) {
        let Some((epoch, setup)) = &self.next_epoch else {
            return;
        };
        let (run, epoch) = (self.run + 1, *epoch);
        Message::NextEpoch { run, epoch, setup }.encode(&mut self.scratch);
        self.send(worker);
        for number in 0..self.schedule().guessed().len() {
            if self.schedule().guessed()[number].0 == worker {
                self.send_guess(worker, number as u64);
            }
        }
    }

    fn send_guess(&mut self, worker: usize, number: u64) {
        let order = &self.supervisor.schedule.guessed()[number as usize].1;
        Message::Order { number, order }.encode(&mut self.scratch);
        self.send(worker);
    }
}
