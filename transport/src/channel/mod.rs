//! Channels: one receiver, and a lane from each of its senders.
//!
//! ```text
//! sender/    --- manifests on the batch ring --->   receiver/, upload/   the application's thread
//!            <-- releases on the return ring ---    whoever drops the last view
//!            --- asks on the link ------------->    service.rs, pool/    the service thread
//!            <-- loans on the return ring -------
//! ```

mod batch;
mod handshake;
pub(crate) mod lane;
mod options;
#[cfg(pinlane_faults)]
pub(crate) mod parsers;
mod pool;
mod receiver;
mod sender;
mod service;
mod spin;
mod stats;
pub(crate) mod upload;
pub(crate) mod wait;

pub use batch::{Batch, Event, LaneId, LaneInfo};
pub use options::{Backing, ReceiverOptions};
pub use receiver::{Receiver, unique_name};
pub use sender::{BatchMut, ReceiverWatch, Sender, SenderOptions};
pub use stats::Stats;
pub use wait::{Interrupter, Wait};

pub(crate) use handshake::Handshake;
pub(crate) use pool::Shared;
pub(crate) use sender::Outlet;
