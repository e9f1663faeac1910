//! A receiver's options.

use crate::delivery::DeliveryOptions;
use crate::device::{Backend, Device, Route};
use crate::error::{Error, Result, bail};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

/// What a channel's host arenas are made of.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backing {
    /// Named shared memory, or a memfd where `/dev/shm` would fall below half free, is full, or is
    /// not the one that the sender sees.
    #[default]
    Auto,
    /// Named shared memory only.
    Shm,
    /// Memory with no name, which the size of `/dev/shm` does not limit.
    Memfd,
}

impl FromStr for Backing {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text {
            "auto" => Ok(Self::Auto),
            "shm" => Ok(Self::Shm),
            "memfd" => Ok(Self::Memfd),
            _ => bail!(
                InvalidInput,
                "{text:?} is not a backing: write auto, shm or memfd"
            ),
        }
    }
}

impl fmt::Display for Backing {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Shm => "shm",
            Self::Memfd => "memfd",
        })
    }
}

/// How to bind a [`Receiver`](crate::Receiver).
///
/// ```
/// # let name = &pinlane::unique_name();
/// let receiver = pinlane::ReceiverOptions::new()
///     .expected_lanes(4)
///     .memory_limit(2 << 30)
///     .bind(name)?;
/// # Ok::<(), pinlane::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ReceiverOptions {
    pub(super) in_flight: usize,
    pub(super) expected_lanes: Option<usize>,
    pub(super) memory_limit: Option<usize>,
    pub(super) backing: Backing,
    pub(super) idle_timeout: Duration,
    pub(super) interrupt_on_signal: bool,
    pub(super) spin: Option<Duration>,
    pub(crate) delivery: DeliveryOptions,
}

impl Default for ReceiverOptions {
    fn default() -> Self {
        Self {
            in_flight: 4,
            expected_lanes: None,
            memory_limit: None,
            backing: Backing::Auto,
            idle_timeout: Duration::from_secs(60),
            interrupt_on_signal: false,
            spin: None,
            delivery: DeliveryOptions {
                stall_timeout: Duration::from_secs(10),
                ..Default::default()
            },
        }
    }
}

impl ReceiverOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many batches each sender may have sent that have not been received; 4 by default.
    pub fn in_flight(mut self, batches: usize) -> Self {
        self.in_flight = batches;
        self
    }

    /// Ends the stream once this many lanes have ended and none is open. By default it never ends.
    pub fn expected_lanes(mut self, lanes: usize) -> Self {
        self.expected_lanes = Some(lanes);
        self
    }

    /// The most bytes in host arenas. At the limit senders wait.
    ///
    /// The limit holds if it has room for three of your largest batches, you hold one batch while
    /// you wait for the next, and no sender is stuck in the middle of a batch. Otherwise a batch
    /// without which you could not go on may pass it, for as long as you hold that batch. No batch
    /// starts while more than twice the limit is in use.
    ///
    /// A batch that you hold during a fork stays until that child ends, and takes the place of one
    /// that is made ahead. If you fork while senders are at work, leave room for it besides.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.memory_limit = Some(bytes);
        self
    }

    /// What host arenas are made of.
    pub fn backing(mut self, backing: Backing) -> Self {
        self.backing = backing;
        self
    }

    /// How long an unused arena is kept; 60 seconds by default. One that other batches keep passing
    /// over goes sooner.
    pub fn idle_timeout(mut self, time: Duration) -> Self {
        self.idle_timeout = time;
        self
    }

    /// How long a sender waits at a limit that the consumer's own holdings have used up, before it
    /// gets [`OutOfMemory`](crate::ErrorKind::OutOfMemory); 10 seconds by default.
    pub fn stall_timeout(mut self, time: Duration) -> Self {
        self.delivery.stall_timeout = time;
        self
    }

    /// Whether a wait ends with [`Interrupted`](crate::ErrorKind::Interrupted) when a signal handler
    /// runs on its thread. Off by default.
    pub fn interrupt_on_signal(mut self, on: bool) -> Self {
        self.interrupt_on_signal = on;
        self
    }

    /// Spins for this long before each sleep. By default a wait spins for 25 microseconds at most,
    /// and adapts to the waits before it. A longer spin lowers latency, and keeps a core busy.
    pub fn spin(mut self, time: Duration) -> Self {
        self.spin = Some(time);
        self
    }

    /// Registers host arenas as pinned memory. With no accelerator, batches take the route `shared`.
    pub fn pin_memory(mut self, on: bool) -> Self {
        self.delivery.pin_memory = on;
        self
    }

    /// The device to pin for; by default the one given to [`device`](Self::device), or `cuda:0`.
    pub fn pin_device(mut self, device: Device) -> Self {
        self.delivery.pin_device = Some(device);
        self
    }

    /// Delivers every tensor on this device. By default each arrives where its sender made it.
    pub fn device(mut self, device: Device) -> Self {
        self.delivery.device = Some(device);
        self
    }

    /// The most bytes in device arenas.
    pub fn device_memory_limit(mut self, bytes: usize) -> Self {
        self.delivery.device_memory_limit = Some(bytes);
        self
    }

    /// Forces a route, as `PINLANE_ROUTE` does. One that cannot work is an error.
    pub fn route(mut self, route: Route) -> Self {
        self.delivery.route = Some(route);
        self
    }

    /// Offers a back end, which a [`pin_device`](Self::pin_device) of its name selects.
    pub fn backend(mut self, backend: Arc<dyn Backend>) -> Self {
        self.delivery.backends.0.push(backend);
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        for (name, value) in [
            ("in_flight", Some(self.in_flight)),
            ("memory_limit", self.memory_limit),
            ("device_memory_limit", self.delivery.device_memory_limit),
        ] {
            if value == Some(0) {
                bail!(InvalidInput, "{name} is 0, and must be at least 1");
            }
        }
        Ok(())
    }
}
