//! What pinlane's Python module needs beyond the public API. Any release may change it.

pub use crate::engine::{Engine, Guesses, Meter, Reply, Step, Work, Worker, batch_seed};
pub use crate::schedule::{Dispatch, Plan, Position, Receipt, WorkerPosition};
pub use crate::supervisor::{Death, Life, Pending, Policy, Replay, Task, Verdict};
