//! Supervision: starts the workers, explains their deaths, replaces them, and ends them.

use std::time::{Duration, Instant};

use pinlane::{Error, ErrorKind, Receiver, ReceiverOptions, Result, Wait};

use super::member::{Launcher, Member};
use super::report::{Doing, Who};
use super::{Fed, Feed};
use crate::engine::{Death, Dispatch, Engine, Pending, Plan, Position, Stats, Step};
use crate::error::{ensure, fault};
use crate::worker::{Description, NO_LOADER, decode_failure};

/// How often to look for a worker that died before it had a lane to show it.
const START_POLL: Duration = Duration::from_millis(20);
/// How long a worker whose lane has closed may take to exit.
const EXIT_TIME: Duration = Duration::from_secs(2);
/// How often to look whether it has.
const EXIT_POLL: Duration = Duration::from_millis(1);
/// How long dismissed workers get to hand their arenas back before the channel closes.
const LEAVE_TIME: Duration = Duration::from_millis(200);

/// What a loader does when a worker dies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnWorkerDeath {
    /// Return an error that names the worker, the signal and the indices.
    #[default]
    Raise,
    /// Start another worker and have it redo the lost batches.
    Respawn,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Supervision {
    pub on_death: OnWorkerDeath,
    pub max_tries: u32,
}

pub(crate) struct Crew {
    // Dropped before the members: the channel's closing is what ends one that is stuck.
    engine: Engine,
    members: Members,
    launcher: Launcher,
    supervision: Supervision,
    dataset: Option<Description>,
    /// For each worker, whether it may have read part of this epoch's stream.
    may_have_read: Vec<bool>,
    /// For each worker whose lane has closed, when its time to exit is up.
    exit_by: Vec<Option<Instant>>,
}

struct Members {
    list: Vec<Member>,
    parent: u32,
}

impl Members {
    /// False in a forked child, whose workers these are not.
    fn are_ours(&self) -> bool {
        self.parent == std::process::id()
    }
}

impl Crew {
    pub fn start(
        launcher: Launcher,
        options: ReceiverOptions,
        plan: Plan,
        supervision: Supervision,
    ) -> Result<Self> {
        let mut crew = Self {
            engine: Engine::bind(options, plan)?,
            members: Members {
                list: Vec::new(),
                parent: std::process::id(),
            },
            launcher,
            supervision,
            dataset: None,
            may_have_read: vec![false; plan.workers],
            exit_by: vec![None; plan.workers],
        };
        for worker in 0..plan.workers {
            let member = crew.launcher.launch(crew.engine.address(worker))?;
            crew.members.list.push(member);
        }
        Ok(crew)
    }

    fn step(&mut self, wait: Wait) -> Result<Step> {
        loop {
            let mut workers = 0..self.members.list.len();
            if workers.all(|worker| self.engine.has_joined(worker)) {
                return self.engine.next(wait);
            }
            // Replies that are ready must not keep a newcomer waiting for its orders.
            self.engine.poll()?;
            for (worker, member) in self.members.list.iter_mut().enumerate() {
                if !self.engine.has_joined(worker) && member.has_exited() {
                    self.engine.notice_exit(worker)?;
                }
            }
            let slice = Instant::now() + START_POLL;
            if wait == Wait::Never || matches!(wait, Wait::Until(end) if end <= slice) {
                return self.engine.next(wait);
            }
            match self.engine.next(slice) {
                Err(error) if error.kind() == ErrorKind::Timeout => {}
                step => return step,
            }
        }
    }

    fn who(&self, worker: usize) -> Who {
        Who(worker, self.members.list[worker].pid())
    }

    fn doing<'a>(&self, number: u64, order: &'a [u8]) -> Doing<'a> {
        let dataset = self.dataset;
        Doing {
            dataset,
            number,
            order,
        }
    }

    fn timeout(&self) -> Error {
        let describe = |pending: &Pending| {
            let who = self.who(pending.worker);
            let doing = self.doing(pending.number, &pending.order);
            match self.engine.has_joined(pending.worker) {
                true => format!("{who}, which is {doing}{}", doing.indices()),
                false => format!("{who}, which has not called `serve` yet"),
            }
        };
        let awaited: Vec<String> = self.engine.awaited().iter().map(describe).collect();
        fault!(
            Timeout,
            "timed out waiting for {}",
            awaited.join(", or for ")
        )
    }

    fn is_replayable(&self) -> bool {
        self.dataset.is_none_or(|dataset| dataset.is_replayable())
    }

    /// Gives a worker whose lane has closed its time to exit, over as many calls as that takes.
    fn await_exit(&mut self, worker: usize, wait: Wait) -> Result<()> {
        let end = *self.exit_by[worker].get_or_insert(Instant::now() + EXIT_TIME);
        while !self.members.list[worker].has_exited() && Instant::now() < end {
            let nap = wait.remaining().unwrap_or(EXIT_POLL).min(EXIT_POLL);
            ensure!(
                !nap.is_zero(),
                Timeout,
                "timed out waiting for {}, whose lane has closed, to exit",
                self.who(worker)
            );
            self.engine.pause(Instant::now() + nap)?;
        }
        Ok(())
    }

    /// Replaces a dead worker, or says why not.
    fn recover(&mut self, death: &Death, wait: Wait) -> Result<()> {
        let Death { worker, tries, .. } = *death;
        // One that the engine has cut off may well be alive, and its exit would explain nothing.
        let has_left = matches!(death.cause.kind(), ErrorKind::PeerDied | ErrorKind::Closed);
        if has_left {
            self.await_exit(worker, wait)?;
        }
        let member = &mut self.members.list[worker];
        let was_reported = matches!(member, Member::Gone { .. });
        let how = member.reap(Instant::now()).filter(|_| has_left);
        let how = how.unwrap_or_else(|| format!("was lost ({})", death.cause));
        let found_no_loader = member.exit_code() == Some(NO_LOADER);
        let doing = death
            .lost
            .first()
            .map(|it| self.doing(it.number, &it.order));
        let when = match &doing {
            _ if !death.had_joined && found_no_loader => {
                "because `serve` could not find this loader, as from another user or container"
                    .into()
            }
            _ if !death.had_joined => "before it had connected through `serve`".into(),
            Some(doing) => format!("while {doing}"),
            None => "while idle".into(),
        };
        let what = format!("{} {how} {when}", self.who(worker));
        let indices = doing.map(|doing| doing.indices()).unwrap_or_default();

        let has_read = death.had_joined && self.may_have_read[worker];
        if has_read && !self.is_replayable() && !self.engine.position().workers[worker].ended {
            return Err(fault!(
                PeerDied,
                "{what}; its stream cannot be replayed, because it has no `state` and `restore`"
            ));
        }
        if !was_reported {
            if self.supervision.on_death == OnWorkerDeath::Raise {
                return Err(fault!(PeerDied, "{what}{indices}"));
            }
            if tries >= self.supervision.max_tries {
                return Err(fault!(
                    PeerDied,
                    "{what}; giving up after {tries} tries{indices}"
                ));
            }
        }
        tracing::warn!("{what}, and is replaced{indices}");
        self.replace(worker)
    }

    fn replace(&mut self, worker: usize) -> Result<()> {
        self.engine.replace(worker);
        self.may_have_read[worker] = true;
        self.exit_by[worker] = None;
        self.members.list[worker] = self.launcher.launch(self.engine.address(worker))?;
        Ok(())
    }
}

impl Feed for Crew {
    fn settle(&mut self, dataset: Description, dispatch: Dispatch) {
        self.dataset = Some(dataset);
        self.engine.settle(dispatch);
    }

    fn begin_epoch(&mut self, epoch: u64, setup: &[u8], from: Position) -> Result<()> {
        let inherited = "this loader was made by another process and inherited through a fork";
        ensure!(self.members.are_ours(), Forked, "{inherited}");
        for worker in 0..self.members.list.len() {
            if matches!(self.members.list[worker], Member::Gone { .. }) {
                self.replace(worker)?;
            } else if !self.is_replayable() {
                self.may_have_read[worker] = !self.members.list[worker].has_exited();
            }
        }
        self.engine.begin_epoch(epoch, setup, from)
    }

    fn wanted(&self) -> Option<u64> {
        self.engine.has_room().then(|| self.engine.next_number())
    }

    fn submit(&mut self, order: &[u8]) {
        self.engine.submit(order);
    }

    fn next(&mut self, wait: Wait) -> Result<Fed> {
        loop {
            match self.step(wait) {
                Ok(Step::Batch(reply)) => return Ok(Fed::Batch(reply.batch)),
                Ok(Step::Ended(_)) => return Ok(Fed::Ended),
                Ok(Step::Idle) => return Ok(Fed::Idle),
                Ok(Step::Died(death)) => self.recover(&death, wait)?,
                Ok(Step::Failed(reply)) => {
                    let who = self.who(reply.worker);
                    let doing = self.doing(reply.number, self.engine.last_order());
                    let error = decode_failure(reply.batch.value());
                    return Err(doing.failure(who, &error));
                }
                Err(error) if error.kind() == ErrorKind::Timeout => return Err(self.timeout()),
                Err(error) => return Err(error),
            }
        }
    }

    fn position(&self) -> Position {
        self.engine.position()
    }

    fn stats(&self) -> Stats {
        self.engine.stats()
    }

    fn receiver(&self) -> Option<&Receiver> {
        Some(self.engine.receiver())
    }

    fn receiver_mut(&mut self) -> Option<&mut Receiver> {
        Some(self.engine.receiver_mut())
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        if !self.members.are_ours() {
            return;
        }
        for (worker, member) in self.members.list.iter_mut().enumerate() {
            // Nothing else can tell one that has not connected.
            if !self.engine.has_joined(worker) && member.pid().is_some() {
                member.reap(Instant::now());
            }
        }
        self.engine.dismiss();
        if let Err(error) = self.engine.drain(LEAVE_TIME) {
            tracing::debug!(%error, "closing the channel on workers that are still busy");
        }
    }
}

impl Drop for Members {
    fn drop(&mut self) {
        if !self.are_ours() {
            // The threads do not exist here, so even detaching them is wrong.
            return std::mem::forget(std::mem::take(&mut self.list));
        }
        let deadline = Instant::now() + EXIT_TIME;
        for member in &mut self.list {
            member.reap(deadline);
        }
    }
}
