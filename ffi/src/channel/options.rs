//! A receiver's options.

use std::ffi::c_char;
use std::time::Duration;

use pinlane::{Backing, Device, ReceiverOptions, Result};

use crate::boundary::{fault, optional_text, set, unless_zero, versioned};
use crate::device::{pinlane_backend, pinlane_route, route_of};
use crate::status::pinlane_bool;

/// What a channel's host arenas are made of.
pub type pinlane_backing = i32;
/// Named shared memory, or a memfd where /dev/shm is short of room or is not shared.
pub const PINLANE_BACKING_AUTO: pinlane_backing = 0;
/// Named shared memory only.
pub const PINLANE_BACKING_SHM: pinlane_backing = 1;
/// Memory with no name, which the size of /dev/shm does not limit.
pub const PINLANE_BACKING_MEMFD: pinlane_backing = 2;

pub(crate) fn backing_of(code: pinlane_backing) -> Result<Backing> {
    match code {
        PINLANE_BACKING_AUTO => Ok(Backing::Auto),
        PINLANE_BACKING_SHM => Ok(Backing::Shm),
        PINLANE_BACKING_MEMFD => Ok(Backing::Memfd),
        _ => Err(fault!(InvalidInput, "{code} is not a pinlane_backing")),
    }
}

/// A later version may give such a field a meaning, which this one must not ignore.
pub(crate) fn check_reserved(value: i32) -> Result<()> {
    match value {
        0 => Ok(()),
        _ => Err(fault!(Unsupported, "`reserved` is {value}, and must be 0")),
    }
}

/// How to bind a receiver.
#[repr(C)]
pub struct pinlane_receiver_options {
    /// The size of this struct.
    pub size: usize,
    /// How many batches each sender may have sent that have not been received; 4 by default.
    pub in_flight: usize,
    /// Ends the stream once this many lanes have ended and none is open. By default it never ends.
    pub expected_lanes: usize,
    /// The most bytes in host arenas. At the limit senders wait.
    pub memory_limit: usize,
    /// The most bytes in device arenas.
    pub device_memory_limit: usize,
    /// How long an unused arena is kept; 60 seconds by default.
    pub idle_timeout_ns: u64,
    /// How long a sender waits at a limit that the consumer's own holdings have used up, before it
    /// gets PINLANE_OUT_OF_MEMORY; 10 seconds by default.
    pub stall_timeout_ns: u64,
    /// Delivers every tensor on this device, such as "cuda:0". By default each arrives where its
    /// sender made it.
    pub device: *const c_char,
    /// The device to pin for; by default `device`, or "cuda:0".
    pub pin_device: *const c_char,
    /// A back end besides CUDA, which a `pin_device` of its name selects. The receiver shares it.
    pub backend: *const pinlane_backend,
    /// Registers host arenas as pinned memory. With no accelerator, batches are merely shared.
    pub pin_memory: pinlane_bool,
    /// Forces a route. One that cannot work is an error.
    pub route: pinlane_route,
    /// What host arenas are made of.
    pub backing: pinlane_backing,
    /// Ends a wait with PINLANE_INTERRUPTED when a signal handler runs on its thread.
    pub interrupt_on_signal: pinlane_bool,
}
versioned!(pinlane_receiver_options, interrupt_on_signal);

impl pinlane_receiver_options {
    /// # Safety
    /// The pointers are null or as the header describes them.
    pub(crate) unsafe fn resolve(&self) -> Result<ReceiverOptions> {
        // SAFETY: the caller's promise.
        let (device, pin_device, backend) = unsafe {
            (
                optional_text("device", self.device)?,
                optional_text("pin_device", self.pin_device)?,
                self.backend.as_ref(),
            )
        };
        let parse = |name: Option<&str>| name.map(str::parse::<Device>).transpose();
        let time = |nanoseconds| unless_zero(nanoseconds).map(Duration::from_nanos);
        let mut options = ReceiverOptions::new()
            .backing(backing_of(self.backing)?)
            .pin_memory(self.pin_memory != 0)
            .interrupt_on_signal(self.interrupt_on_signal != 0);
        set!(options {
            in_flight: unless_zero(self.in_flight),
            expected_lanes: unless_zero(self.expected_lanes),
            memory_limit: unless_zero(self.memory_limit),
            device_memory_limit: unless_zero(self.device_memory_limit),
            idle_timeout: time(self.idle_timeout_ns),
            stall_timeout: time(self.stall_timeout_ns),
            device: parse(device)?,
            pin_device: parse(pin_device)?,
            backend: backend.map(|backend| backend.0.clone()),
            route: route_of(self.route)?,
        });
        Ok(options)
    }
}
