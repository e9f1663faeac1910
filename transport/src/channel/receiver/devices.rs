//! A receiver's settings for devices and streams.

use super::Receiver;
use crate::device::{Device, Stream};
use crate::error::Result;

impl Receiver {
    /// Why batches take the route that they do, with the cause of any fallback so far.
    pub fn route_reason(&self) -> String {
        self.devices.reason()
    }

    /// The stream on which the consumer uses device tensors; the legacy default stream at first. Each
    /// receive makes it wait for its batch's upload, without blocking the host.
    pub fn set_stream(&mut self, stream: Stream) {
        self.devices.stream = stream;
    }

    /// Promises that only this stream uses the pinned and device tensors that have been dropped.
    /// The receiver then never waits for another stream's work and never invalidates a graph
    /// capture on one. It implies [deferred clean-up](Self::set_deferred_cleanup).
    pub fn set_fence_stream(&mut self, stream: Option<Stream>) {
        if self.origin.is_here() {
            self.devices
                .configure(|cleanup| cleanup.fence_stream = stream);
        }
    }

    /// Makes it safe to drop the receiver and its tensors during a graph capture, on any thread.
    ///
    /// Blocks that would need a wait for the whole device then stay allocated, until another
    /// receiver's fence covers them or [`release_deferred`](crate::release_deferred) is called.
    pub fn set_deferred_cleanup(&mut self, on: bool) {
        if self.origin.is_here() {
            self.devices.configure(|cleanup| cleanup.defer = on);
        }
    }

    /// Promises that a tensor is dropped only once the device is done with it. The receiver then
    /// issues no fence, and frees device and pinned memory on other threads. Call it before
    /// [`set_pinning`](Self::set_pinning) or [`set_device`](Self::set_device).
    pub fn set_caller_fences(&mut self, on: bool) {
        if self.origin.is_here() {
            self.devices.configure(|cleanup| cleanup.caller_fences = on);
        }
    }

    /// Pins arenas for `device` from now on, as [`pin_memory`](crate::ReceiverOptions::pin_memory)
    /// does from the start. Workers that use the GPU can be forked between the bind and this call.
    pub fn set_pinning(&mut self, device: Device) -> Result<()> {
        self.origin.check()?;
        self.devices.pin_for(&device)
    }

    /// Delivers tensors on `device` from now on, as [`device`](crate::ReceiverOptions::device) does
    /// from the start. Workers that use the GPU can be forked between the bind and this call.
    pub fn set_device(&mut self, device: Device) -> Result<()> {
        self.origin.check()?;
        self.devices.deliver_on(&device)
    }

    /// As [`set_device`](Self::set_device), on the route [`Mapped`](crate::Route::Mapped).
    pub fn set_mapped(&mut self, device: Device) -> Result<()> {
        self.origin.check()?;
        self.devices.map_on(&device)
    }
}
