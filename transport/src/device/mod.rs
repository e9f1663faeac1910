//! Devices: their names, the probe, the choice of route, and the back ends.
//!
//! The rest of the crate uses [`Gpu`], which knows no vendor. A vendor's folder implements
//! [`runtime::Runtime`] and has one entry in [`VENDORS`].

mod backend;
mod background;
mod cuda;
mod facts;
mod fencer;
mod gpu;
mod memory;
mod name;
mod platform;
mod probe;
mod route;
mod runtime;
mod stream;

pub use backend::{Backend, Capabilities, Fence, HostRegion};
pub use facts::DeviceInfo;
pub use fencer::{Fencer, RelaxedCapture};
pub(crate) use gpu::{Gpu, OwnedStream};
pub(crate) use memory::{DeviceMemory, PinnedBuffer};
pub use name::Device;
pub use platform::Platform;
pub use probe::{Probe, device_count, probe};
pub use route::Route;
pub(crate) use runtime::Event;
pub use stream::Stream;

/// The built-in back ends, in the order in which the probe tries them.
const VENDORS: [&dyn runtime::Vendor; 1] = [&cuda::Cuda];
