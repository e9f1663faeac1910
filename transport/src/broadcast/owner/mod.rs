//! The side that has the memory, and offers its batches to readers.

mod packing;
mod reader;
mod service;

pub use packing::{OwnPool, Packed, Packer};
pub use reader::Reader;
pub use service::{Readers, Service};

use super::PublisherOptions;
use super::lane::{Role, reason};
use crate::arena::{Tensor, TensorMut};
use crate::batch::{Layout, Value};
use crate::channel::{BatchMut, Outlet, Sender, Wait};
use crate::error::{Error, Result, bail, error};
use crate::os::{self, Bell, BellSet, Exposed, Woken};
use crate::wait::{Sleeper, Waiter, keep_trying};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

/// Releases are collected after this many bytes or 16 batches, since each look is a cache miss.
const COLLECT_EVERY: usize = 64 << 10;

/// Who gets a batch.
#[derive(Clone, Copy)]
pub enum Audience {
    All,
    /// The reader of this lane's replies.
    Lane(u64),
}

impl Audience {
    fn includes(self, reader: &Reader) -> bool {
        match self {
            Self::All => true,
            Self::Lane(lane) => reader.role == Role::Replies(lane),
        }
    }
}

/// An owner that is its own sender: what a publisher and a replier have in common.
pub struct Owner {
    /// First, so that it has dropped what it can before the pool closes.
    service: Service,
    pub pool: OwnPool,
    packer: Packer,
    bell: Arc<Bell>,
    descriptor: BellSet,
    /// Whether user code has the descriptor.
    is_polled: AtomicBool,
    in_flight: usize,
    keeps_latest: bool,
    /// What has been offered since releases were last collected.
    uncollected: usize,
    /// Who gets the [`BatchMut`] that is being written.
    audience: Audience,
}

impl Owner {
    pub fn bind(name: &str, options: &PublisherOptions, admits: fn(Role) -> bool) -> Result<Self> {
        if options.in_flight == 0 {
            bail!(InvalidInput, "in_flight is 0, and must be at least 1");
        }
        let mut pool = OwnPool::new(&options.pool, &options.sender)?;
        // One waiter serves the waits for memory and for readers, so one interrupter ends both.
        let (bell, descriptor) = (pool.sender.waiter().bell().clone(), BellSet::new()?);
        descriptor.add(&bell)?;
        Ok(Self {
            service: Service::start(name, admits, bell.clone())?,
            pool,
            packer: Packer::default(),
            bell,
            descriptor,
            is_polled: false.into(),
            in_flight: options.in_flight,
            keeps_latest: options.keeps_latest && admits(Role::Latest),
            uncollected: 0,
            audience: Audience::All,
        })
    }

    pub fn readers(&self) -> usize {
        (self.service.readers()).map_or(0, |mut readers| readers.present().count())
    }

    /// Repeats `is_ready` whenever a reader has come, gone or taken a batch. False if time ran out.
    pub fn wait_until(
        &mut self,
        wait: Wait,
        is_ready: impl Fn(&mut Readers) -> Result<bool>,
    ) -> Result<bool> {
        let attempt = |owner: &mut Self| {
            let mut readers = owner.service.readers()?;
            let is_ready = is_ready(&mut readers)?;
            if is_ready && owner.uncollected >= COLLECT_EVERY {
                readers.collect_releases();
            }
            Ok(is_ready.then_some(()))
        };
        if attempt(self)?.is_some() || keep_trying(self, wait, attempt)?.is_some() {
            return Ok(true);
        }
        if self.is_polled.load(Relaxed) {
            self.bell.clear();
            self.set_asleep(true);
        }
        Ok(attempt(self)?.is_some())
    }

    pub fn wait_for_room(&mut self, audience: Audience, wait: Wait) -> Result<()> {
        let limit = self.in_flight;
        let has_room = self.wait_until(wait, |readers| {
            let mut included = readers
                .present()
                .filter(|it| audience.includes(it))
                .peekable();
            if let (Audience::Lane(lane), None) = (audience, included.peek()) {
                bail!(
                    NotFound,
                    "the sender on lane {lane} takes no replies, or is gone: it must call replies() \
                     (in C, pinlane_sender_replies) before its first request"
                );
            }
            Ok(included.all(|reader| reader.has_room(limit)))
        })?;
        if !has_room {
            return Err(self.too_slow(audience));
        }
        Ok(())
    }

    /// Names a reader that has no room.
    #[cold]
    fn too_slow(&self, audience: Audience) -> Error {
        let limit = self.in_flight;
        let pid = self.service.readers().ok().and_then(|mut readers| {
            let mut included = readers.present().filter(|it| audience.includes(it));
            let link = included.find_map(|it| (!it.has_room(limit)).then_some(&it.link))?;
            link.peer().ok()?.pid()
        });
        let process = pid.map_or(String::new(), |pid| format!(" in process {pid}"));
        match audience {
            Audience::All => error!(
                Timeout,
                "a subscriber{process} took none of its batches in flight in time (the limit is \
                 {limit}); one that may skip batches should set the option `latest`"
            ),
            Audience::Lane(lane) => error!(
                Timeout,
                "the sender on lane {lane}{process} took none of its replies in flight in time \
                 (the limit is {limit})"
            ),
        }
    }

    pub fn batch(&mut self, audience: Audience, wait: Wait) -> Result<BatchMut<'_>> {
        self.wait_for_room(audience, wait)?;
        self.audience = audience;
        Ok(BatchMut::through(self, wait))
    }

    pub fn reserve(&mut self, layout: Layout, wait: Wait) -> Result<TensorMut> {
        if self.uncollected >= COLLECT_EVERY {
            self.service.readers()?.collect_releases();
        }
        self.pool.sender.reserve(layout, wait)
    }

    pub fn send(&mut self, to: Audience, value: &mut Value<TensorMut>, wait: Wait) -> Result<()> {
        self.wait_for_room(to, wait)?;
        let batch = self.pool.pack(value, &mut self.packer, wait)?;
        self.offer(to, Arc::new(batch), true)
    }

    pub fn forward(&mut self, to: Audience, value: &Value<Tensor>, wait: Wait) -> Result<()> {
        self.wait_for_room(to, wait)?;
        let pool = &mut self.pool;
        let batch = (self.packer).pack(value, &mut |it| it.copy_into(pool, wait))?;
        self.offer(to, Arc::new(batch), false)
    }

    /// `is_unseen` says that the caller has no view of the batch.
    fn offer(&mut self, audience: Audience, batch: Arc<Packed>, is_unseen: bool) -> Result<()> {
        if self.uncollected >= COLLECT_EVERY {
            self.uncollected = 0;
        }
        self.uncollected += batch.byte_len + COLLECT_EVERY / 16;
        let mut readers = self.service.readers()?;
        // A reader may come or go at any time, so the count and the offers come from one pass.
        let mut included = readers.present().filter(|reader| audience.includes(reader));
        if let Some(first) = included.next() {
            let mut is_alone = true;
            for reader in &mut included {
                is_alone = false;
                reader.offer(batch.clone(), false);
            }
            first.offer(batch.clone(), is_alone && is_unseen && !self.keeps_latest);
        }
        drop(included);
        readers.newest = self.keeps_latest.then_some(batch);
        self.service.note_offers(&mut readers);
        Ok(())
    }

    pub fn pollable(&self) -> Exposed<'_> {
        // A call may have given up already. Repeating it raises the readers' flags.
        if !self.is_polled.swap(true, Relaxed) {
            self.bell.ring();
        }
        self.descriptor.expose()
    }
}

impl Outlet for Owner {
    fn memory(&mut self) -> &mut Sender {
        &mut self.pool.sender
    }

    fn deliver(&mut self, value: &mut Value<TensorMut>, wait: Wait) -> Result<()> {
        self.send(self.audience, value, wait)
    }
}

impl Sleeper for Owner {
    fn waiter(&mut self) -> &mut Waiter {
        self.pool.sender.waiter()
    }

    fn set_asleep(&mut self, asleep: bool) {
        if let Ok(mut readers) = self.service.readers() {
            readers.wake_owner_for(if asleep { reason::TAKEN } else { 0 });
        }
    }

    fn sleep(&mut self, timeout: Option<Duration>) -> Result<Woken> {
        os::wait_any(&[self.bell.source()], timeout, |_| self.bell.clear())
    }
}
