//! The consumer's end of the engine: generations of workers, and their epochs.

use std::{sync::Arc, time::Duration};

use pinlane::Device;
use pinlane_loader::{
    OnWorkerDeath,
    internal::{self as loader, Dispatch, Life, Policy, Replay, Step, Task},
};
use pyo3::{prelude::*, types::PyDict};

use super::{
    Progress, Replies,
    shared::{Caller, Shared},
};
use crate::{channel::receiver_options, error::Result, stats};

/// `pinlane.torch._messages.Plan`.
#[derive(FromPyObject)]
struct Plan {
    workers: usize,
    prefetch: usize,
    to_whoever_is_free: bool,
    in_order: bool,
    respawns: bool,
    can_always_replay: bool,
}

impl Plan {
    fn split(self) -> (loader::Plan, Policy) {
        let plan = loader::Plan {
            workers: self.workers,
            prefetch: self.prefetch,
            dispatch: match self.to_whoever_is_free {
                true => Dispatch::Free,
                false => Dispatch::Rotation,
            },
            in_order: self.in_order,
        };
        let mut policy = Policy::default();
        if self.respawns {
            policy.on_death = OnWorkerDeath::Respawn;
        }
        if !self.can_always_replay {
            policy.replay = Replay::FromState;
        }
        (plan, policy)
    }
}

/// Has `workers`, a `pinlane.torch._workers.Workers`, do what the supervisor asks.
pub(super) fn perform(
    shared: &Shared,
    workers: &Bound<'_, PyAny>,
    worker: usize,
    task: Task,
) -> Result<()> {
    let py = workers.py();
    let running = || {
        Result::Ok(Life::Running(
            workers.call_method1("pid", (worker,))?.extract()?,
        ))
    };
    let life = match task {
        Task::Start(replaces) => {
            let address = shared.with(py, |engine| Ok(engine.address(worker)))?;
            workers.call_method1("start", (worker, address, replaces.is_some()))?;
            running()?
        }
        Task::Check => match workers.call_method1("how_ended", (worker,))?.extract()? {
            None => running()?,
            how => Life::Ended(how),
        },
        Task::Kill => {
            workers.call_method1("kill", (worker,))?;
            Life::Ended(None)
        }
    };
    shared.with(py, |engine| {
        engine.observe(worker, life);
        Ok(())
    })
}

#[pyclass(frozen, module = "pinlane._native")]
pub struct Engine {
    shared: Arc<Shared>,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python<'_>, options: &Bound<'_, PyDict>, plan: Plan) -> Result<Self> {
        let (options, (plan, policy)) = (receiver_options(options)?, plan.split());
        let engine = py.detach(|| loader::Engine::bind(options, plan, policy))?;
        let shared = Arc::new(Shared::new(engine));
        Ok(Self { shared })
    }

    /// Begins a new generation of workers.
    fn restart(&self, py: Python<'_>, plan: Plan) -> Result<()> {
        let (plan, policy) = plan.split();
        self.shared.with(py, |engine| {
            engine.restart(plan, policy)?;
            self.shared.set_interrupter(engine.receiver().interrupter());
            Ok(())
        })
    }

    /// Outside an epoch: starts the workers of a new generation, or sees dismissed ones go.
    fn supervise(&self, workers: &Bound<'_, PyAny>) -> Result<()> {
        let py = workers.py();
        loop {
            match (self.shared).wait(py, Caller::Consumer, |engine, wait| engine.next(wait))? {
                Some(Step::Perform(worker, task)) => perform(&self.shared, workers, worker, task)?,
                // A death is raised by the `next()` that meets it.
                Some(_) => return Ok(()),
                None => py.check_signals()?,
            }
        }
    }

    /// Waits a moment for the workers to connect, so that they get their orders.
    fn await_start(&self, py: Python<'_>) -> Result<bool> {
        let started = (self.shared).wait(py, Caller::Consumer, loader::Engine::await_start)?;
        Ok(started.is_some())
    }

    /// Starts an epoch where `progress` stands. `stream_order` is a stream's every order.
    fn begin_epoch(
        &self,
        py: Python<'_>,
        setup: &[u8],
        progress: Py<Progress>,
        stream_order: Option<&[u8]>,
    ) -> Result<Replies> {
        let from = progress.get().position(false).0;
        // Workers read the epoch's number from the setup.
        (self.shared).with(py, |engine| engine.begin_epoch(0, setup, from))?;
        Ok(Replies::new(
            Arc::clone(&self.shared),
            progress,
            stream_order,
        ))
    }

    /// Has the workers start on the next epoch's likely first `orders`, as this one leaves room.
    fn guess_epoch(&self, py: Python<'_>, setup: &[u8], orders: Vec<Vec<u8>>) -> Result<()> {
        self.shared.with(py, |engine| {
            engine.guess_epoch(0, setup, orders);
            Ok(())
        })
    }

    fn discard_guess(&self, py: Python<'_>) -> Result<()> {
        self.shared.with(py, |engine| {
            engine.discard_guess();
            Ok(())
        })
    }

    /// Tells the workers to leave. One that is inside a batch gets `seconds` to finish it.
    fn dismiss(&self, py: Python<'_>, seconds: f64) -> Result<()> {
        self.shared.with(py, |engine| {
            engine.dismiss(Duration::try_from_secs_f64(seconds).unwrap_or_default());
            Ok(())
        })
    }

    /// The worker, number and bytes of each order that `next()` is waiting for.
    fn awaited(&self, py: Python<'_>) -> Result<Vec<(usize, u64, Vec<u8>)>> {
        let awaited = self.shared.with(py, |engine| Ok(engine.awaited()))?;
        Ok((awaited
            .into_iter()
            .map(|it| (it.worker, it.number, it.order)))
        .collect())
    }

    fn set_pinning(&self, py: Python<'_>, device: &str) -> Result<()> {
        let device: Device = device.parse()?;
        (self.shared).with(py, |engine| engine.receiver_mut().set_pinning(device))
    }

    fn set_caller_fences(&self, py: Python<'_>) -> Result<()> {
        self.shared.with(py, |engine| {
            engine.receiver_mut().set_caller_fences(true);
            Ok(())
        })
    }

    fn set_mapped(&self, py: Python<'_>, device: &str) -> Result<()> {
        let device: Device = device.parse()?;
        (self.shared).with(py, |engine| engine.receiver_mut().set_mapped(device))
    }

    /// The channel's counters, and the engine's own.
    fn stats<'py>(&self, py: Python<'py>) -> Result<Bound<'py, PyDict>> {
        let (stats, reason, respawns, guesses) = self.shared.with(py, |it| {
            Ok((
                it.receiver().stats(),
                it.receiver().route_reason(),
                it.respawns(),
                it.guesses(),
            ))
        })?;
        let dict = stats::of_receiver(py, &stats)?;
        dict.set_item("route_reason", reason)?;
        dict.set_item("respawns", respawns)?;
        dict.set_item("right_guesses", guesses.right)?;
        dict.set_item("wrong_guesses", guesses.wrong)?;
        Ok(dict)
    }
}
