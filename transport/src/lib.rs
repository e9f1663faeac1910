//! Moves tensor batches between processes, and on to a GPU. A batch is written once, into memory
//! that is already shared and already pinned, and is never serialised or copied on the host again.
//!
//! A [`Receiver`] binds a channel, and any number of [`Sender`]s connect to it, usually from other
//! processes:
//!
//! ```
//! use pinlane::{Receiver, Sender};
//!
//! # let name = &pinlane::unique_name();
//! let mut receiver = Receiver::bind(name)?;
//!
//! let mut sender = Sender::connect(name)?;
//! let mut batch = sender.batch()?;
//! batch.tensor::<u8>("image", [8, 3, 224, 224])?.fill(7);
//! batch.copy("label", [8], &[0_i64, 1, 2, 3, 4, 5, 6, 7])?;
//! batch.send()?;
//!
//! let batch = receiver.recv()?;
//! let image: &[u8] = batch.tensor("image")?.as_slice()?;
//! assert_eq!((image.len(), image[0]), (8 * 3 * 224 * 224, 7));
//! # Ok::<(), pinlane::Error>(())
//! ```
//!
//! [`ReceiverOptions`] sets limits, pinning and the device. [`probe`] tells what the machine can do.
//! A [`Publisher`] writes a batch once for many [`Subscriber`]s, and a [`Replier`] answers senders.
//! A [`Store`] keeps values that any process can read by index, and an [`Arena`] is named shared
//! memory without a channel. The crate `pinlane-loader` builds a data loader on all this.

mod arena;
mod batch;
mod broadcast;
mod channel;
mod delivery;
mod device;
pub mod dlpack;
mod error;
#[cfg(pinlane_faults)]
pub mod faults;
#[doc(hidden)]
pub mod internal;
mod lock;
mod os;
mod step;
mod store;
mod wait;

#[cfg(feature = "cudarc-0_19")]
pub use arena::CudarcView;
pub use arena::{Arena, Strided, Tensor, TensorMut, clean, copy_bytes, release_deferred};
pub use batch::{
    Bool, Complex, DType, Element, F8E3M4, F8E4M3, F8E4M3B11Fnuz, F8E4M3Fn, F8E4M3Fnuz, F8E5M2,
    F8E5M2Fnuz, F8E8M0Fnu, Layout, Leaf, Map, MapIntoIter, Ragged, RaggedKind, Value, limits,
};
pub use broadcast::{Publisher, PublisherOptions, Replier, Subscriber, SubscriberOptions};
pub use channel::{
    Backing, Batch, BatchMut, Event, Interrupter, LaneId, LaneInfo, Receiver, ReceiverOptions,
    Sender, SenderOptions, Stats, Wait, unique_name,
};
pub use device::{
    Backend, Capabilities, Device, DeviceInfo, Fence, HostRegion, Platform, Probe, Route, Stream,
    device_count, probe,
};
pub use error::{Error, ErrorKind, Result};
pub use half::{bf16, f16};
pub use store::{Store, StoreOptions, StoreStats};

use lock::lock;
