//! The consumer's end: drives the schedule with what the receiver reports.

mod traffic;

use std::time::Instant;

use pinlane::{Error, ErrorKind, Receiver, ReceiverOptions, Result, Wait};

use super::message::{Address, Message};
use super::roster::{Roster, Status};
use super::{Death, Meter, Pending, Stats, Step};
use crate::error::{ensure, fault};
use crate::schedule::{Awaited, Dispatch, Plan, Position, Schedule};

/// Far above real use; they keep a mistyped count from exhausting the machine.
const MAX_WORKERS: usize = 4096;
const MAX_PREFETCH: usize = 1 << 16;

/// A schedule over one receiver, which outlives any number of generations of workers.
pub struct Engine {
    receiver: Receiver,
    channel: String,
    schedule: Schedule,
    roster: Roster,
    /// The current epoch's number and setup; `None` before the first, and after a cancellation.
    epoch: Option<(u64, Vec<u8>)>,
    /// Changes whenever earlier replies become stale.
    run: u64,
    scratch: Vec<u8>,
    meter: Meter,
}

fn check(plan: Plan) -> Result<()> {
    for (name, value, most) in [
        ("workers", plan.workers, MAX_WORKERS),
        ("prefetch", plan.prefetch, MAX_PREFETCH),
    ] {
        ensure!(
            (1..=most).contains(&value),
            InvalidInput,
            "{name} must be from 1 to {most}, not {value}"
        );
    }
    Ok(())
}

impl Engine {
    /// Binds a channel of its own, ready for the first generation of workers.
    pub fn bind(options: ReceiverOptions, plan: Plan) -> Result<Self> {
        check(plan)?;
        let channel = pinlane::unique_name();
        // Lanes come and go with the workers, and that never ends the channel.
        let options = options.expected_lanes(usize::MAX);
        let receiver = options.in_flight(plan.deepest_queue()).bind(&channel)?;
        let mut roster = Roster::default();
        roster.open(plan.workers);
        Ok(Self {
            receiver,
            channel,
            schedule: Schedule::new(plan),
            roster,
            epoch: None,
            run: 0,
            scratch: Vec::new(),
            meter: Meter::default(),
        })
    }

    /// The receiver, for its counters and its interrupter.
    pub fn receiver(&self) -> &Receiver {
        &self.receiver
    }

    /// The receiver, for its settings. Only the engine may receive from it.
    pub fn receiver_mut(&mut self) -> &mut Receiver {
        &mut self.receiver
    }

    /// What to give to [`Worker::connect`](super::Worker::connect). It changes when the worker is
    /// replaced. No worker can connect to the address of a seat that does not exist.
    pub fn address(&self, worker: usize) -> String {
        let seat = self.roster.seats.get(worker);
        Address::join(seat.map_or("", |seat| &seat.label), &self.channel)
    }

    /// Dismisses the workers and makes room for new ones, who will get the same arenas.
    pub fn restart(&mut self, plan: Plan) -> Result<()> {
        check(plan)?;
        self.dismiss();
        self.schedule = Schedule::new(plan);
        self.roster.open(plan.workers);
        Ok(())
    }

    /// Cancels all orders and tells the workers to stop. Never waits.
    pub fn dismiss(&mut self) {
        self.forget_epoch();
        self.tell_all(Message::Stop);
        self.roster.dismiss();
    }

    /// Drops the batches of dismissed workers until their lanes have ended.
    pub fn drain(&mut self, wait: impl Into<Wait>) -> Result<()> {
        let wait = wait.into();
        while let Some(&lane) = self.roster.leaving.first() {
            let event = self.receiver.next_event_from(lane, wait)?;
            self.absorb(event);
        }
        Ok(())
    }

    /// Starts an epoch at `from`. Earlier orders are skipped, and their batches dropped.
    pub fn begin_epoch(&mut self, epoch: u64, setup: &[u8], from: Position) -> Result<()> {
        let has_seats = !self.roster.seats.is_empty();
        ensure!(has_seats, Closed, "the workers have been dismissed");
        let begun = self.schedule.begin(from);
        begun.map_err(|why| Error::new(ErrorKind::InvalidData, why))?;
        self.forget_epoch();
        self.epoch = Some((epoch, setup.to_vec()));
        tracing::debug!(epoch, from = self.next_number(), "epoch begins");
        for worker in 0..self.roster.seats.len() {
            self.brief(worker);
        }
        Ok(())
    }

    /// Gives up the rest of the epoch. The position stays.
    pub fn cancel(&mut self) {
        self.forget_epoch();
        self.tell_all(Message::Cancel);
    }

    fn forget_epoch(&mut self) {
        self.run += 1;
        self.epoch = None;
        self.schedule.cancel();
        self.meter.pause();
        for seat in &mut self.roster.seats {
            seat.state = None;
        }
    }

    /// Queues the epoch's next order. Returns false, and queues nothing, if that order was
    /// delivered before a resume or if the engine [is exhausted](Self::is_exhausted).
    pub fn submit(&mut self, order: &[u8]) -> bool {
        if self.is_exhausted() {
            return false;
        }
        let number = self.next_number();
        let ready = |worker| ready(&self.receiver, &self.roster, worker);
        let Some(worker) = self.schedule.submit(order, ready) else {
            return false;
        };
        Message::Order { number, order }.encode(&mut self.scratch);
        self.send(worker);
        true
    }

    /// Whether fewer orders are outstanding than the plan asks for.
    pub fn has_room(&self) -> bool {
        !self.is_exhausted() && self.schedule.has_room()
    }

    /// Whether no order can be queued: every stream has ended, or no epoch is under way.
    pub fn is_exhausted(&self) -> bool {
        self.epoch.is_none() || self.schedule.is_exhausted()
    }

    /// How many orders have not been delivered.
    pub fn outstanding(&self) -> usize {
        self.schedule.outstanding()
    }

    /// The number that the next order will have.
    pub fn next_number(&self) -> u64 {
        self.schedule.next_number()
    }

    /// Waits for the next step. After a timeout or an interrupt nothing is lost.
    pub fn next(&mut self, wait: impl Into<Wait>) -> Result<Step> {
        let is_ready = |worker| ready(&self.receiver, &self.roster, worker) > 0;
        let entered = self.meter.enter(match self.schedule.awaited() {
            Awaited::Nobody => true,
            Awaited::Anybody => (0..self.roster.seats.len()).any(is_ready),
            Awaited::Worker(worker) => is_ready(worker),
        });
        let step = self.advance(wait.into());
        let batch = match &step {
            Ok(Step::Batch(reply)) => Some(&reply.batch),
            _ => None,
        };
        self.meter.leave(entered, batch);
        step
    }

    fn advance(&mut self, wait: Wait) -> Result<Step> {
        self.drop_leftovers()?;
        loop {
            if let Some(death) = self.death() {
                return Ok(Step::Died(death));
            }
            let event = match self.schedule.awaited() {
                Awaited::Nobody => return Ok(Step::Idle),
                Awaited::Anybody => self.receiver.next_event(wait),
                Awaited::Worker(worker) => match self.roster.lane_of(worker) {
                    Some(lane) => self.receiver.next_event_from(lane, wait),
                    None => self.receiver.next_change(wait),
                },
            };
            if let Some(step) = self.absorb(event?) {
                return Ok(step);
            }
        }
    }

    /// Lets in the workers that have connected, so that they get their orders. Never waits.
    pub fn poll(&mut self) -> Result<()> {
        while let Some(event) = if_there(self.receiver.next_change(Wait::Never))? {
            self.absorb(event);
        }
        self.drop_leftovers()
    }

    /// Sleeps until `end` at the latest, or until an interrupt, and takes no reply.
    pub(crate) fn pause(&mut self, end: Instant) -> Result<()> {
        if let Some(event) = if_there(self.receiver.next_change(end))? {
            self.absorb(event);
        }
        Ok(())
    }

    /// Nobody awaits the batches of dismissed workers, and they would hold their arenas.
    fn drop_leftovers(&mut self) -> Result<()> {
        let mut at = 0;
        while let Some(&lane) = self.roster.leaving.get(at) {
            match if_there(self.receiver.next_event_from(lane, Wait::Never))? {
                Some(event) => drop(self.absorb(event)),
                None => at += 1,
            }
        }
        Ok(())
    }

    fn death(&self) -> Option<Death> {
        let mut seats = self.roster.seats.iter().enumerate();
        seats.find_map(|(worker, seat)| match &seat.status {
            Status::Dead { tries, cause } => Some(Death {
                worker,
                pid: seat.pid,
                had_joined: seat.had_joined,
                lost: self.pending(worker).collect(),
                tries: *tries,
                cause: cause.clone(),
            }),
            _ => None,
        })
    }

    /// Reports that a worker's process has ended, which no lane can tell before it has connected.
    pub fn notice_exit(&mut self, worker: usize) -> Result<()> {
        // It may have connected since the last look, and then its lane tells more.
        self.poll()?;
        let status = self.roster.seats.get(worker).map(|seat| &seat.status);
        if let Some(Status::Starting) = status {
            self.bury(worker, fault!(PeerDied, "it never connected"));
        }
        Ok(())
    }

    /// Makes room for a worker in this one's place, at a new [`address`](Self::address). It will
    /// be given the lost orders.
    pub fn replace(&mut self, worker: usize) {
        if worker < self.roster.seats.len() {
            if let Some(lane) = self.roster.lane_of(worker) {
                self.receiver.disconnect(lane);
            }
            self.roster.reopen(worker);
            self.meter.stats.respawns += 1;
        }
    }

    fn pending(&self, worker: usize) -> impl Iterator<Item = Pending> {
        let orders = self.schedule.orders(worker).iter();
        orders.map(move |order| Pending {
            worker,
            number: order.number,
            order: order.bytes.clone(),
        })
    }

    /// The orders of which [`next`](Self::next) would deliver any.
    pub fn awaited(&self) -> Vec<Pending> {
        let workers = match self.schedule.awaited() {
            Awaited::Worker(worker) => worker..worker + 1,
            _ => 0..self.schedule.plan().workers,
        };
        workers.filter_map(|w| self.pending(w).next()).collect()
    }

    /// The order of the reply that [`next`](Self::next) has just returned, until the next `submit`.
    pub fn last_order(&self) -> &[u8] {
        self.schedule.last_order()
    }

    /// A worker's process id, if it has connected and the platform tells.
    pub fn pid(&self, worker: usize) -> Option<u32> {
        self.roster.seats.get(worker)?.pid
    }

    /// Whether a worker is connected.
    pub fn has_joined(&self, worker: usize) -> bool {
        self.roster.lane_of(worker).is_some()
    }

    /// What [`next`](Self::next) has returned of this epoch.
    pub fn position(&self) -> Position {
        self.schedule.position()
    }

    /// The counters of all generations together.
    pub fn stats(&self) -> Stats {
        let mut stats = self.meter.stats.clone();
        stats.transport = self.receiver.stats();
        stats
    }

    /// Ends a round of introductions: its replies were not the consumer's batches, and they have
    /// shown how orders should be dispatched.
    pub(crate) fn settle(&mut self, dispatch: Dispatch) {
        self.schedule.set_dispatch(dispatch);
        let respawns = self.meter.stats.respawns;
        self.meter = Meter::default();
        self.meter.stats.respawns = respawns;
    }
}

/// How many of a worker's replies have arrived and not been delivered.
fn ready(receiver: &Receiver, roster: &Roster, worker: usize) -> usize {
    let info = roster.lane_of(worker).and_then(|lane| receiver.lane(lane));
    info.map_or(0, |info| info.waiting())
}

/// The outcome of a call that does not wait, with "nothing yet" as `None`.
fn if_there<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::Timeout => Ok(None),
        outcome => outcome.map(Some),
    }
}
