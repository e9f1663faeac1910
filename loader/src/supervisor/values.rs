//! What the supervisor is told, and what it asks for.

use std::time::Instant;

use pinlane::Error;

use crate::schedule::Awaited;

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

/// When a replacement can take up a dead worker's part of the epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Replay {
    /// The dataset is indexed, or has a state of its own.
    Always,
    /// Only from a state that came with one of that worker's replies.
    FromState,
}

/// How deaths are handled.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// Whether a worker is replaced without an error.
    pub on_death: OnWorkerDeath,
    /// How many workers one order may kill.
    pub max_tries: u32,
    /// Whether a worker can be replaced at all.
    pub replay: Replay,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            on_death: OnWorkerDeath::Raise,
            max_tries: 3,
            replay: Replay::Always,
        }
    }
}

/// Something to do to a worker's process or thread. It is asked for again until it has been
/// answered with a [`Life`].
#[derive(Clone, Debug)]
pub enum Task {
    /// Start it, in the place of this dead one if there is any. Answer that it is running.
    Start(Option<Box<Death>>),
    /// Look whether it has ended.
    Check,
    /// End it by force. Answer that it has ended, for no known reason.
    Kill,
}

/// What has become of a worker's process or thread.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Life {
    /// With its process id, if it has one of its own.
    Running(Option<u32>),
    /// With words such as "ended with signal 9 (SIGKILL)", if the reason is known.
    Ended(Option<String>),
}

/// What the supervisor wants next.
#[derive(Clone, Debug)]
pub(crate) enum Action {
    Perform(usize, Task),
    Raise(Box<Death>),
    /// Wait for a reply from there or for any lane to come or go, but not past the deadline.
    Receive(Awaited, Option<Instant>),
    /// No order is outstanding, and no dismissed worker is left.
    Idle,
}

/// A worker that has an unanswered order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pending {
    /// Such as "worker 1 (pid 4711)".
    pub name: String,
    /// Which worker it is.
    pub worker: usize,
    /// Why it cannot be at work, if it has no lane.
    pub absence: Option<&'static str>,
    /// The order's number in the epoch.
    pub number: u64,
    /// The bytes that were submitted.
    pub order: Vec<u8>,
}

/// What follows from a death.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// It is replaced.
    Replace,
    /// The policy says to raise.
    Raise,
    /// Its first order has killed this many workers.
    GiveUp(u32),
    /// Nobody can take up its stream in this epoch.
    NoReplay,
}

/// A worker that went away without being dismissed.
#[derive(Clone, Debug)]
pub struct Death {
    /// Who died.
    pub worker: usize,
    /// Such as "worker 1 (pid 4711) ended with exit code 3".
    pub summary: String,
    /// Whether it had connected.
    pub had_connected: bool,
    /// The order that it was working on.
    pub lost: Option<Pending>,
    /// What follows.
    pub verdict: Verdict,
}

impl Verdict {
    /// The end of a message. `methods` names what a stream needs in order to be replayed.
    pub fn explain(self, methods: &str) -> String {
        match self {
            Self::Replace | Self::Raise => String::new(),
            Self::GiveUp(tries) => format!("; giving up after {tries} tries"),
            Self::NoReplay => {
                format!("; its stream cannot be replayed, because it has no {methods}")
            }
        }
    }
}

/// How a worker's lane ended.
#[derive(Clone, Debug)]
pub(crate) enum LaneEnd {
    /// The worker closed it, or died.
    Left(Error),
    /// The consumer cut it off. The worker may well be alive, so its exit explains nothing.
    CutOff(Error),
}
