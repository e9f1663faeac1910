//! The supervisor: when to start a worker, whose reply to take, what follows from a death, and how
//! long a dismissed worker may take to leave. A pure state machine, with no clock, channel or
//! thread: facts and the time go in, and [`Action`]s come out.
//!
//! ```text
//! Unstarted --> Starting --> Connected --> Exiting --> Dead, or Gone if it was dismissed
//!     ^            '-------------------------^          |
//!     '------------------ replaced ---------------------'
//! ```

#[cfg(test)]
mod tests;
mod values;

use std::time::{Duration, Instant};

use crate::error::fault;
use crate::schedule::{Awaited, Plan, Position, Receipt, Schedule};
pub(crate) use values::{Action, LaneEnd};
pub use values::{Death, Life, OnWorkerDeath, Pending, Policy, Replay, Task, Verdict};

/// How often to look for a worker that died before it had a lane to show it.
const START_POLL: Duration = Duration::from_millis(20);
/// How often to look whether a worker whose lane has ended has exited.
const EXIT_POLL: Duration = Duration::from_millis(1);
/// How long a worker may take to exit once its lane has ended. Dismissed workers share the machine,
/// so each gets this much for every one of them, which is the most that torch gives to any.
pub(crate) const EXIT_TIME: Duration = Duration::from_secs(5);

#[derive(Debug)]
enum Status {
    Unstarted(Option<Box<Death>>),
    Starting,
    Connected,
    Exiting { end: LaneEnd, kill_at: Instant },
    Dead(Box<Death>),
    Gone,
}

/// A worker's place, which outlasts the process or thread that fills it.
#[derive(Debug)]
struct Slot {
    status: Status,
    pid: Option<u32>,
    /// How the process ended, once it is known to have.
    exit: Option<Option<String>>,
    check_at: Option<Instant>,
    had_connected: bool,
    /// Whether it may have read part of this epoch's stream.
    may_have_read: bool,
    /// Deaths in this place since its last reply, or since the epoch began.
    deaths: u32,
    /// It has guessed orders behind this epoch's.
    guesses_next: bool,
    /// It may still be at work on an order that it was given as a guess, right or wrong.
    guessed_before: bool,
}

impl Slot {
    fn new(replaces: Option<Box<Death>>, deaths: u32) -> Self {
        Self {
            status: Status::Unstarted(replaces),
            pid: None,
            exit: None,
            check_at: None,
            had_connected: false,
            may_have_read: false,
            deaths,
            guesses_next: false,
            guessed_before: false,
        }
    }
}

/// One generation of workers.
#[derive(Debug)]
pub(crate) struct Supervisor {
    pub schedule: Schedule,
    pub policy: Policy,
    slots: Vec<Slot>,
    /// Once they are dismissed: when those that are still in a batch are killed.
    dismissal: Option<Instant>,
}

impl Supervisor {
    pub fn new(plan: Plan, policy: Policy) -> Self {
        Self {
            schedule: Schedule::new(plan),
            policy,
            slots: (0..plan.workers).map(|_| Slot::new(None, 0)).collect(),
            dismissal: None,
        }
    }

    /// Starts an epoch at `from`, or says what is wrong with it and changes nothing.
    pub fn begin(&mut self, from: Position) -> Result<(), String> {
        self.schedule.begin(from)?;
        self.reset_slots();
        Ok(())
    }

    /// Starts the epoch that was guessed.
    pub fn begin_guessed(&mut self) -> Result<(), String> {
        self.schedule.begin_guessed()?;
        self.reset_slots();
        Ok(())
    }

    fn reset_slots(&mut self) {
        for slot in &mut self.slots {
            slot.deaths = 0;
            slot.guessed_before |= std::mem::take(&mut slot.guesses_next);
            slot.may_have_read = matches!(slot.status, Status::Connected) && slot.exit.is_none();
            if let Status::Dead(death) = &slot.status {
                *slot = Slot::new(Some(death.clone()), 0);
            }
        }
    }

    /// See [`Schedule::send_guess`].
    pub fn send_guess(&mut self, ready: impl Fn(usize) -> usize) -> Option<(usize, u64)> {
        let (worker, number) = self.schedule.send_guess(ready)?;
        self.slots[worker].guesses_next = true;
        Some((worker, number))
    }

    /// See [`Schedule::forget_guesses`].
    pub fn forget_guesses(&mut self) {
        self.schedule.forget_guesses();
        for slot in &mut self.slots {
            slot.guessed_before |= std::mem::take(&mut slot.guesses_next);
        }
    }

    /// Cancels all orders. A worker has until `kill_at` to finish its batch and close its lane.
    pub fn dismiss(&mut self, kill_at: Instant) {
        self.schedule.cancel();
        self.dismissal = Some(self.dismissal.map_or(kill_at, |it| it.min(kill_at)));
        for slot in &mut self.slots {
            if matches!(slot.status, Status::Unstarted(_) | Status::Dead(_)) {
                slot.status = Status::Gone;
            }
        }
    }

    pub fn is_dismissed(&self) -> bool {
        self.dismissal.is_some()
    }

    pub fn exit_time(&self) -> Duration {
        EXIT_TIME * self.dismissal.map_or(1, |_| self.slots.len() as u32)
    }

    /// Whether a worker has yet to connect.
    pub fn is_starting(&self) -> bool {
        let is_starting = |slot: &Slot| matches!(slot.status, Status::Starting);
        self.slots.iter().any(is_starting)
    }

    /// A worker has connected. Returns whether it was expected.
    pub fn connected(&mut self, worker: usize) -> bool {
        let slot = &mut self.slots[worker];
        let is_expected = matches!(slot.status, Status::Unstarted(_) | Status::Starting);
        if is_expected {
            (slot.status, slot.check_at) = (Status::Connected, None);
            (slot.had_connected, slot.may_have_read) = (true, true);
        }
        is_expected
    }

    /// See [`Schedule::take`].
    pub fn replied(
        &mut self,
        worker: usize,
        bytes: Option<usize>,
        state: Option<Vec<u8>>,
    ) -> Option<Receipt> {
        let slot = &mut self.slots[worker];
        slot.deaths = 0;
        slot.guessed_before &= self.schedule.orders(worker).front()?.was_guessed;
        self.schedule.take(worker, bytes, state)
    }

    pub fn lane_ended(&mut self, worker: usize, end: LaneEnd, now: Instant) {
        let kill_at = match end {
            LaneEnd::Left(_) => now + self.exit_time(),
            LaneEnd::CutOff(_) => now,
        };
        let slot = &mut self.slots[worker];
        if matches!(slot.status, Status::Starting | Status::Connected) {
            slot.status = Status::Exiting { end, kill_at };
        }
    }

    /// Takes the answer to a [`Task`]. A worker may also be reported unasked.
    pub fn observe(&mut self, worker: usize, life: Life, now: Instant) {
        let slot = &mut self.slots[worker];
        match life {
            Life::Running(pid) => {
                slot.pid = pid;
                if matches!(slot.status, Status::Unstarted(_)) {
                    slot.status = Status::Starting;
                }
                slot.check_at = match slot.status {
                    Status::Starting => Some(now + START_POLL),
                    Status::Exiting { .. } => Some(now + EXIT_POLL),
                    _ => None,
                };
            }
            Life::Ended(how) if !matches!(slot.status, Status::Unstarted(_)) => {
                slot.exit.get_or_insert(how);
                // A worker that has a lane is dead only after its last reply has been taken.
                if matches!(slot.status, Status::Starting) || self.dismissal.is_some() {
                    let cause = fault!(PeerDied, "it never connected");
                    self.lane_ended(worker, LaneEnd::Left(cause), now);
                }
            }
            Life::Ended(_) => {}
        }
    }

    /// Lets a worker whose death has been raised be replaced, if its part can be taken up.
    pub fn retry(&mut self, worker: usize) {
        let slot = &mut self.slots[worker];
        if let Status::Dead(death) = &slot.status
            && death.verdict != Verdict::NoReplay
        {
            *slot = Slot::new(Some(death.clone()), slot.deaths);
        }
    }

    /// What to do now. Until it is told something new, it asks for the same again.
    pub fn action(&mut self, now: Instant) -> Action {
        let (mut urgent, mut wake_at) = (None, None);
        for worker in 0..self.slots.len() {
            self.judge(worker);
            let slot = &self.slots[worker];
            let check_at = Some(slot.check_at.unwrap_or(now));
            let (kill_at, check_at) = match &slot.status {
                Status::Unstarted(replaces) => {
                    return Action::Perform(worker, Task::Start(replaces.clone()));
                }
                Status::Dead(death) => {
                    urgent.get_or_insert_with(|| Action::Raise(death.clone()));
                    continue;
                }
                Status::Gone => continue,
                Status::Starting => (self.dismissal, check_at),
                Status::Connected => (self.dismissal, None),
                Status::Exiting { kill_at, .. } => (Some(*kill_at), check_at),
            };
            // One that has exited in time must not be taken for killed, however late this call is.
            for (due, task) in [(check_at, Task::Check), (kill_at, Task::Kill)] {
                match due {
                    Some(due) if due <= now => {
                        urgent.get_or_insert(Action::Perform(worker, task));
                    }
                    Some(due) => wake_at = Some(wake_at.map_or(due, |it: Instant| it.min(due))),
                    None => {}
                }
            }
        }
        urgent.unwrap_or_else(|| match (self.schedule.awaited(), self.dismissal) {
            // Nobody wants the batches of dismissed workers, but they may be waiting for room.
            (_, Some(_)) if wake_at.is_some() => Action::Receive(Awaited::Anybody, wake_at),
            (Awaited::Nobody, _) => Action::Idle,
            (awaited, _) => Action::Receive(awaited, wake_at),
        })
    }

    /// Decides what follows once both a worker's lane and its process have ended.
    fn judge(&mut self, worker: usize) {
        let slot = &self.slots[worker];
        let (Status::Exiting { end, .. }, Some(exit)) = (&slot.status, &slot.exit) else {
            return;
        };
        if self.dismissal.is_some() {
            self.slots[worker].status = Status::Gone;
            return;
        }
        let how = match (end, exit) {
            (LaneEnd::Left(_), Some(how)) => how.clone(),
            (LaneEnd::Left(cause) | LaneEnd::CutOff(cause), _) => format!("was lost ({cause})"),
        };
        // Nobody may have wanted that batch. If somebody does, it kills the replacement too.
        let was_guessing =
            slot.guessed_before || (slot.guesses_next && self.schedule.orders(worker).is_empty());
        let tries = slot.deaths + u32::from(!was_guessing);
        let at = &self.schedule.position().workers[worker];
        let can_replay = self.policy.replay == Replay::Always || at.state.is_some();
        let verdict = match self.policy.on_death {
            _ if was_guessing => Verdict::Replace,
            _ if slot.may_have_read && !at.ended && !can_replay => Verdict::NoReplay,
            OnWorkerDeath::Raise => Verdict::Raise,
            OnWorkerDeath::Respawn if tries >= self.policy.max_tries => Verdict::GiveUp(tries),
            OnWorkerDeath::Respawn => Verdict::Replace,
        };
        let death = Box::new(Death {
            worker,
            summary: format!("{} {how}", self.name(worker)),
            had_connected: slot.had_connected,
            lost: self.pending(worker),
            verdict,
        });
        let slot = &mut self.slots[worker];
        (slot.status, slot.deaths) = (Status::Dead(death), tries);
        if verdict == Verdict::Replace {
            self.retry(worker);
        }
    }

    /// Such as "worker 1 (pid 4711)".
    pub fn name(&self, worker: usize) -> String {
        match self.slots[worker].pid {
            Some(pid) => format!("worker {worker} (pid {pid})"),
            None => format!("worker {worker}"),
        }
    }

    /// The order that `worker` is working on.
    pub fn pending(&self, worker: usize) -> Option<Pending> {
        let order = self.schedule.orders(worker).front()?;
        Some(Pending {
            name: self.name(worker),
            worker,
            absence: match self.slots[worker].status {
                Status::Connected => None,
                Status::Exiting { .. } => Some("whose lane has closed, to exit"),
                _ => Some("which has not called `serve` yet"),
            },
            number: order.number,
            order: order.bytes.clone(),
        })
    }
}
