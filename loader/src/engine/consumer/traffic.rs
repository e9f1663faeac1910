//! What the engine does with each event of its receiver, and how it tells workers of their orders.

use std::time::Instant;

use pinlane::{Batch, Error, ErrorKind, Event, LaneId, Result, Value, Wait};

use super::{Contact, Engine, Reply};
use crate::engine::message::{Answer, Message, Ticket};
use crate::error::fault;
use crate::schedule::{Awaited, Order, Receipt};
use crate::supervisor::LaneEnd;

impl Engine {
    pub(super) fn receive(
        &mut self,
        from: Awaited,
        wait: Wait,
    ) -> Result<Option<(Reply, Receipt)>> {
        self.check_confirmed();
        if let Some((worker, batch)) = self.early_reply(from) {
            return Ok(self.accept(worker, batch));
        }
        let lane = match from {
            Awaited::Worker(worker) => self.contacts[worker].lane,
            _ => None,
        };
        let event = match lane {
            Some(lane) => self.receiver.next_event_from(lane, wait),
            None if from == Awaited::Anybody => self.receiver.next_event(wait),
            None => self.receiver.next_change(wait),
        };
        let (lane, cause) = match event? {
            Event::Batch(batch) => {
                let worker = self.worker_on(batch.lane());
                return Ok(worker.and_then(|worker| self.accept(worker, batch)));
            }
            Event::Ended(lane) => (lane, fault!(Closed, "it closed its lane")),
            Event::Lost(lane, cause) => (lane, cause),
            Event::Joined(lane) => {
                self.admit(lane);
                return Ok(None);
            }
            _ => return Ok(None),
        };
        if let Some(worker) = self.worker_on(lane) {
            self.lose(worker, cause);
        }
        Ok(None)
    }

    fn worker_on(&self, lane: LaneId) -> Option<usize> {
        self.contacts.iter().position(|it| it.lane == Some(lane))
    }

    fn admit(&mut self, lane: LaneId) {
        let info = self.receiver.lane(lane);
        let worker =
            info.and_then(|info| self.contacts.iter().position(|it| it.label == info.label()));
        match worker.filter(|&worker| self.supervisor.connected(worker)) {
            Some(worker) => {
                tracing::debug!(worker, "worker joined");
                self.contacts[worker].lane = Some(lane);
                self.expect_next();
                self.brief(worker);
            }
            // It was given up before it connected.
            None => self.receiver.disconnect(lane),
        }
    }

    /// Only delivery out of order takes any lane's batch, and so meets guessed ones too early.
    fn early_reply(&mut self, from: Awaited) -> Option<(usize, Batch)> {
        if from != Awaited::Anybody {
            return None;
        }
        let is_due = |it: &Contact| it.early.front().is_some_and(|it| it.0 == self.run);
        let worker = self.contacts.iter().position(is_due)?;
        Some((worker, self.contacts[worker].early.pop_front()?.1))
    }

    fn accept(&mut self, worker: usize, batch: Batch) -> Option<(Reply, Receipt)> {
        let reply = self.read_reply(worker, batch);
        self.send_guesses();
        reply
    }

    fn read_reply(&mut self, worker: usize, batch: Batch) -> Option<(Reply, Receipt)> {
        let ticket = Ticket(pinlane::internal::ticket(&batch));
        if !ticket.is_of_run(self.run) {
            if self.next_epoch.is_some() && ticket.is_of_run(self.run + 1) {
                self.contacts[worker].early.push_back((self.run + 1, batch));
            }
            return None;
        }
        let first = self.schedule().orders(worker).front();
        let Some(order) = first.filter(|order| ticket.is_for_order(order.number)) else {
            self.lose(worker, fault!(Protocol, "it answered out of turn"));
            return None;
        };
        if order.was_guessed && ticket.answer() == Answer::Failed {
            // Whatever was missing when the guess was made, such as memory, may be there by now.
            self.start_over();
            return None;
        }
        let (bytes, reply) = match ticket.answer() {
            Answer::Batch => (Some(batch.byte_len()), Reply::Batch(batch)),
            Answer::Failed => (Some(0), Reply::Failed(batch)),
            Answer::Ended => (None, Reply::Ended),
            Answer::State => {
                match batch.into_value() {
                    Value::Bytes(state) => self.contacts[worker].state = Some(state),
                    _ => self.lose(worker, fault!(Protocol, "its state is not bytes")),
                }
                return None;
            }
        };
        let state = self.contacts[worker].state.take();
        let receipt = self.supervisor.replied(worker, bytes, state)?;
        tracing::trace!(worker, number = receipt.number, "reply taken");
        Some((reply, receipt))
    }

    /// Tells a worker to leave, or else the epoch, where it stands in it, and all its orders.
    pub(super) fn brief(&mut self, worker: usize) {
        self.contacts[worker].state = None;
        self.contacts[worker].early.clear();
        if self.supervisor.is_dismissed() {
            let exit_millis = self.supervisor.exit_time().as_millis() as u64;
            Message::Stop { exit_millis }.encode(&mut self.scratch);
            return self.send(worker);
        }
        let Some((epoch, setup)) = &self.epoch else {
            return;
        };
        let position = &self.supervisor.schedule.position().workers[worker];
        let message = Message::Epoch {
            run: self.run,
            epoch: *epoch,
            batches: position.batches,
            setup,
            state: position.state.as_deref(),
        };
        message.encode(&mut self.scratch);
        self.send(worker);
        for at in 0..self.schedule().orders(worker).len() {
            let Order { number, bytes, .. } = &self.supervisor.schedule.orders(worker)[at];
            let (number, order) = (*number, &bytes[..]);
            Message::Order { number, order }.encode(&mut self.scratch);
            self.send(worker);
        }
        self.brief_guess(worker);
    }

    /// Sends the message in `scratch`, if the worker has a lane.
    pub(super) fn send(&mut self, worker: usize) {
        use ErrorKind::{Closed, Forked, PeerDied};
        if let Some(lane) = self.contacts[worker].lane
            && let Err(error) = self.receiver.send_message(lane, &self.scratch)
            // A lane that has ended says so itself, after the batches that it still holds.
            // In a forked child, the next receive does.
            && !matches!(error.kind(), Closed | PeerDied | Forked)
        {
            self.lose(worker, error);
        }
    }

    fn lose(&mut self, worker: usize, cause: Error) {
        tracing::debug!(worker, %cause, "worker's lane has ended");
        self.disconnect(worker);
        let end = match cause.kind() {
            ErrorKind::Closed | ErrorKind::PeerDied => LaneEnd::Left(cause),
            _ => LaneEnd::CutOff(cause),
        };
        self.supervisor.lane_ended(worker, end, Instant::now());
    }

    pub(super) fn disconnect(&mut self, worker: usize) {
        if let Some(lane) = self.contacts[worker].lane.take() {
            self.receiver.disconnect(lane);
        }
    }
}
