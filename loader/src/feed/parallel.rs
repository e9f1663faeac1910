//! Worker processes or threads: does what the supervisor asks, and words its findings as errors.

use std::thread;
use std::time::{Duration, Instant};

use pinlane::{Error, ErrorKind, ReceiverOptions, Result, Wait};

use super::launch::{Handle, Launcher};
use super::report::Doing;
use super::{Fed, Feed};
use crate::engine::{Engine, Reply, Step};
use crate::error::{ensure, fault};
use crate::schedule::{Dispatch, Plan, Position, Schedule};
use crate::supervisor::{Death, Life, Pending, Policy, Replay, Task};
use crate::worker::{Description, decode_failure};

/// How long a dismissed worker may take to finish its batch.
const BATCH_TIME: Duration = Duration::from_millis(500);
/// How long a thread that was still busy then is waited for, after the channel has closed.
const THREAD_TIME: Duration = Duration::from_secs(2);

pub(crate) struct Parallel {
    // Dropped before the handles: the channel's closing is what frees a thread that waits on it.
    engine: Engine,
    handles: Handles,
    launcher: Launcher,
    dataset: Option<Description>,
}

struct Handles {
    list: Vec<Handle>,
    parent: u32,
}

impl Handles {
    /// False in a forked child, whose workers these are not.
    fn are_ours(&self) -> bool {
        self.parent == std::process::id()
    }

    fn check_owner(&self) -> Result<()> {
        let inherited = "this loader was made by another process and inherited through a fork";
        ensure!(self.are_ours(), Forked, "{inherited}");
        Ok(())
    }
}

impl Parallel {
    /// The workers start at the first [`next`](Feed::next).
    pub fn start(
        launcher: Launcher,
        options: ReceiverOptions,
        plan: Plan,
        policy: Policy,
    ) -> Result<Self> {
        Ok(Self {
            engine: Engine::bind(options, plan, policy)?,
            handles: Handles {
                list: (0..plan.workers).map(|_| Handle::None).collect(),
                parent: std::process::id(),
            },
            launcher,
            dataset: None,
        })
    }

    fn perform(&mut self, worker: usize, task: Task) -> Result<()> {
        self.handles.check_owner()?;
        if let Task::Start(Some(death)) = &task {
            tracing::warn!("replacing a worker: {}", self.explain(death));
        }
        let handle = &mut self.handles.list[worker];
        let life = match task {
            Task::Start(_) => {
                *handle = self.launcher.launch(self.engine.address(worker))?;
                Life::Running(handle.pid())
            }
            Task::Check => handle.check(),
            Task::Kill => {
                handle.kill();
                Life::Ended(None)
            }
        };
        self.engine.observe(worker, life);
        Ok(())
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
        let describe = |it: &Pending| {
            let doing = self.doing(it.number, &it.order);
            match it.absence {
                Some(absence) => format!("{}, {absence}", it.name),
                None => format!("{}, which is {doing}{}", it.name, doing.indices()),
            }
        };
        let awaited: Vec<String> = self.engine.awaited().iter().map(describe).collect();
        let awaited = awaited.join(", or for ");
        fault!(Timeout, "timed out waiting for {awaited}")
    }

    fn explain(&self, death: &Death) -> Error {
        let doing = (death.lost.as_ref()).map(|it| self.doing(it.number, &it.order));
        let when = match &doing {
            _ if !death.had_connected => "before it had connected through `serve`".into(),
            Some(doing) => format!("while {doing}"),
            None => "while idle".into(),
        };
        let verdict = death.verdict.explain("`state` and `restore`");
        let indices = doing.map(|doing| doing.indices()).unwrap_or_default();
        fault!(PeerDied, "{} {when}{verdict}{indices}", death.summary)
    }
}

impl Feed for Parallel {
    fn settle(&mut self, dataset: Description, dispatch: Dispatch) {
        self.dataset = Some(dataset);
        let supervisor = self.engine.supervisor_mut();
        supervisor.schedule.plan.dispatch = dispatch;
        if !dataset.is_replayable() {
            supervisor.policy.replay = Replay::FromState;
        }
    }

    fn begin_epoch(&mut self, epoch: u64, setup: &[u8], from: Position) -> Result<()> {
        self.handles.check_owner()?;
        // A worker that died between two epochs has read nothing of this one.
        for (worker, handle) in self.handles.list.iter_mut().enumerate() {
            if let life @ Life::Ended(_) = handle.check() {
                self.engine.observe(worker, life);
            }
        }
        self.engine.begin_epoch(epoch, setup, from)
    }

    fn schedule(&self) -> &Schedule {
        &self.engine.supervisor().schedule
    }

    fn submit(&mut self, order: &[u8]) {
        self.engine.submit(order);
    }

    fn is_ready(&self) -> bool {
        self.engine.is_ready()
    }

    fn next(&mut self, wait: Wait) -> Result<Fed> {
        loop {
            match self.engine.next(wait) {
                Ok(Step::Reply(Reply::Batch(batch), _)) => return Ok(Fed::Batch(batch)),
                Ok(Step::Reply(Reply::Ended, _)) => return Ok(Fed::Ended),
                Ok(Step::Reply(Reply::Failed(report), receipt)) => {
                    let who = self.engine.supervisor().name(receipt.worker);
                    let doing = self.doing(receipt.number, self.schedule().last_order());
                    return Err(doing.failure(who, &decode_failure(report.value())));
                }
                Ok(Step::Perform(worker, task)) => self.perform(worker, task)?,
                Ok(Step::Died(death)) => {
                    self.engine.retry(death.worker);
                    return Err(self.explain(&death));
                }
                Ok(Step::Idle) => return Ok(Fed::Idle),
                Err(error) if error.kind() == ErrorKind::Timeout => return Err(self.timeout()),
                Err(error) => return Err(error),
            }
        }
    }

    fn engine(&self) -> Option<&Engine> {
        Some(&self.engine)
    }

    fn engine_mut(&mut self) -> Option<&mut Engine> {
        Some(&mut self.engine)
    }
}

impl Drop for Parallel {
    fn drop(&mut self) {
        if self.handles.are_ours() {
            self.engine.dismiss(BATCH_TIME);
            let is_interrupt = |error: Error| error.kind() == ErrorKind::Interrupted;
            while self.next(Wait::Forever).is_err_and(is_interrupt) {}
        }
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        if !self.are_ours() {
            // The threads do not exist here, so even detaching them is wrong.
            return std::mem::forget(std::mem::take(&mut self.list));
        }
        let deadline = Instant::now() + THREAD_TIME;
        for handle in &mut self.list {
            handle.kill();
            while matches!(handle.check(), Life::Running(_)) && Instant::now() < deadline {
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}
