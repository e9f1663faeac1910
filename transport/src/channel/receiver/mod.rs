//! The receiving end of a channel.

mod devices;
mod inbound;
mod polling;
mod relay;

use super::lane::protocol::{Terms, tag};
use super::lane::reason;
use super::pool::{Awaited, Pool, Shared};
use super::service::{Service, ServiceThread};
use super::{Batch, Event, LaneId, LaneInfo, ReceiverOptions, Stats};
use crate::delivery::{Arrival, Devices, Resources};
use crate::error::{Error, Result, bail, error};
use crate::os::{self, Exposed, Listener, Origin, names};
use crate::wait::{Interrupter, Wait, Waiter};
use inbound::Inbound;
use polling::{Found, From};
use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

/// Listens on a channel, owns its memory, and hands out the batches of any number of senders.
///
/// Dropping it closes the channel; the tensors that it handed out stay valid.
///
/// For an event loop it has a descriptor, which is readable while [`try_recv`](Self::try_recv) has
/// something to do.
pub struct Receiver {
    origin: Origin,
    name: String,
    shared: Arc<Shared>,
    service: Option<ServiceThread>,
    /// In the order of their ids.
    lanes: Vec<Inbound>,
    turn: usize,
    /// The lanes whose joining has not been reported.
    joined: VecDeque<LaneId>,
    expected: Option<usize>,
    ended: usize,
    devices: Devices,
    in_flight: usize,
    spare: Option<Box<Arrival>>,
    /// Where a batch is put together, to be moved only once. It is empty between calls.
    taken: Batch,
    waiter: Waiter,
    /// Whether user code has the descriptor.
    polled: AtomicBool,
    /// Whether the descriptor ignores the batches that the latest receive did not ask for.
    pub(crate) polls_selectively: bool,
    stats: Stats,
}

/// A channel name that nobody else has.
pub fn unique_name() -> String {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    let fallback = || u64::from(std::process::id()) << 32 | COUNT.fetch_add(1, Ordering::Relaxed);
    format!(
        "pinlane-{:016x}",
        names::random().unwrap_or_else(|_| fallback())
    )
}

impl ReceiverOptions {
    /// Binds the channel `name`; see [`Receiver::bind`].
    pub fn bind(&self, name: &str) -> Result<Receiver> {
        self.check()?;
        let waiter = Waiter::new(self.interrupt_on_signal, self.spin)?;
        let shared = Shared::new(self, waiter.bell().clone())?;
        let devices = Devices::new(&self.delivery, shared.resources.clone())?;
        if let Err(error) = os::sweep() {
            tracing::warn!(%error, "stale names cannot be swept");
        }
        let terms = Terms {
            lane: 0,
            in_flight: self.in_flight as u64,
            ipc_forced: devices.is_ipc_forced(),
            is_same_process: false,
        };
        let pool = Pool::new(shared.clone(), self);
        let service = Service::new(shared.clone(), Listener::bind(name)?, pool, terms)?;
        Ok(Receiver {
            origin: Origin::here(),
            name: name.to_owned(),
            shared,
            service: Some(ServiceThread::start(service)?),
            lanes: Vec::new(),
            turn: 0,
            joined: VecDeque::new(),
            expected: self.expected_lanes,
            ended: 0,
            devices,
            in_flight: self.in_flight,
            spare: None,
            taken: Batch::local(crate::Value::None),
            waiter,
            polled: false.into(),
            polls_selectively: false,
            stats: Stats::default(),
        })
    }
}

impl Receiver {
    /// Binds the channel `name`. [`ReceiverOptions`] has the choices.
    ///
    /// A plain name is private to this user and leaves nothing in the file system. A name with a `/`
    /// is the path of a socket, which containers can share through a volume.
    pub fn bind(name: &str) -> Result<Self> {
        ReceiverOptions::new().bind(name)
    }

    /// The channel's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The next batch of any lane.
    ///
    /// A sender's death is reported once, as [`PeerDied`](crate::ErrorKind::PeerDied), after its last
    /// batch, and the receiver stays usable. Once the
    /// [expected lanes](ReceiverOptions::expected_lanes) have ended, the error is
    /// [`Closed`](crate::ErrorKind::Closed).
    #[inline]
    pub fn recv(&mut self) -> Result<Batch> {
        self.recv_within(Wait::Forever)
    }

    /// As [`recv`](Self::recv), but only if a batch is there.
    #[inline]
    pub fn try_recv(&mut self) -> Result<Option<Batch>> {
        Ok(self.next_batch(Wait::Never)?.then(|| self.hand_out()))
    }

    /// As [`recv`](Self::recv), waiting no longer than `wait`.
    #[inline]
    pub fn recv_within(&mut self, wait: impl Into<Wait>) -> Result<Batch> {
        match self.next_batch(wait.into())? {
            true => Ok(self.hand_out()),
            false => Err(self.timeout()),
        }
    }

    #[inline]
    fn next_batch(&mut self, wait: Wait) -> Result<bool> {
        loop {
            match self.next(From::Any, wait)? {
                None => return Ok(false),
                Some(Found::Batch) => return Ok(true),
                Some(Found::Change(change)) => {
                    if let Event::Lost(_, error) = *change {
                        return Err(error);
                    }
                }
            }
        }
    }

    #[inline]
    fn hand_out(&mut self) -> Batch {
        let value = std::mem::take(&mut self.taken.value);
        Batch {
            value,
            ..self.taken
        }
    }

    #[inline]
    fn event(&mut self, from: From, wait: Wait) -> Result<Event> {
        match self.next(from, wait)? {
            Some(Found::Batch) => Ok(Event::Batch(self.hand_out())),
            Some(Found::Change(change)) => Ok(*change),
            None => Err(self.timeout()),
        }
    }

    /// The next batch, or the next coming or going of a sender.
    pub fn next_event(&mut self, wait: impl Into<Wait>) -> Result<Event> {
        self.event(From::Any, wait.into())
    }

    /// As [`next_event`](Self::next_event), but the batches of other lanes stay in flight. At a memory
    /// limit this lane goes first.
    pub fn next_event_from(&mut self, lane: LaneId, wait: impl Into<Wait>) -> Result<Event> {
        self.event(From::Lane(lane), wait.into())
    }

    /// As [`next_event`](Self::next_event), but never a batch.
    pub fn next_change(&mut self, wait: impl Into<Wait>) -> Result<Event> {
        self.event(From::None, wait.into())
    }

    /// Says that you take batches in an order of your own, with
    /// [`next_event_from`](Self::next_event_from), and which lane comes next if you know it. Under a
    /// memory limit that lane's batch can then be made while you are busy, and later ones leave
    /// room for it. Call this before the senders start, and after each batch.
    #[inline]
    pub fn expect_next(&mut self, lane: Option<LaneId>) {
        let awaited = lane.map_or(Awaited::Unknown, |lane| Awaited::Later(lane.0));
        if self.shared.set_awaited(awaited) {
            self.shared.nudge();
        }
    }

    /// Says whether you expect no batch for now, as a loader does between two epochs.
    ///
    /// The idle receivers of a process keep one pool between them, usually the largest, and give
    /// the others back. One that has no lane and no memory left ends its threads, and then a
    /// sender's `connect` waits until the receiver is no longer idle.
    pub fn set_idle(&mut self, is_idle: bool) -> Result<()> {
        self.origin.check()?;
        self.shared.set_idle(is_idle);
        match &mut self.service {
            Some(service) if !is_idle => service.resume(),
            _ => Ok(()),
        }
    }

    #[cold]
    fn timeout(&self) -> Error {
        let (name, lanes) = (&self.name, self.lanes.len());
        error!(
            Timeout,
            "nothing came in time on channel {name:?}, which has {lanes} open lane(s)"
        )
    }

    /// The state of a lane, from the receive that met it until the one that reports its end.
    pub fn lane(&self, lane: LaneId) -> Option<LaneInfo<'_>> {
        let lane = &self.lanes[self.find(lane)?].lane;
        Some(LaneInfo {
            label: &lane.label,
            pid: lane.peer.pid(),
            waiting: usize::try_from(lane.waiting()).unwrap_or(usize::MAX),
            connected: !lane.link_ended.load(Ordering::SeqCst),
        })
    }

    /// Closes a lane and drops its batches in flight. No event follows.
    pub fn disconnect(&mut self, lane: LaneId) {
        if let Some(index) = self.find(lane).filter(|_| self.origin.is_here()) {
            self.lanes[index].lane.close();
            self.lanes[index].discard_ring();
            self.remove_lane(index);
        }
    }

    /// Sends bytes to a lane's sender, for [`Sender::recv_message`](crate::Sender::recv_message).
    /// They may be of any length, and this never waits.
    pub fn send_message(&mut self, lane: LaneId, message: &[u8]) -> Result<()> {
        self.origin.check()?;
        let Some(index) = self.find(lane) else {
            bail!(NotFound, "{lane} is not open");
        };
        let mut tagged = smallvec::SmallVec::<[u8; 512]>::with_capacity(1 + message.len());
        tagged.push(tag::MESSAGE);
        tagged.extend_from_slice(message);
        self.lanes[index].lane.post(&tagged, reason::MESSAGE);
        Ok(())
    }

    /// A handle that ends this receiver's waits.
    pub fn interrupter(&self) -> Interrupter {
        self.waiter.interrupter()
    }

    /// The counters.
    pub fn stats(&self) -> Stats {
        let Resources { host, device, .. } = &*self.shared.resources;
        let mut stats = self.stats.clone();
        stats.arenas = host.budget.arenas() + device.budget.arenas();
        stats.arena_bytes = host.budget.used();
        stats.peak_arena_bytes = host.budget.peak();
        stats.held_bytes = host.held.load(Ordering::Relaxed);
        stats.pinned_bytes = self.shared.pinned_bytes.load(Ordering::Relaxed);
        stats.device_bytes = device.budget.used();
        stats
    }

    /// The number of the descriptor (on Windows, the handle) that an event loop waits on.
    pub fn raw_descriptor(&self) -> i64 {
        self.pollable().raw()
    }

    fn pollable(&self) -> Exposed<'_> {
        // The receive that this brings about sets the lanes' flags.
        if !self.polled.swap(true, Ordering::Relaxed) {
            self.shared.receiver_bell.ring();
        }
        self.shared.bells.expose()
    }
}

os::impl_pollable!(Receiver);

impl Drop for Receiver {
    fn drop(&mut self) {
        let service = self.service.take();
        if !self.origin.is_here() {
            // The threads are not in this process, and what they locked stays locked.
            std::mem::forget((
                service,
                self.shared.clone(),
                std::mem::take(&mut self.lanes),
            ));
            self.devices.forget();
            return;
        }
        self.lanes
            .extend(self.shared.take_new_lanes().into_iter().map(Inbound::new));
        for inbound in &mut self.lanes {
            inbound.lane.close();
            inbound.ahead.clear();
            inbound.discard_ring();
        }
        self.shared.closing.store(true, Ordering::SeqCst);
        self.shared.service_bell.ring();
        service.into_iter().for_each(ServiceThread::join);
        // Held tensors keep `shared`, and it must not keep a lane's descriptors.
        drop(self.shared.take_new_lanes());
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Receiver");
        fields
            .field("name", &self.name)
            .field("lanes", &self.lanes.len())
            .finish_non_exhaustive()
    }
}
