//! Replies: batches for one named reader.

use super::lane::Role;
use super::owner::{Audience, Owner};
use super::{PublisherOptions, Subscriber, SubscriberOptions};
use crate::arena::{Tensor, TensorMut};
use crate::batch::{Layout, Value};
use crate::channel::{BatchMut, Interrupter, LaneId, Sender, Wait};
use crate::error::Result;
use crate::os::{self, Exposed};
use std::fmt;

fn replies_name(channel: &str) -> String {
    format!("{channel}.replies")
}

impl PublisherOptions {
    /// Binds a replier for the channel `name`; see [`Replier::bind`].
    pub fn bind_replier(&self, name: &str) -> Result<Replier> {
        let admits = |role| matches!(role, Role::Replies(_));
        Owner::bind(&replies_name(name), self, admits).map(Replier)
    }
}

impl SubscriberOptions {
    /// Subscribes to the replies for `sender`; see [`Sender::replies`].
    pub fn connect_replies(&self, sender: &Sender) -> Result<Subscriber> {
        let (channel, lane) = sender.address()?;
        // A receiver that is restarted gives the lane's number to another sender.
        let options = self.clone().reconnect(false);
        options.connect_as(&replies_name(channel), Role::Replies(lane.get()))
    }
}

impl Sender {
    /// Subscribes to what the channel's [`Replier`] sends to this lane. Call it before the first
    /// request, and again after a [reconnection](crate::SenderOptions::reconnect).
    pub fn replies(&self) -> Result<Subscriber> {
        SubscriberOptions::new().connect_replies(self)
    }
}

/// Answers the senders of a channel with batches.
///
/// ```
/// use pinlane::{Receiver, Replier, Sender};
///
/// # let name = &pinlane::unique_name();
/// let (mut receiver, mut replier) = (Receiver::bind(name)?, Replier::bind(name)?);
///
/// let mut sender = Sender::connect(name)?;
/// let mut replies = sender.replies()?;
/// sender.send("ping")?;
///
/// let request = receiver.recv()?;
/// let mut reply = replier.batch(request.lane())?;
/// reply.copy("scores", [2], &[0.25_f32, 0.75])?;
/// reply.send()?;
///
/// assert_eq!(replies.recv()?.tensor("scores")?.as_slice::<f32>()?, [0.25, 0.75]);
/// # Ok::<(), pinlane::Error>(())
/// ```
///
/// Each lane has its own limit on replies in flight. A call fails with
/// [`NotFound`](crate::ErrorKind::NotFound) if the lane's sender takes no replies or is gone. The
/// calls and the descriptor are otherwise a [`Publisher`](crate::Publisher)'s.
pub struct Replier(Owner);

impl Replier {
    /// Binds a replier beside the receiver of the channel `name`. It listens on `name.replies`.
    pub fn bind(name: &str) -> Result<Self> {
        PublisherOptions::new().bind_replier(name)
    }

    /// Waits until the lane has room for one more reply in flight.
    pub fn wait_for_room(&mut self, lane: LaneId, wait: impl Into<Wait>) -> Result<()> {
        self.0
            .wait_for_room(Audience::Lane(lane.get()), wait.into())
    }

    /// Starts a reply, once the lane has room for it.
    pub fn batch(&mut self, lane: LaneId) -> Result<BatchMut<'_>> {
        self.batch_within(lane, Wait::Forever)
    }

    /// Starts a reply whose every wait, up to and including its send, ends as `wait` says.
    pub fn batch_within(&mut self, lane: LaneId, wait: impl Into<Wait>) -> Result<BatchMut<'_>> {
        self.0.batch(Audience::Lane(lane.get()), wait.into())
    }

    /// Reserves a tensor, to be filled and then sent to any lane.
    pub fn reserve(&mut self, layout: Layout, wait: impl Into<Wait>) -> Result<TensorMut> {
        self.0.reserve(layout, wait.into())
    }

    /// Sends a value as one reply, once the lane has room for it.
    pub fn send(&mut self, lane: LaneId, value: impl Into<Value<TensorMut>>) -> Result<()> {
        self.send_within(lane, &mut value.into(), Wait::Forever)
    }

    /// As [`Sender::send_within`], to the lane's sender.
    pub fn send_within(
        &mut self,
        lane: LaneId,
        value: &mut Value<TensorMut>,
        wait: impl Into<Wait>,
    ) -> Result<()> {
        self.0.send(Audience::Lane(lane.get()), value, wait.into())
    }

    /// As [`Publisher::forward`](crate::Publisher::forward), to the lane's sender.
    pub fn forward(
        &mut self,
        lane: LaneId,
        value: &Value<Tensor>,
        wait: impl Into<Wait>,
    ) -> Result<()> {
        self.0
            .forward(Audience::Lane(lane.get()), value, wait.into())
    }

    /// As [`Publisher::freeze`](crate::Publisher::freeze).
    pub fn freeze(&mut self, tensor: TensorMut, wait: impl Into<Wait>) -> Result<Tensor> {
        self.0.pool.freeze(tensor, wait.into())
    }

    /// A handle that ends this replier's waits.
    pub fn interrupter(&self) -> Interrupter {
        self.0.pool.sender.interrupter()
    }

    /// The number of the descriptor (on Windows, the handle) that an event loop waits on.
    pub fn raw_descriptor(&self) -> i64 {
        self.pollable().raw()
    }

    fn pollable(&self) -> Exposed<'_> {
        self.0.pollable()
    }

    pub(crate) fn memory(&mut self) -> &mut Sender {
        &mut self.0.pool.sender
    }
}

os::impl_pollable!(Replier);

impl fmt::Debug for Replier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replier").finish_non_exhaustive()
    }
}
