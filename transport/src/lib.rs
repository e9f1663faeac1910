//! Shared-memory tensor transport.

mod device;
mod error;
mod os;

pub use device::{
    Backend, Capabilities, Device, DeviceInfo, Fence, HostRegion, Platform, Probe, Route, Stream,
    device_count, probe,
};
pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use os::process;
