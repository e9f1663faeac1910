//! Devices: their names, the probe, the choice of route, and the back ends that pin and fence.

mod backend;
mod cuda;
mod facts;
mod name;
mod platform;
mod probe;
mod route;
mod stream;

pub use backend::{Backend, Capabilities, Fence, HostRegion};
pub(crate) use cuda::{DeviceMemory, Event, Gpu, OwnedStream, PinnedBuffer};
pub use facts::DeviceInfo;
pub use name::Device;
pub use platform::Platform;
pub use probe::{Probe, device_count, probe};
pub use route::Route;
pub use stream::Stream;
