//! What a GPU vendor's folder implements: thin calls into its driver, with no policy.

use std::ffi::c_void;
use std::sync::Arc;

use super::{DeviceInfo, Fence, HostRegion, Platform, Stream};
use crate::Result;

/// A vendor's driver, before any device is open.
pub(super) trait Vendor {
    /// The part of a device string before the colon.
    fn kind(&self) -> &'static str;

    /// The driver's version, if it loads.
    fn version(&self) -> Option<String>;

    /// Lists the devices without initialising the driver.
    fn survey(&self, platform: Platform) -> Survey;

    /// Lists the devices as the driver reports them, which may also correct the platform.
    fn survey_with_driver(&self, platform: &mut Platform) -> Result<Vec<DeviceInfo>>;

    /// This process's number for a device.
    fn index_of(&self, uuid: &[u8; 16]) -> Result<u32>;

    /// `NotFound` or `Unsupported` if the device cannot be had.
    fn open(&self, index: u32) -> Result<Box<dyn Runtime>>;
}

/// The devices found, or why none were.
pub(super) enum Survey {
    Devices(Vec<DeviceInfo>),
    Absent(String),
    Unknown(String),
}

/// A copy's target and source.
#[derive(Clone, Copy)]
pub(super) enum Transfer {
    Upload(u64, *const u8),
    Download(*mut u8, u64),
    OnDevice(u64, u64),
}

/// One open device. No call changes the thread's current device, and in a forked child all fail.
///
/// Only [`fence_all`](Self::fence_all) and [`synchronize_all`](Self::synchronize_all) may
/// invalidate a graph capture on a stream that they were not given.
pub(super) trait Runtime: Send + Sync {
    fn info(&self) -> &DeviceInfo;
    fn uuid(&self) -> [u8; 16];

    fn alloc(&self, len: usize) -> Result<u64>;
    /// # Safety
    /// `address` came from [`alloc`](Self::alloc), and is not used again.
    unsafe fn free(&self, address: u64) -> Result<()>;
    /// The free bytes and the total.
    fn memory_info(&self) -> Result<(usize, usize)>;

    /// Host memory that is pinned for every device.
    fn alloc_host(&self, len: usize) -> Result<*mut u8>;
    /// # Safety
    /// `start` came from [`alloc_host`](Self::alloc_host), and is not used again.
    unsafe fn free_host(&self, start: *mut u8) -> Result<()>;
    /// Pins existing memory for every device.
    fn register(&self, region: HostRegion) -> Result<()>;
    fn unregister(&self, region: HostRegion) -> Result<()>;
    /// The address at which kernels see a registered byte.
    fn mapped_address(&self, host: *mut u8) -> Result<u64>;

    /// A handle with which another process opens an allocation.
    fn export(&self, address: u64) -> Result<[u8; 64]>;
    fn import(&self, handle: &[u8; 64]) -> Result<u64>;
    /// # Safety
    /// `address` came from [`import`](Self::import), and is not used again.
    unsafe fn close_import(&self, address: u64) -> Result<()>;

    /// A stream that is not ordered with the default one.
    fn create_stream(&self) -> Result<Stream>;
    /// # Safety
    /// `stream` came from [`create_stream`](Self::create_stream), and is not used again.
    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()>;
    /// Whether work given to the stream would go into a graph, or invalidate one.
    fn is_capturing(&self, stream: Stream) -> Result<bool>;
    fn synchronize(&self, stream: Stream) -> Result<()>;
    /// Queues a copy.
    ///
    /// # Safety
    /// The host's side of it stays valid for `len` bytes until the copy has run.
    unsafe fn copy(&self, transfer: Transfer, len: usize, stream: Stream) -> Result<()>;

    /// Marks the work queued on a stream of any of this vendor's devices.
    fn record(&self, stream: Stream) -> Result<Arc<Event>>;
    /// Puts later work on `stream` after an event of this vendor's.
    fn wait_event(&self, stream: Stream, event: &Event) -> Result<()>;
    /// Marks all work on every device in use, without waiting for it.
    fn fence_all(&self) -> Result<Box<dyn Fence>>;
    /// Waits for all work on every device in use.
    fn synchronize_all(&self) -> Result<()>;
    /// Keeps this thread's calls from invalidating others' captures, until the result is called.
    fn relax_capture(&self) -> Result<Box<dyn FnOnce()>>;
}

/// A mark in one stream's work. Dropping it does not wait.
pub(crate) type Event = dyn VendorEvent;

pub(crate) trait VendorEvent: Fence + Sync {
    fn as_raw(&self) -> *mut c_void;
}

impl Fence for Arc<Event> {
    fn has_passed(&self) -> Result<bool> {
        (**self).has_passed()
    }

    fn wait(&self) -> Result<()> {
        (**self).wait()
    }
}
