//! Channels: one receiver, and a lane from each of its senders.
//!
//! ```text
//! sender/    --- manifests on the batch ring --->   receiver/            the application's thread
//!            <-- releases on the return ring ---    whoever drops the last view
//!            --- asks on the link ------------->    service.rs, pool/    the service thread
//!            <-- loans on the return ring -------
//! ```

pub(crate) mod acceptor;
mod event;
mod handshake;
pub(crate) mod lane;
mod options;
mod pool;
mod receiver;
mod sender;
mod service;
mod stats;

pub use crate::delivery::{Batch, LaneId};
pub use crate::wait::{Interrupter, Wait};
pub use event::{Event, LaneInfo};
pub use options::{Backing, ReceiverOptions};
pub use receiver::{Receiver, unique_name};
pub use sender::{BatchMut, ReceiverWatch, Sender, SenderOptions};
pub use stats::Stats;

pub(crate) use handshake::Handshake;
pub(crate) use sender::Outlet;
