//! The sending end of a lane.

mod asking;
mod batch_mut;
mod connection;
mod descriptor;
mod devices;
mod forward;
mod import;
mod loans;
mod options;
mod post;
mod reconnect;
#[cfg(pinlane_faults)]
mod sabotage;
mod waiting;

pub use batch_mut::BatchMut;
pub(crate) use batch_mut::Outlet;
pub use options::SenderOptions;

use self::descriptor::{Descriptor, Operation};
use super::lane::protocol::{Ask, Class};
use crate::arena::{Block, Made, TensorMut};
use crate::batch::{Layout, Map, Value};
use crate::error::{ErrorKind, Result, error};
use crate::os::{self, Exposed, Link, Origin};
use crate::step::Step;
use crate::wait::{Interrupter, Wait, Waiter};
use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

/// Writes batches into arenas that its receiver lends it.
///
/// Dropping it ends the lane in good order; what was sent still arrives. Once the receiver is gone,
/// calls fail with [`Closed`](crate::ErrorKind::Closed) or [`PeerDied`](crate::ErrorKind::PeerDied).
///
/// For an event loop it has a descriptor. That is readable while the last call that gave up is
/// worth repeating, and, once you have asked for a message, while one is waiting.
pub struct Sender {
    origin: Origin,
    name: String,
    options: SenderOptions,
    connection: connection::Connection,
    loans: loans::Loans,
    devices: devices::Devices,
    /// The last ask, until the receiver meets it.
    asking: Option<(Ask, asking::Answer)>,
    asks: u64,
    /// The slot and id of each arena just taken up.
    unacknowledged: Vec<(usize, u64)>,
    messages: VecDeque<Vec<u8>>,
    /// The part of a message on the return ring that has been read.
    incoming: Vec<u8>,
    manifest: post::Manifest,
    /// The last batch's map, emptied, so that the next one need not allocate.
    spare_map: Map<TensorMut>,
    /// What has been sent since the return ring was last read.
    unread_bytes: usize,
    waiter: Waiter,
    waiting_for: u32,
    descriptor: Descriptor,
    in_good_order: bool,
}

impl SenderOptions {
    /// Connects to the channel `name`.
    pub fn connect(&self, name: &str) -> Result<Sender> {
        let waiter = self.waiter()?;
        let connection = self.open(name, self.connect_wait(), &waiter)?;
        Ok(Sender {
            origin: Origin::here(),
            name: name.to_owned(),
            options: self.clone().wait_for_bind(true),
            descriptor: Descriptor::new(&connection.link, waiter.bell())?,
            connection,
            loans: loans::Loans::new(),
            devices: devices::Devices::default(),
            asking: None,
            asks: 0,
            unacknowledged: Vec::new(),
            messages: VecDeque::new(),
            incoming: Vec::new(),
            manifest: post::Manifest::default(),
            spare_map: Map::new(),
            unread_bytes: 0,
            waiter,
            waiting_for: 0,
            in_good_order: true,
        })
    }
}

impl Sender {
    /// Connects to the channel `name`, waiting up to 30 seconds for its receiver to bind it.
    /// [`SenderOptions`] has the choices.
    pub fn connect(name: &str) -> Result<Self> {
        SenderOptions::new().connect(name)
    }

    /// Starts a batch, once there is room for one more in flight.
    #[inline]
    pub fn batch(&mut self) -> Result<BatchMut<'_>> {
        self.batch_within(Wait::Forever)
    }

    /// Starts a batch if there is room for one more in flight.
    ///
    /// A tensor for which the pool has to grow waits up to 100 ms for the receiver's answer, and
    /// then fails with [`Timeout`](crate::ErrorKind::Timeout). `batch_within(Wait::Never)` does not
    /// wait even then.
    pub fn try_batch(&mut self) -> Result<Option<BatchMut<'_>>> {
        let has_room = match self.reconnecting(Wait::Never, |it| it.wait_for_room(Wait::Never)) {
            Err(error) if error.kind() == ErrorKind::Timeout => false,
            outcome => outcome?,
        };
        Ok(has_room.then(|| BatchMut::new(self, None)))
    }

    /// Starts a batch whose every wait, up to and including its send, ends as `wait` says.
    #[inline]
    pub fn batch_within(&mut self, wait: impl Into<Wait>) -> Result<BatchMut<'_>> {
        let wait = wait.into();
        self.require_room(wait)?;
        Ok(BatchMut::new(self, Some(wait)))
    }

    /// Reserves a host tensor, to be filled and then sent as part of any value.
    #[inline(always)]
    pub fn reserve(&mut self, layout: Layout, wait: impl Into<Wait>) -> Result<TensorMut> {
        let block = self.reserve_block(layout.byte_len(), || wait.into())?;
        Ok(TensorMut::new(layout, block, Made::OnHost))
    }

    /// The block of a host tensor, unless that is empty. `wait` may read the clock, so it is called
    /// only if there is a wait.
    #[inline(always)]
    fn reserve_block(
        &mut self,
        bytes: usize,
        wait: impl FnOnce() -> Wait,
    ) -> Result<Option<Block>> {
        if bytes == 0 {
            return Ok(None);
        }
        match self.allocate_at_once(bytes) {
            None => self.wait_for_block(bytes, wait()).map(Some),
            block => Ok(block),
        }
    }

    #[cold]
    fn wait_for_block(&mut self, bytes: usize, wait: Wait) -> Result<Block> {
        self.reconnecting(wait, |it| it.allocate(Class::for_host(bytes), bytes, wait))
    }

    /// Sends a value as one batch, once there is room for one more in flight.
    #[inline]
    pub fn send(&mut self, value: impl Into<Value<TensorMut>>) -> Result<()> {
        self.send_within(&mut value.into(), Wait::Forever)
    }

    /// Sends a value as one batch, and leaves [`Value::None`] in its place. After an error the value
    /// is still there, and can be sent again.
    #[inline]
    pub fn send_within(
        &mut self,
        value: &mut Value<TensorMut>,
        wait: impl Into<Wait>,
    ) -> Result<()> {
        self.send_ticket(value, 0, wait)
    }

    /// As `send_within`, with a number that the batch carries. Lower ones are uploaded first.
    pub(crate) fn send_ticket(
        &mut self,
        value: &mut Value<TensorMut>,
        ticket: u64,
        wait: impl Into<Wait>,
    ) -> Result<()> {
        let wait = wait.into();
        self.reconnecting(wait, |sender| {
            sender.require_room(wait)?;
            sender.post(value, ticket, wait)
        })
    }

    #[inline(always)]
    fn wait_for_room(&mut self, wait: Wait) -> Result<bool> {
        self.origin.check()?;
        if !self.connection.has_room()? {
            return self.wait_for_delivery(wait);
        }
        self.descriptor.finish(Operation::Room);
        Ok(true)
    }

    #[inline(never)]
    fn wait_for_delivery(&mut self, wait: Wait) -> Result<bool> {
        self.wait_for_much_room(wait)?;
        let attempt = |sender: &mut Self| Ok(sender.connection.has_room()?.then_some(()));
        Ok(self.wait_for(Operation::Room, wait, attempt)?.is_some())
    }

    #[inline(always)]
    fn require_room(&mut self, wait: Wait) -> Result<()> {
        match self.reconnecting(wait, |sender| sender.wait_for_room(wait))? {
            true => Ok(()),
            false => Err(error!(
                Timeout,
                "the receiver took none of the batches in flight in time (the limit is {})",
                self.connection.terms.in_flight
            )),
        }
    }

    /// The next message from [`Receiver::send_message`](crate::Receiver::send_message).
    pub fn recv_message(&mut self, wait: impl Into<Wait>) -> Result<Vec<u8>> {
        self.next_message(wait.into())?
            .ok_or_else(|| error!(Timeout, "no message came in time"))
    }

    /// The next message, if one has come.
    pub fn try_recv_message(&mut self) -> Result<Option<Vec<u8>>> {
        self.next_message(Wait::Never)
    }

    fn next_message(&mut self, wait: Wait) -> Result<Option<Vec<u8>>> {
        self.wait_for(Operation::Message, wait, |sender| {
            Ok(sender.messages.pop_front())
        })
    }

    /// Says that you will not repeat the last call that gave up. The descriptor no longer reports it,
    /// and the receiver no longer looks for its memory.
    pub fn cancel(&mut self) {
        if self.origin.is_here() {
            self.descriptor.forget();
            self.withdraw_ask();
            self.update_descriptor(true);
        }
    }

    /// A handle that ends this sender's waits.
    pub fn interrupter(&self) -> Interrupter {
        self.waiter.interrupter()
    }

    /// Ends the lane so that the receiver reports it as lost, as it does when a panic drops the sender.
    pub fn abandon(mut self) {
        self.in_good_order = false;
    }

    /// The channel's name, and the lane as its receiver knows it.
    pub(crate) fn address(&self) -> Result<(&str, super::LaneId)> {
        self.origin.check()?;
        Ok((&self.name, super::LaneId(self.connection.terms.lane)))
    }

    pub(crate) fn watch(&self) -> Result<ReceiverWatch> {
        self.origin.check()?;
        Ok(ReceiverWatch(self.connection.link.clone()))
    }

    /// The number of the descriptor (on Windows, the handle) that an event loop waits on.
    pub fn raw_descriptor(&self) -> i64 {
        self.pollable().raw()
    }

    fn pollable(&self) -> Exposed<'_> {
        self.descriptor.expose(&self.connection.link, self.origin)
    }
}

os::impl_pollable!(Sender);

impl Drop for Sender {
    fn drop(&mut self) {
        if !self.origin.is_here() {
            return;
        }
        let is_writing = self.loans.unsent(false) + self.loans.unsent(true) > 0;
        // Device arenas are closed before the receiver can learn of the end and free them.
        self.loans = loans::Loans::new();
        let status = &self.connection.page.status;
        if !is_writing {
            status.handed_back.set();
        }
        if self.in_good_order && !std::thread::panicking() {
            status.sender_done.set();
        }
        Step::HandedBack.reached();
        self.connection.link.shut_down();
    }
}

impl fmt::Debug for Sender {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sender").finish_non_exhaustive()
    }
}

/// Lets a worker's watchdog thread learn that the lane has ended.
#[derive(Debug)]
pub struct ReceiverWatch(Arc<Link>);

impl ReceiverWatch {
    /// Blocks until the receiver has closed or died, or the sender has been dropped.
    pub fn wait(&self) {
        self.0.wait_for_end();
    }
}
