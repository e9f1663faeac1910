//! The worker's side of a loader: runs a dataset on the orders that it is sent.

mod protocol;
mod runner;
mod serve;

pub(crate) use protocol::{Description, INTRODUCTION, Setup, decode_failure};
pub(crate) use protocol::{decode_indices, encode_indices};
pub(crate) use runner::Runner;
pub(crate) use serve::{ADDRESS_VARIABLE, NO_LOADER, check_may_start_workers, work_at};
pub use serve::{is_worker, serve, serve_with};
