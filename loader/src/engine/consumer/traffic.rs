//! What the engine does with each event of its receiver, and how it tells workers of their orders.

use pinlane::{Batch, Error, ErrorKind, Event, LaneId, Value};

use super::Engine;
use crate::engine::message::{Answer, Message, Ticket};
use crate::engine::roster::Status;
use crate::engine::{Reply, Step};
use crate::error::fault;
use crate::schedule::Order;

impl Engine {
    pub(super) fn absorb(&mut self, event: Event) -> Option<Step> {
        match event {
            Event::Batch(batch) => return self.accept(batch),
            Event::Joined(lane) => self.admit(lane),
            Event::Ended(lane) => self.part(lane, fault!(Closed, "it closed its lane")),
            Event::Lost(lane, cause) => self.part(lane, cause),
            _ => {}
        }
        None
    }

    fn admit(&mut self, lane: LaneId) {
        let seated = self.receiver.lane(lane).and_then(|info| {
            let worker = self.roster.expecting(info.label())?;
            Some((worker, info.pid()))
        });
        let Some((worker, pid)) = seated else {
            // Dismissed or given up before it connected.
            self.receiver.disconnect(lane);
            return;
        };
        tracing::debug!(worker, pid, "worker joined");
        let seat = &mut self.roster.seats[worker];
        (seat.status, seat.pid, seat.had_joined) = (Status::Joined(lane), pid, true);
        self.brief(worker);
    }

    fn part(&mut self, lane: LaneId, cause: Error) {
        match self.roster.worker_on(lane) {
            Some(worker) => self.bury(worker, cause),
            None => self.roster.leaving.retain(|&leaving| leaving != lane),
        }
    }

    fn accept(&mut self, batch: Batch) -> Option<Step> {
        let worker = self.roster.worker_on(batch.lane())?;
        let ticket = Ticket(pinlane::internal::ticket(&batch));
        if !ticket.is_of_run(self.run) {
            return None;
        }
        let first = self.schedule.orders(worker).front();
        let Some(number) = first.map(|o| o.number).filter(|&n| ticket.is_for_order(n)) else {
            self.expel(worker, fault!(Protocol, "it answered out of turn"));
            return None;
        };
        let state = self.roster.seats[worker].state.take();
        let step = match ticket.answer() {
            Answer::Batch => Step::Batch,
            Answer::Failed => Step::Failed,
            Answer::Ended => {
                self.schedule.end(worker, state);
                return Some(Step::Ended(worker));
            }
            Answer::State => {
                match batch.into_value() {
                    Value::Bytes(state) => self.roster.seats[worker].state = Some(state),
                    _ => self.expel(worker, fault!(Protocol, "its state is not bytes")),
                }
                return None;
            }
        };
        tracing::trace!(worker, number, "order delivered");
        self.schedule.deliver(worker, batch.byte_len(), state);
        Some(step(Reply {
            worker,
            number,
            batch,
        }))
    }

    /// Tells a worker the epoch, where it stands in it, and all its orders.
    pub(super) fn brief(&mut self, worker: usize) {
        let Some((epoch, setup)) = &self.epoch else {
            return;
        };
        let position = self.schedule.worker_position(worker);
        let message = Message::Epoch {
            run: self.run,
            epoch: *epoch,
            batches: position.batches,
            setup,
            state: position.state.as_deref(),
        };
        message.encode(&mut self.scratch);
        self.send(worker);
        for at in 0..self.schedule.orders(worker).len() {
            let Order { number, bytes } = &self.schedule.orders(worker)[at];
            let (number, order) = (*number, &bytes[..]);
            Message::Order { number, order }.encode(&mut self.scratch);
            self.send(worker);
        }
    }

    pub(super) fn tell_all(&mut self, message: Message<'_>) {
        message.encode(&mut self.scratch);
        for worker in 0..self.roster.seats.len() {
            self.send(worker);
        }
    }

    /// Sends the message in `scratch`, if the worker has joined.
    pub(super) fn send(&mut self, worker: usize) {
        let Some(lane) = self.roster.lane_of(worker) else {
            return;
        };
        if let Err(error) = self.receiver.send_message(lane, &self.scratch) {
            // A lane that has ended says so itself, after the batches that it still holds.
            // In a forked child, the next receive does.
            use ErrorKind::{Closed, Forked, PeerDied};
            if !matches!(error.kind(), Closed | PeerDied | Forked) {
                self.expel(worker, error);
            }
        }
    }

    fn expel(&mut self, worker: usize, cause: Error) {
        if let Some(lane) = self.roster.lane_of(worker) {
            self.receiver.disconnect(lane);
        }
        self.bury(worker, cause);
    }

    pub(super) fn bury(&mut self, worker: usize, cause: Error) {
        let tries = self.schedule.note_death(worker);
        tracing::debug!(worker, tries, %cause, "worker is gone");
        self.roster.seats[worker].status = Status::Dead { tries, cause };
    }
}
