//! The options of a receiver that a subscriber has too. `ReceiverOptions` describes each.

use crate::device::{Backend, Device, Route};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

#[derive(Clone, Debug, Default)]
pub struct DeliveryOptions {
    pub pin_memory: bool,
    pub pin_device: Option<Device>,
    pub device: Option<Device>,
    pub device_memory_limit: Option<usize>,
    pub stall_timeout: Duration,
    pub route: Option<Route>,
    pub backends: Backends,
}

/// The back ends besides CUDA.
#[derive(Clone, Default)]
pub struct Backends(pub Vec<Arc<dyn Backend>>);

impl fmt::Debug for Backends {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list()
            .entries(self.0.iter().map(|backend| backend.name()))
            .finish()
    }
}
