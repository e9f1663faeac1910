//! The reading end of a reader lane.

mod arena;
mod connection;
mod devices;
mod options;

pub use options::SubscriberOptions;

use super::lane::{Role, reason};
use super::queue::ANSWER_TIME;
use crate::arena::ReleaseQueue;
use crate::batch::Value;
use crate::channel::{Batch, Interrupter, SenderOptions, Stats, Wait};
use crate::delivery::{Arrival, Devices, Resources};
use crate::error::{ErrorKind, Result, error};
use crate::os::{self, Exposed, Origin, Woken};
use crate::wait::{Sleeper, Waiter, keep_trying, sooner};
use connection::Connection;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

/// How often a subscriber that does not sleep looks for its publisher's death, and for the end of
/// the forked children that keep its blocks.
const LOOK: Duration = Duration::from_millis(25);

/// Reads the batches of a [`Publisher`](crate::Publisher), or a sender's replies, where they lie.
///
/// Tensors that others can read too are [read-only](crate::Tensor::is_read_only). They stay valid
/// after the subscriber is dropped and after the publisher has gone.
///
/// For an event loop it has a descriptor, which is readable while [`try_recv`](Self::try_recv) has
/// something to do.
pub struct Subscriber {
    origin: Origin,
    name: String,
    role: Role,
    link_options: SenderOptions,
    /// Before `devices`, so that an upload ends before its stream does.
    arrival: Box<Arrival>,
    /// The arrival is a batch that waits for device memory.
    is_held_up: bool,
    devices: Devices,
    resources: Arc<Resources>,
    connection: Connection,
    waiter: Waiter,
    waiting_for: u32,
    next_look: Instant,
    has_forks: bool,
    /// Whether user code has the descriptor.
    is_polled: AtomicBool,
    stats: Stats,
}

impl SubscriberOptions {
    pub(super) fn connect_as(&self, name: &str, role: Role) -> Result<Subscriber> {
        let waiter = self.link.waiter()?;
        let options = &self.delivery.delivery;
        let resources = Arc::new(Resources::new(options, waiter.bell().clone()));
        let devices = Devices::new(options, resources.clone())?;
        let wait = self.link.connect_wait();
        Ok(Subscriber {
            origin: Origin::here(),
            name: name.to_owned(),
            role,
            connection: dial(
                &self.link,
                name,
                role,
                &resources.release_queue,
                wait,
                &waiter,
            )?,
            link_options: self.link.clone().wait_for_bind(true),
            arrival: Box::default(),
            is_held_up: false,
            devices,
            resources,
            waiter,
            waiting_for: reason::OFFERED,
            next_look: Instant::now(),
            has_forks: false,
            is_polled: false.into(),
            stats: Stats::default(),
        })
    }
}

fn dial(
    options: &SenderOptions,
    name: &str,
    role: Role,
    release_queue: &Arc<ReleaseQueue>,
    wait: Wait,
    waiter: &Waiter,
) -> Result<Connection> {
    let peer = match role {
        Role::Replies(_) => "replier",
        _ => "publisher",
    };
    options.dial(name, peer, wait, waiter, |link| {
        Connection::open(link, role, release_queue, wait, waiter)
    })
}

impl Subscriber {
    /// Subscribes to the publisher of `name`, waiting up to 30 seconds for it to bind the name. Every
    /// batch that is sent from now on arrives. [`SubscriberOptions`] has the choices.
    pub fn connect(name: &str) -> Result<Self> {
        SubscriberOptions::new().connect(name)
    }

    /// The publisher's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The next batch. After the last, the error is [`Closed`](ErrorKind::Closed) or
    /// [`PeerDied`](ErrorKind::PeerDied).
    pub fn recv(&mut self) -> Result<Batch> {
        self.recv_within(Wait::Forever)
    }

    /// As [`recv`](Self::recv), but only if a batch is there.
    pub fn try_recv(&mut self) -> Result<Option<Batch>> {
        self.next(Wait::Never)
    }

    /// As [`recv`](Self::recv), waiting no longer than `wait`.
    pub fn recv_within(&mut self, wait: impl Into<Wait>) -> Result<Batch> {
        let batch = self.next(wait.into())?;
        batch.ok_or_else(|| error!(Timeout, "nothing came in time from {:?}", self.name))
    }

    fn next(&mut self, wait: Wait) -> Result<Option<Batch>> {
        self.origin.check()?;
        let outcome = loop {
            match self.wait_for_batch(wait) {
                Err(end) if self.link_options.reconnects_after(&end) => {}
                outcome => break outcome,
            }
            let (options, release_queue) = (&self.link_options, &self.resources.release_queue);
            match dial(
                options,
                &self.name,
                self.role,
                release_queue,
                wait,
                &self.waiter,
            ) {
                Ok(connection) => self.connection = connection,
                Err(error) if error.kind() == ErrorKind::Timeout => break Ok(None),
                Err(error) => break Err(error),
            }
        };
        if self.is_polled.load(Relaxed) {
            self.update_descriptor();
        }
        outcome
    }

    fn wait_for_batch(&mut self, wait: Wait) -> Result<Option<Batch>> {
        if self.stats.batches.is_multiple_of(4) {
            self.review_forks();
        }
        if let Some(batch) = self.poll()? {
            return Ok(Some(batch));
        }
        let outcome = match self.role {
            Role::Getter => self.ask_queue(wait),
            _ => keep_trying(self, wait, Self::poll),
        };
        if wait != Wait::Never {
            self.stats.waits += 1;
            self.stats.wait += self.waiter.waited();
        }
        if matches!(outcome, Ok(None)) && Instant::now() >= self.next_look {
            self.next_look = Instant::now() + LOOK;
            self.review_forks();
            self.connection.read_link();
            return self.poll();
        }
        outcome
    }

    /// Waits for an item. However short `wait` is, the queue gets time to say that it has none.
    fn ask_queue(&mut self, wait: Wait) -> Result<Option<Batch>> {
        self.connection.ask();
        let mut outcome = keep_trying(self, wait, Self::poll);
        if matches!(outcome, Ok(None)) {
            self.waiting_for = reason::OFFERED | reason::ANSWERED;
            let answer = keep_trying(self, ANSWER_TIME.into(), |getter| {
                let is_empty = getter.connection.is_answered();
                Ok(getter.poll()?.map(Some).or(is_empty.then_some(None)))
            });
            (self.waiting_for, outcome) = (reason::OFFERED, answer.map(Option::flatten));
        }
        self.connection.end_ask();
        outcome
    }

    fn review_forks(&mut self) {
        self.has_forks = self.resources.release_queue.review_forks();
    }

    /// Never waits.
    fn poll(&mut self) -> Result<Option<Batch>> {
        self.devices.advance_fences()?;
        if !self.is_held_up && !self.connection.take(&mut self.arrival)? {
            return Ok(None);
        }
        self.is_held_up = true;
        if self.devices.has_work_for(&self.arrival)
            && !self.devices.make_ready(&mut self.arrival, 0)?
        {
            return Ok(None);
        }
        self.is_held_up = false;
        let mut batch = Batch::local(Value::None);
        if let Err(error) = self.devices.open(&mut self.arrival, &mut batch) {
            return Err(self.connection.fail(error));
        }
        self.stats.count(&batch);
        Ok(Some(batch))
    }

    /// Leaves the descriptor readable, or sure to become so when there is cause.
    fn update_descriptor(&mut self) {
        self.waiter.bell().clear();
        self.connection.read_link();
        self.set_asleep(true);
        let connection = &self.connection;
        if self.is_held_up
            || connection.has_offer()
            || connection.has_ended()
            || self.resources.release_queue.needs_fence()
        {
            connection.readiness.raise(&connection.lane.link);
        }
    }

    /// A handle that ends this subscriber's waits.
    pub fn interrupter(&self) -> Interrupter {
        self.waiter.interrupter()
    }

    /// The counters of what it has received. Host arenas count at the publisher.
    pub fn stats(&self) -> Stats {
        let mut stats = self.stats.clone();
        stats.device_bytes = self.resources.device.budget.used();
        stats
    }

    /// The number of the descriptor (on Windows, the handle) that an event loop waits on.
    pub fn raw_descriptor(&self) -> i64 {
        self.pollable().raw()
    }

    fn pollable(&self) -> Exposed<'_> {
        let Connection {
            readiness, lane, ..
        } = &self.connection;
        // The receive that this brings about raises the lane's flag.
        if !self.is_polled.swap(true, Relaxed) && self.origin.is_here() {
            readiness.raise(&lane.link);
        }
        readiness.expose(&lane.link)
    }
}

os::impl_pollable!(Subscriber);

impl Sleeper for Subscriber {
    fn waiter(&mut self) -> &mut Waiter {
        &mut self.waiter
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.resources.release_queue.set_receiver_asleep(asleep);
        self.connection.took_wake_ups = false;
        let flag = &self.connection.page().reader_asleep;
        match asleep {
            true => flag.raise(self.waiting_for),
            false => flag.lower(),
        }
    }

    fn sleep(&mut self, timeout: Option<Duration>) -> Result<Woken> {
        // The wake-up that was taken has lowered the flag.
        if self.connection.took_wake_ups {
            return Ok(Woken::Normally);
        }
        self.review_forks();
        let look = sooner(self.devices.next_look(), self.has_forks.then_some(LOOK));
        let (bell, mut has_news) = (self.waiter.bell(), false);
        // A link that has ended stays readable, while a batch may still wait for device memory.
        let sources = [bell.source(), self.connection.lane.link.source()];
        let count = if self.is_held_up { 1 } else { 2 };
        let timeout = sooner(sooner(timeout, look), self.is_held_up.then_some(LOOK));
        let woken = os::wait_any(&sources[..count], timeout, |index| match index {
            0 => bell.clear(),
            _ => has_news = true,
        })?;
        if has_news {
            self.connection.read_link();
        }
        Ok(woken)
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        if !self.origin.is_here() {
            // No back end's code may run in a forked child.
            std::mem::forget((std::mem::take(&mut self.arrival), self.resources.clone()));
            self.devices.forget();
        }
    }
}

impl fmt::Debug for Subscriber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Subscriber").field(&self.name).finish()
    }
}
