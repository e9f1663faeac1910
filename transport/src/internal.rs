//! What pinlane's own crates need beyond the public API. Any release may change it, which is why
//! those crates depend on one exact version of this one.
//!
//! A type or function is re-exported here and nowhere else. A method of a public type stays
//! `pub(crate)`, and gets a function here that calls it.

// Processes, and batches in ordinary memory.

pub use crate::arena::Heap;
pub use crate::os::process;

// Values and dtypes.

// Tensors and devices.

// Channels and errors.

pub use crate::channel::ReceiverWatch;
