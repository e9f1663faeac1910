//! Shared-memory tensor transport.

mod arena;
mod batch;
mod device;
#[doc(hidden)]
pub mod dlpack;
mod error;
mod os;

pub use arena::Strided;
#[doc(hidden)]
pub use arena::copy_bytes;
pub use batch::{
    Bool, Complex, DType, Element, F8E3M4, F8E4M3, F8E4M3B11Fnuz, F8E4M3Fn, F8E4M3Fnuz, F8E5M2,
    F8E5M2Fnuz, F8E8M0Fnu, Layout, Leaf, Map, MapIntoIter, Ragged, RaggedKind, Value, limits,
};
pub use device::{
    Backend, Capabilities, Device, DeviceInfo, Fence, HostRegion, Platform, Probe, Route, Stream,
    device_count, probe,
};
pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use os::process;
