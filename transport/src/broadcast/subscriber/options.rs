//! A subscriber's options.

use super::Subscriber;
use crate::broadcast::lane::Role;
use crate::channel::{ReceiverOptions, SenderOptions, Wait};
use crate::error::Result;
use std::time::Duration;

/// How to connect a [`Subscriber`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SubscriberOptions {
    is_latest: bool,
    pub(super) link: SenderOptions,
    pub(super) delivery: ReceiverOptions,
}

impl SubscriberOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes each receive give the newest batch that this subscriber has not had, even one that was
    /// sent before it joined. It skips the others, and never holds the publisher up.
    pub fn latest(mut self, on: bool) -> Self {
        self.is_latest = on;
        self
    }

    /// How long `connect` waits for a publisher to bind the name; 30 seconds by default.
    pub fn timeout(mut self, wait: impl Into<Wait> + Copy + Send + Sync + 'static) -> Self {
        self.link = self.link.timeout(wait);
        self
    }

    /// If off, `connect` fails with `NotFound` when nobody has bound the name. On by default.
    pub fn wait_for_bind(mut self, on: bool) -> Self {
        self.link = self.link.wait_for_bind(on);
        self
    }

    /// Makes a receive wait for the next publisher of the name, once this one has closed or died and
    /// its batches have been received. The descriptor then changes, so ask for it after each receive.
    pub fn reconnect(mut self, on: bool) -> Self {
        self.link = self.link.reconnect(on);
        self
    }

    /// As [`SenderOptions::interrupt_on_signal`].
    pub fn interrupt_on_signal(mut self, on: bool) -> Self {
        self.link = self.link.interrupt_on_signal(on);
        self
    }

    /// As [`SenderOptions::spin`].
    pub fn spin(mut self, time: Duration) -> Self {
        self.link = self.link.spin(time);
        self
    }

    /// Pins or uploads batches as a receiver with these options does. Its options for lanes and for
    /// host memory have no effect, since the publisher has the pool.
    pub fn delivery(mut self, options: ReceiverOptions) -> Self {
        self.delivery = options;
        self
    }

    /// Subscribes to the publisher of `name`.
    pub fn connect(&self, name: &str) -> Result<Subscriber> {
        self.connect_as(
            name,
            if self.is_latest {
                Role::Latest
            } else {
                Role::Every
            },
        )
    }
}
