//! The consumer's end: tells the supervisor what the receiver and the clock say, and carries its
//! orders to the workers.

mod guessing;
mod traffic;

use std::cell::Cell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use pinlane::{Batch, Error, ErrorKind, LaneId, Receiver, ReceiverOptions, Result, Wait};

use super::alarm::Alarm;
use super::message::{Address, Message};
use crate::error::ensure;
use crate::schedule::{Awaited, Plan, Position, Receipt, Schedule};
use crate::supervisor::{Action, Death, Life, Pending, Policy, Supervisor, Task};
pub use guessing::Guesses;

/// Far above real use; they keep a mistyped count from exhausting the machine.
const MAX_WORKERS: usize = 4096;
const MAX_PREFETCH: usize = 1 << 16;

/// One outcome of [`Engine::next`].
#[derive(Debug)]
pub enum Step {
    /// A worker's answer, and what it adds to the position.
    Reply(Reply, Receipt),
    /// Do this to that worker, and answer through [`Engine::observe`].
    Perform(usize, Task),
    /// A worker is gone. Every call says so until [`Engine::retry`] or a new epoch.
    Died(Box<Death>),
    /// No order is outstanding, and no dismissed worker is left.
    Idle,
}

/// The answer to an order.
#[derive(Debug)]
pub enum Reply {
    /// The batch.
    Batch(Batch),
    /// The worker's description of a failure, which takes the batch's place.
    Failed(Batch),
    /// The worker's stream is over for this epoch.
    Ended,
}

/// How the engine reaches one worker.
#[derive(Default)]
struct Contact {
    /// What its lane will be called. It changes with each start, so that nothing of a predecessor
    /// can be mistaken for it.
    label: String,
    lane: Option<LaneId>,
    /// A state that came ahead of the reply that it belongs to.
    state: Option<Vec<u8>>,
    /// Replies to guessed orders that were received before their epoch began, each with its run.
    early: VecDeque<(u64, Batch)>,
}

/// A supervisor over one receiver, which outlives any number of generations of workers.
pub struct Engine {
    receiver: Receiver,
    options: ReceiverOptions,
    /// How many batches the receiver lets one worker have in flight.
    depth: usize,
    supervisor: Supervisor,
    contacts: Vec<Contact>,
    /// The current epoch's number and setup.
    epoch: Option<(u64, Vec<u8>)>,
    /// The same of the epoch that has been guessed.
    next_epoch: Option<(u64, Vec<u8>)>,
    /// Whether the workers have been told of a next epoch in this run, be it discarded since.
    has_guessed: bool,
    guesses: Guesses,
    /// Changes whenever earlier replies become stale.
    run: u64,
    starts: u64,
    respawns: u64,
    scratch: Vec<u8>,
    /// Whether user code has the descriptor.
    is_polled: Cell<bool>,
    alarm: Alarm,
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

fn bind(options: &ReceiverOptions, depth: usize) -> Result<Receiver> {
    // Lanes come and go with the workers, and that never ends the channel.
    let options = options.clone().expected_lanes(usize::MAX);
    let mut receiver = options.in_flight(depth).bind(&pinlane::unique_name())?;
    pinlane::internal::poll_selectively(&mut receiver);
    Ok(receiver)
}

impl Engine {
    /// Binds a channel of its own. [`next`](Self::next) will ask for the workers to be started.
    pub fn bind(options: ReceiverOptions, plan: Plan, policy: Policy) -> Result<Self> {
        check(plan)?;
        Ok(Self {
            receiver: bind(&options, plan.deepest_queue())?,
            options,
            depth: plan.deepest_queue(),
            supervisor: Supervisor::new(plan, policy),
            contacts: (0..plan.workers).map(|_| Contact::default()).collect(),
            epoch: None,
            next_epoch: None,
            has_guessed: false,
            guesses: Guesses::default(),
            run: 0,
            starts: 0,
            respawns: 0,
            scratch: Vec::new(),
            is_polled: Cell::new(false),
            alarm: Alarm::default(),
        })
    }

    /// Begins a new generation of workers. They get the same arenas, unless they need a deeper
    /// channel. Any worker that is left of the last generation is cut off.
    pub fn restart(&mut self, plan: Plan, policy: Policy) -> Result<()> {
        check(plan)?;
        (0..self.contacts.len()).for_each(|worker| self.disconnect(worker));
        if plan.deepest_queue() > self.depth {
            self.receiver = bind(&self.options, plan.deepest_queue())?;
            self.depth = plan.deepest_queue();
        }
        self.supervisor = Supervisor::new(plan, policy);
        self.contacts = (0..plan.workers).map(|_| Contact::default()).collect();
        self.epoch = None;
        self.new_run();
        Ok(())
    }

    /// The receiver, for its counters and its interrupter.
    pub fn receiver(&self) -> &Receiver {
        &self.receiver
    }

    /// The receiver, for its settings. Only the engine may receive from it.
    pub fn receiver_mut(&mut self) -> &mut Receiver {
        &mut self.receiver
    }

    /// Once [`next`](Self::next) has timed out, this is readable when it has something to do.
    pub fn raw_descriptor(&self) -> i64 {
        self.is_polled.set(true);
        self.receiver.raw_descriptor()
    }

    pub(crate) fn supervisor(&self) -> &Supervisor {
        &self.supervisor
    }

    pub(crate) fn supervisor_mut(&mut self) -> &mut Supervisor {
        &mut self.supervisor
    }

    fn schedule(&self) -> &Schedule {
        &self.supervisor.schedule
    }

    /// What to give to [`Worker::connect`](super::Worker::connect) when asked to start `worker`.
    pub fn address(&self, worker: usize) -> String {
        Address::join(&self.contacts[worker].label, self.receiver.name())
    }

    /// How many workers have been replaced.
    pub fn respawns(&self) -> u64 {
        self.respawns
    }

    /// Counts the replies that have been taken in this epoch.
    pub fn position(&self) -> &Position {
        self.schedule().position()
    }

    /// Starts an epoch at `from`. Earlier orders are skipped, and their batches dropped.
    /// If it is the epoch that was guessed, submit its first orders before any other call.
    pub fn begin_epoch(&mut self, epoch: u64, setup: &[u8], from: Position) -> Result<()> {
        let is_open = !self.supervisor.is_dismissed();
        ensure!(is_open, Closed, "the workers have been dismissed");
        self.receiver.set_idle(false)?;
        let invalid = |why| Error::new(ErrorKind::InvalidData, why);
        if self.is_guessed(epoch, setup, &from) {
            self.supervisor.begin_guessed().map_err(invalid)?;
            (self.run, self.has_guessed) = (self.run + 1, false);
            self.epoch = self.next_epoch.take();
            tracing::debug!(epoch, "guessed epoch begins");
            return Ok(());
        }
        self.supervisor.begin(from).map_err(invalid)?;
        self.new_run();
        self.epoch = Some((epoch, setup.to_vec()));
        tracing::debug!(epoch, from = self.position().delivered, "epoch begins");
        (0..self.contacts.len()).for_each(|worker| self.brief(worker));
        Ok(())
    }

    /// Tells the workers to leave, and gives them `patience` to finish their batches. Call
    /// [`next`](Self::next) until it is idle to see them go.
    pub fn dismiss(&mut self, patience: Duration) {
        self.supervisor.dismiss(Instant::now() + patience);
        self.new_run();
        (0..self.contacts.len()).for_each(|worker| self.brief(worker));
    }

    /// The next order's number, if there is room for it beside `reserved` other batches.
    pub fn wanted(&self, reserved: usize) -> Option<u64> {
        self.schedule().wanted(reserved)
    }

    /// Queues the epoch's next order, unless no worker takes any.
    pub fn submit(&mut self, order: &[u8]) {
        let is_sent = self.confirm(order);
        let ready = |worker: usize| ready(&self.receiver, &self.contacts[worker]);
        if let Some((worker, number)) = self.supervisor.schedule.submit(order, ready) {
            if self.schedule().orders(worker).len() == 1 {
                // Any error will be met again when a worker has to be started.
                let _ = self.receiver.set_idle(false);
                self.expect_next();
            }
            if is_sent {
                self.guesses.right += u64::from(self.schedule().unconfirmed().is_none());
            } else {
                Message::Order { number, order }.encode(&mut self.scratch);
                self.send(worker);
            }
        }
    }

    /// Tells the pool whose batch is due, so that later ones leave room for it under a memory limit.
    fn expect_next(&mut self) {
        let worker = match (self.schedule().awaited(), self.schedule().guessed().front()) {
            (Awaited::Worker(worker), _) => worker,
            (Awaited::Nobody, Some(first)) if self.schedule().plan.in_order => first.0,
            _ => return,
        };
        self.receiver.expect_next(self.contacts[worker].lane);
    }

    fn awaited_workers(&self) -> std::ops::Range<usize> {
        match self.schedule().awaited() {
            Awaited::Nobody => 0..0,
            Awaited::Anybody => 0..self.contacts.len(),
            Awaited::Worker(worker) => worker..worker + 1,
        }
    }

    /// Whether [`next`](Self::next) has no reply to wait for.
    pub fn is_ready(&self) -> bool {
        let awaited = &self.contacts[self.awaited_workers()];
        awaited.is_empty() || awaited.iter().any(|it| ready(&self.receiver, it) > 0)
    }

    /// The orders of which [`next`](Self::next) would take any.
    pub fn awaited(&self) -> Vec<Pending> {
        let workers = self.awaited_workers();
        workers
            .filter_map(|it| self.supervisor.pending(it))
            .collect()
    }

    /// Waits for the next step. After a timeout or an interrupt nothing is lost.
    pub fn next(&mut self, wait: impl Into<Wait>) -> Result<Step> {
        let wait = wait.into();
        loop {
            let (from, wake_at) = match self.supervisor.action(Instant::now()) {
                Action::Receive(from, wake_at) => (from, wake_at),
                Action::Raise(death) => return Ok(Step::Died(death)),
                Action::Idle => {
                    let is_busy = self.supervisor.is_starting() || self.next_epoch.is_some();
                    self.receiver.set_idle(!is_busy)?;
                    return Ok(Step::Idle);
                }
                Action::Perform(worker, task) => {
                    if let Task::Start(replaces) = &task {
                        self.receiver.set_idle(false)?;
                        self.disconnect(worker);
                        if replaces.is_some() {
                            // The guess may be what killed it.
                            self.discard_guess();
                        }
                        self.starts += 1;
                        self.respawns += u64::from(replaces.is_some());
                        self.contacts[worker].label = Address::label(worker, self.starts);
                    }
                    return Ok(Step::Perform(worker, task));
                }
            };
            if let Some(due) = wake_at.filter(|_| self.is_polled.get()) {
                self.alarm.set(due, self.receiver.interrupter());
            }
            let wake_at = wake_at.filter(|&at| match wait {
                Wait::Until(end) => at < end,
                _ => wait != Wait::Never,
            });
            match self.receive(from, wake_at.map_or(wait, Wait::Until)) {
                Ok(Some((reply, receipt))) => return Ok(Step::Reply(reply, receipt)),
                Err(error) if wake_at.is_none() || error.kind() != ErrorKind::Timeout => {
                    return Err(error);
                }
                _ => {}
            }
        }
    }

    /// Waits for the next reply or the next change of a lane, and leaves all tasks and deaths to
    /// [`next`](Self::next). For a thread that takes batches ahead.
    pub fn take(&mut self, wait: Wait) -> Result<Option<(Reply, Receipt)>> {
        self.receive(self.schedule().awaited(), wait)
    }

    /// Waits until every worker that was started has connected, and so has its orders.
    pub fn await_start(&mut self, wait: Wait) -> Result<()> {
        while self.supervisor.is_starting() {
            self.receive(Awaited::Nobody, wait)?;
        }
        Ok(())
    }

    /// Answers a [`Task`].
    pub fn observe(&mut self, worker: usize, life: Life) {
        // A worker that has ended may have connected since the last look, and then its lane tells
        // more. Any error will be met again by the next receive.
        while matches!(life, Life::Ended(_)) && self.receive(Awaited::Nobody, Wait::Never).is_ok() {
        }
        self.supervisor.observe(worker, life, Instant::now());
    }

    /// Lets a worker whose death has been raised be replaced, if its part can be taken up.
    pub fn retry(&mut self, worker: usize) {
        self.supervisor.retry(worker);
    }
}

/// How many of a worker's replies have arrived and not been taken.
fn ready(receiver: &Receiver, contact: &Contact) -> usize {
    let info = contact.lane.and_then(|lane| receiver.lane(lane));
    info.map_or(0, |info| info.waiting()) + contact.early.len()
}
