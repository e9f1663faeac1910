//! A subscriber's settings for devices and streams, which are a receiver's.

use super::Subscriber;
use crate::arena::Cleanup;
#[cfg(doc)]
use crate::channel::Receiver;
use crate::delivery::Devices;
use crate::device::{Device, Stream};
use crate::error::Result;

impl Subscriber {
    /// As [`Receiver::route_reason`].
    pub fn route_reason(&self) -> String {
        self.devices.reason()
    }

    /// As [`Receiver::set_stream`].
    pub fn set_stream(&mut self, stream: Stream) {
        self.devices.stream = stream;
    }

    /// As [`Receiver::set_fence_stream`].
    pub fn set_fence_stream(&mut self, stream: Option<Stream>) {
        self.configure(|cleanup| cleanup.fence_stream = stream);
    }

    /// As [`Receiver::set_deferred_cleanup`].
    pub fn set_deferred_cleanup(&mut self, on: bool) {
        self.configure(|cleanup| cleanup.defer = on);
    }

    /// As [`Receiver::set_caller_fences`].
    pub fn set_caller_fences(&mut self, on: bool) {
        self.configure(|cleanup| cleanup.caller_fences = on);
    }

    /// As [`Receiver::set_pinning`].
    pub fn set_pinning(&mut self, device: Device) -> Result<()> {
        self.own_devices()?.pin_for(&device)
    }

    /// As [`Receiver::set_device`].
    pub fn set_device(&mut self, device: Device) -> Result<()> {
        self.own_devices()?.deliver_on(&device)
    }

    /// As [`Receiver::set_mapped`].
    pub fn set_mapped(&mut self, device: Device) -> Result<()> {
        self.own_devices()?.map_on(&device)
    }

    fn own_devices(&mut self) -> Result<&mut Devices> {
        self.origin.check().map(|()| &mut self.devices)
    }

    fn configure(&mut self, change: impl FnOnce(&mut Cleanup)) {
        if let Ok(devices) = self.own_devices() {
            devices.configure(change);
        }
    }
}
