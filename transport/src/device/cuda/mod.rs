//! All calls into NVIDIA's libraries, which are loaded at run time.

mod context;
mod driver;
mod event;
mod gpu;
mod library;
mod memory;
pub(super) mod nvml;
mod transfer;

pub(super) use driver::Driver;
pub(crate) use event::Event;
pub(crate) use gpu::Gpu;
pub(crate) use memory::{DeviceMemory, PinnedBuffer};
pub(crate) use transfer::OwnedStream;
