//! A sender's options, and the wait for its receiver.

use super::connection::Connection;
use crate::channel::lane::protocol::MAX_LABEL;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::os::{self, Link};
use crate::wait::{Wait, Waiter, sooner};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// A wait that has not begun, so that options can be kept and used again.
#[derive(Clone)]
struct Timeout(Arc<dyn Fn() -> Wait + Send + Sync>);

impl fmt::Debug for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0().remaining().fmt(f)
    }
}

/// How to connect a [`Sender`](crate::Sender).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SenderOptions {
    timeout: Option<Timeout>,
    label: String,
    interrupt_on_signal: bool,
    must_be_bound: bool,
    reconnects: bool,
    spin: Option<Duration>,
}

impl SenderOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long `connect` waits for a receiver to bind the name; 30 seconds by default. A `Duration`
    /// counts from each `connect`. A receiver that has bound the name gets 100 ms to answer, however
    /// short this is.
    pub fn timeout(mut self, wait: impl Into<Wait> + Copy + Send + Sync + 'static) -> Self {
        self.timeout = Some(Timeout(Arc::new(move || wait.into())));
        self
    }

    /// A name for the lane, of at most 1024 bytes, which the receiver sees and quotes in errors.
    pub fn label(mut self, label: impl Into<String>) -> Self {
        self.label = label.into();
        self
    }

    /// Whether a wait ends with [`Interrupted`](ErrorKind::Interrupted) when a signal handler runs on
    /// its thread. Off by default.
    pub fn interrupt_on_signal(mut self, on: bool) -> Self {
        self.interrupt_on_signal = on;
        self
    }

    /// If off, `connect` fails with `NotFound` when nobody has bound the name. On by default.
    pub fn wait_for_bind(mut self, on: bool) -> Self {
        self.must_be_bound = !on;
        self
    }

    /// Makes a batch, a reservation or a send wait for the next receiver of the name, once this one
    /// has closed or died. Batches that it had not received are lost. The descriptor then changes, so
    /// ask for it after each call. Off by default.
    pub fn reconnect(mut self, on: bool) -> Self {
        self.reconnects = on;
        self
    }

    /// Spins for this long before each sleep. By default a wait spins for 25 microseconds at most,
    /// and adapts to the waits before it. A longer spin lowers latency, and keeps a core busy.
    pub fn spin(mut self, time: Duration) -> Self {
        self.spin = Some(time);
        self
    }

    pub(crate) fn reconnects_after(&self, error: &Error) -> bool {
        self.reconnects && matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerDied)
    }

    pub(crate) fn waiter(&self) -> Result<Waiter> {
        Waiter::new(self.interrupt_on_signal, self.spin)
    }

    pub(crate) fn connect_wait(&self) -> Wait {
        (self.timeout.as_ref()).map_or_else(|| DEFAULT_TIMEOUT.into(), |it| it.0())
    }

    pub(super) fn open(&self, name: &str, wait: Wait, waiter: &Waiter) -> Result<Connection> {
        if self.label.len() > MAX_LABEL {
            bail!(
                InvalidInput,
                "a label has {} bytes, and the limit is {MAX_LABEL}",
                self.label.len()
            );
        }
        self.dial(name, "receiver", wait, waiter, |link| {
            Connection::open(link, &self.label, wait, waiter)
        })
    }

    /// Waits for a `peer` to bind `name`. `greet` yields none if that closes the link instead.
    pub(crate) fn dial<T>(
        &self,
        name: &str,
        peer: &str,
        wait: Wait,
        waiter: &Waiter,
        greet: impl Fn(Link) -> Result<Option<T>>,
    ) -> Result<T> {
        let mut pause = Duration::from_millis(1);
        loop {
            let has_time = || wait.remaining() != Some(Duration::ZERO);
            let link = match Link::connect(name) {
                Err(error) if error.kind() == ErrorKind::Timeout && has_time() => continue,
                link => link?,
            };
            // A receiver that closes in the middle of the handshake may have a successor.
            if let Some(link) = link
                && let Some(connection) = greet(link).map_err(|error| {
                    error.context(format_args!("connecting to channel {name:?}"))
                })?
            {
                return Ok(connection);
            }
            if self.must_be_bound {
                bail!(NotFound, "no {peer} has bound channel {name:?}");
            }
            if !has_time() {
                bail!(Timeout, "no {peer} bound channel {name:?} in time");
            }
            let timeout = sooner(wait.remaining(), Some(pause));
            let bell = waiter.bell();
            waiter.check_interrupt(os::wait_any(&[bell.source()], timeout, |_| bell.clear())?)?;
            pause = (2 * pause).min(Duration::from_millis(20));
        }
    }
}
