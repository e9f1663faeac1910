//! A sender's options, and the handshake.

use super::Sender;
use super::line::Line;
use crate::channel::lane::SharedPage;
use crate::channel::lane::protocol::{self, FrameReader, Hello, MAX_LABEL, Terms, Welcome};
use crate::channel::wait::{Wait, Waiter, sooner};
use crate::error::{Error, ErrorKind, Result, bail, error};
use crate::os::{self, Bell, Handle, Link, Received};
use crate::step::Step;
use std::collections::VecDeque;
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

/// How to connect a [`Sender`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct SenderOptions {
    timeout: Option<Timeout>,
    label: String,
    interrupt_on_signal: bool,
    must_be_bound: bool,
    spin: Option<Duration>,
}

impl SenderOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How long `connect` waits for a receiver to bind the name; 30 seconds by default. A `Duration`
    /// counts from each `connect`.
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

    /// If off, `connect` fails with `NotFound` when nobody has bound the name.
    #[doc(hidden)]
    pub fn wait_for_bind(mut self, on: bool) -> Self {
        self.must_be_bound = !on;
        self
    }

    /// Spins for this long before each sleep, in place of the adaptive spin. For benchmarks.
    #[doc(hidden)]
    pub fn spin(mut self, time: Duration) -> Self {
        self.spin = Some(time);
        self
    }

    /// Connects to the channel `name`.
    pub fn connect(&self, name: &str) -> Result<Sender> {
        if self.label.len() > MAX_LABEL {
            bail!(
                InvalidInput,
                "a label has {} bytes, and the limit is {MAX_LABEL}",
                self.label.len()
            );
        }
        let wait = (self.timeout.as_ref()).map_or_else(|| DEFAULT_TIMEOUT.into(), |it| it.0());
        let waiter = Waiter::new(self.interrupt_on_signal, self.spin)?;
        let mut pause = Duration::from_millis(1);
        loop {
            let has_time = || wait.remaining() != Some(Duration::ZERO);
            let link = match Link::connect(name) {
                Err(error) if error.kind() == ErrorKind::Timeout && has_time() => continue,
                link => link?,
            };
            // A receiver that closes in the middle of the handshake may have a successor.
            if let Some(link) = link
                && let Some((terms, page, bell)) =
                    self.shake_hands(&link, wait, &waiter).map_err(|error| {
                        error.context(format_args!("connecting to channel {name:?}"))
                    })?
            {
                return Ok(Sender::new(Line::new(link, page, bell, terms), waiter));
            }
            if self.must_be_bound {
                bail!(NotFound, "no receiver has bound channel {name:?}");
            }
            if !has_time() {
                bail!(Timeout, "no receiver bound channel {name:?} in time");
            }
            let timeout = sooner(wait.remaining(), Some(pause));
            waiter.check_interrupt(os::wait_any(&[waiter.bell().source()], timeout, |_| {})?)?;
            pause = (2 * pause).min(Duration::from_millis(20));
        }
    }

    fn shake_hands(
        &self,
        link: &Link,
        wait: Wait,
        waiter: &Waiter,
    ) -> Result<Option<(Terms, SharedPage, Bell)>> {
        link.peer()?;
        Step::Connected.reached();
        let hello = Hello {
            process: os::process_token()?,
            label: self.label.clone(),
        };
        match link.send(
            &[protocol::preamble(), protocol::frame(&hello)].concat(),
            &[],
        ) {
            // The receiver may have left a refusal before it closed.
            Err(error) if error.kind() != ErrorKind::PeerDied => return Err(error),
            _ => {}
        }
        Step::Greeted.reached();
        // An answer always takes a moment, so even a caller that will not wait for a bind gets one.
        let wait = match wait.remaining() {
            Some(left) if left < Duration::from_secs(1) => Duration::from_secs(1).into(),
            _ => wait,
        };
        let (mut reader, mut handles) = (FrameReader::default(), VecDeque::new());
        let terms = loop {
            if let Some(welcome) = reader.next::<Welcome>()? {
                break welcome.map_err(Error::from)?;
            }
            let mut bytes = [0; 512];
            match link.receive(&mut bytes, &mut handles) {
                Received::Bytes(len) => reader.feed(&bytes[..len]),
                Received::Closed => return Ok(None),
                Received::Nothing if wait.remaining() == Some(Duration::ZERO) => {
                    bail!(Timeout, "the receiver did not answer in time")
                }
                Received::Nothing => {
                    waiter.check_interrupt(os::wait_any(
                        &[link.source()],
                        wait.remaining(),
                        |_| {},
                    )?)?;
                }
            }
        };
        let page = SharedPage::open(next_handle(&mut handles)?)?;
        Ok(Some((
            terms,
            page,
            Bell::from_handle(next_handle(&mut handles)?),
        )))
    }
}

pub(super) fn next_handle(handles: &mut VecDeque<Result<Handle>>) -> Result<Handle> {
    let missing = || Err(error!(Protocol, "the receiver did not send a descriptor"));
    handles.pop_front().unwrap_or_else(missing)
}
