//! The writing end of a broadcast.

use super::lane::Role;
use super::owner::{Audience, Owner};
use crate::arena::{Tensor, TensorMut};
use crate::batch::{Layout, Value};
use crate::channel::{
    Backing, BatchMut, Interrupter, ReceiverOptions, Sender, SenderOptions, Stats, Wait,
};
use crate::error::{Result, bail};
use crate::os::{self, Exposed};
use std::fmt;

/// How to bind a [`Publisher`] or a [`Replier`](crate::Replier).
#[derive(Clone, Debug)]
#[must_use]
pub struct PublisherOptions {
    pub(super) in_flight: usize,
    pub(super) keeps_latest: bool,
    pub(super) pool: ReceiverOptions,
    pub(super) sender: SenderOptions,
}

impl Default for PublisherOptions {
    fn default() -> Self {
        Self {
            in_flight: 4,
            keeps_latest: true,
            pool: ReceiverOptions::new(),
            sender: SenderOptions::new(),
        }
    }
}

impl PublisherOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many batches a subscriber may have been sent and not have received; 4 by default.
    pub fn in_flight(mut self, batches: usize) -> Self {
        self.in_flight = batches;
        self
    }

    /// Whether the newest batch is kept for a [`latest`](crate::SubscriberOptions::latest)
    /// subscriber that joins later. On by default. If off, a lone subscriber may write to its batches.
    pub fn keep_latest(mut self, on: bool) -> Self {
        self.keeps_latest = on;
        self
    }

    /// The most bytes in arenas. Batches in flight, those that subscribers hold and the newest all
    /// count. At the limit a reservation waits, and fails once nothing has come free for 10 seconds.
    pub fn memory_limit(mut self, bytes: usize) -> Self {
        self.pool = self.pool.memory_limit(bytes);
        self
    }

    /// What arenas are made of.
    pub fn backing(mut self, backing: Backing) -> Self {
        self.pool = self.pool.backing(backing);
        self
    }

    /// As [`SenderOptions::interrupt_on_signal`].
    pub fn interrupt_on_signal(mut self, on: bool) -> Self {
        self.sender = self.sender.interrupt_on_signal(on);
        self
    }

    /// As [`SenderOptions::spin`].
    pub fn spin(mut self, time: std::time::Duration) -> Self {
        self.sender = self.sender.spin(time);
        self
    }

    /// Binds `name` for subscribers.
    pub fn bind(&self, name: &str) -> Result<Publisher> {
        let owner = Owner::bind(name, self, |role| {
            matches!(role, Role::Every | Role::Latest)
        })?;
        let name = name.to_owned();
        Ok(Publisher { owner, name })
    }
}

/// Writes each batch once, for any number of [`Subscriber`](crate::Subscriber)s to read.
///
/// ```
/// use pinlane::{Publisher, Subscriber};
///
/// # let name = &pinlane::unique_name();
/// let mut publisher = Publisher::bind(name)?;
/// let mut subscribers = [Subscriber::connect(name)?, Subscriber::connect(name)?];
///
/// let mut batch = publisher.batch()?;
/// batch.tensor::<u8>("frame", [480, 640, 3])?.fill(7);
/// batch.send()?;
///
/// for subscriber in &mut subscribers {
///     assert_eq!(subscriber.recv()?.tensor("frame")?.as_slice::<u8>()?[0], 7);
/// }
/// # Ok::<(), pinlane::Error>(())
/// ```
///
/// The slowest subscriber sets the pace, and with none a send succeeds at once. Dropping the
/// publisher ends the stream; what was sent still arrives.
///
/// For an event loop it has a descriptor, which is readable when a call that gave up waiting for
/// subscribers, or for room in flight, is worth repeating.
pub struct Publisher {
    owner: Owner,
    name: String,
}

impl Publisher {
    /// Binds `name` for subscribers. Names are as for [`Receiver::bind`](crate::Receiver::bind), and
    /// [`PublisherOptions`] has the choices.
    pub fn bind(name: &str) -> Result<Self> {
        PublisherOptions::new().bind(name)
    }

    /// The name that it has bound.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// How many subscribers there are.
    pub fn subscribers(&self) -> usize {
        self.owner.readers()
    }

    /// Waits until there are at least `count` subscribers.
    pub fn wait_for_subscribers(&mut self, count: usize, wait: impl Into<Wait>) -> Result<()> {
        if !(self.owner).wait_until(wait.into(), |it| Ok(it.present().count() >= count))? {
            let (name, joined) = (&self.name, self.subscribers());
            bail!(
                Timeout,
                "{joined} of {count} subscribers joined {name:?} in time"
            );
        }
        Ok(())
    }

    /// Waits until every subscriber has room for one more batch in flight.
    pub fn wait_for_room(&mut self, wait: impl Into<Wait>) -> Result<()> {
        self.owner.wait_for_room(Audience::All, wait.into())
    }

    /// Starts a batch, once every subscriber has room for it.
    pub fn batch(&mut self) -> Result<BatchMut<'_>> {
        self.batch_within(Wait::Forever)
    }

    /// Starts a batch whose every wait, up to and including its send, ends as `wait` says.
    pub fn batch_within(&mut self, wait: impl Into<Wait>) -> Result<BatchMut<'_>> {
        self.owner.batch(Audience::All, wait.into())
    }

    /// Reserves a tensor, to be filled and then sent as part of any value.
    pub fn reserve(&mut self, layout: Layout, wait: impl Into<Wait>) -> Result<TensorMut> {
        self.owner.reserve(layout, wait.into())
    }

    /// Sends a value as one batch, once every subscriber has room for it.
    pub fn send(&mut self, value: impl Into<Value<TensorMut>>) -> Result<()> {
        self.send_within(&mut value.into(), Wait::Forever)
    }

    /// As [`Sender::send_within`], to every subscriber.
    pub fn send_within(
        &mut self,
        value: &mut Value<TensorMut>,
        wait: impl Into<Wait>,
    ) -> Result<()> {
        self.owner.send(Audience::All, value, wait.into())
    }

    /// Publishes received tensors: a whole batch, a part of it, or parts of several.
    ///
    /// Host tensors from a [`Receiver`](crate::Receiver) or from [`freeze`](Self::freeze) are not
    /// copied, so do not write to them afterwards. All others are copied once.
    pub fn forward(&mut self, value: &Value<Tensor>, wait: impl Into<Wait>) -> Result<()> {
        self.owner.forward(Audience::All, value, wait.into())
    }

    /// Finishes a reserved tensor, so that it can be forwarded beside received ones, or many times.
    pub fn freeze(&mut self, tensor: TensorMut, wait: impl Into<Wait>) -> Result<Tensor> {
        self.owner.pool.freeze(tensor, wait.into())
    }

    /// A handle that ends this publisher's waits.
    pub fn interrupter(&self) -> Interrupter {
        self.owner.pool.sender.interrupter()
    }

    /// The counters of the memory that it writes. Forwarded blocks count where they were received.
    pub fn stats(&self) -> Stats {
        self.owner.pool.stats()
    }

    /// The number of the descriptor (on Windows, the handle) that an event loop waits on.
    pub fn raw_descriptor(&self) -> i64 {
        self.pollable().raw()
    }

    fn pollable(&self) -> Exposed<'_> {
        self.owner.pollable()
    }

    pub(crate) fn memory(&mut self) -> &mut Sender {
        &mut self.owner.pool.sender
    }
}

os::impl_pollable!(Publisher);

impl fmt::Debug for Publisher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Publisher").field(&self.name).finish()
    }
}
