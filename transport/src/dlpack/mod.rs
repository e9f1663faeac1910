//! [DLPack](https://dmlc.github.io/dlpack/latest/): handing tensors to other libraries, and
//! reading theirs, with no copy.
//!
//! [`Owned`] is a managed tensor whose deleter runs on drop. Make one from a [`Tensor`](crate::Tensor)
//! and pass [`into_raw`](Owned::into_raw) to the other library, or take one of theirs with
//! [`from_raw`](Owned::from_raw). A [`View`] is a checked description to read or copy from.
//!
//! ```
//! use pinlane::{Receiver, Sender, dlpack::Owned};
//!
//! # let name = &pinlane::unique_name();
//! # let mut receiver = Receiver::bind(name)?;
//! # let mut sender = Sender::connect(name)?;
//! # let mut batch = sender.batch()?;
//! # batch.copy("image", [2, 2], &[1_u8, 2, 3, 4])?;
//! # batch.send()?;
//! // The export keeps the tensor's memory until its deleter runs.
//! let exported: Owned = receiver.recv()?.tensor("image")?.clone().into();
//!
//! // A managed tensor from any library is sent through its view.
//! let mut batch = sender.batch()?;
//! batch.copy_strided("image", &exported.view()?.strided()?)?;
//! batch.send()?;
//! # assert_eq!(receiver.recv()?.tensor("image")?.as_slice::<u8>()?, [1, 2, 3, 4]);
//! # Ok::<(), pinlane::Error>(())
//! ```

mod abi;
mod owned;
mod view;

pub use abi::{
    DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor,
};
pub use owned::{Managed, Owned};
pub use view::View;
