//! What the application's threads and the service thread both see.

use super::Lane;
use super::idle::Idleness;
use super::policy::snapshot::Awaited;
use crate::arena::{Budget, DevicePool, ReleaseQueue};
use crate::channel::ReceiverOptions;
use crate::device::Gpu;
use crate::error::Result;
use crate::lock;
use crate::os::{Bell, BellSet};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

/// How [`Awaited`] is kept in one word. Lane ids start at 1, and never reach `LATER`.
const ANY_LANE: u64 = 0;
const LATER: u64 = 1 << 63;

/// One kind of memory.
pub struct Account {
    pub budget: Arc<Budget>,
    /// The bytes of lent arenas that have been received and not released.
    pub held: AtomicUsize,
    /// The part of that which is in batches read ahead, and so not the consumer's doing.
    pub read_ahead: AtomicUsize,
}

impl Account {
    fn new(name: &'static str, limit: Option<usize>) -> Self {
        Self {
            budget: Arc::new(Budget::new(name, limit)),
            held: 0.into(),
            read_ahead: 0.into(),
        }
    }

    pub fn held_by_consumer(&self) -> usize {
        let held = self.held.load(Ordering::Relaxed);
        held.saturating_sub(self.read_ahead.load(Ordering::Relaxed))
    }
}

/// Which devices may get arenas for IPC.
#[derive(Clone, Debug)]
pub enum IpcPolicy {
    AnyDevice,
    /// This one, and why no other.
    Only([u8; 16], String),
    Refused(String),
}

pub struct Shared {
    pub host: Account,
    pub device: Account,
    pub pinned_bytes: AtomicUsize,
    pub release_queue: Arc<ReleaseQueue>,
    pub receiver_bell: Arc<Bell>,
    /// The receiver's own bell and those of the lanes.
    pub bells: BellSet,
    pub service_bell: Bell,
    pub closing: AtomicBool,
    /// The receiver's descriptor should become readable in a moment, for another look at fences.
    pub wants_reminder: AtomicBool,
    /// An ask is waiting or a limit is passed, so a release should reach the service thread.
    pub under_pressure: AtomicBool,
    /// Retired arenas that are empty, and that the budgets still count.
    pub(super) leaving: AtomicUsize,
    pub idleness: Idleness,
    awaited: AtomicU64,
    /// Batches delivered, ever.
    pub batches: AtomicU64,
    /// The bytes that wait for a fence, on the host and on devices.
    pub fenced: [AtomicUsize; 2],
    pub ipc_policy: Mutex<IpcPolicy>,
    gpus: Mutex<Vec<Arc<Gpu>>>,
    upload_pools: Mutex<Vec<Weak<DevicePool>>>,
    new_lanes: Mutex<Vec<Arc<Lane>>>,
    has_new_lanes: AtomicBool,
}

impl Shared {
    pub fn new(options: &ReceiverOptions, receiver_bell: Arc<Bell>) -> Result<Arc<Self>> {
        let bells = BellSet::new()?;
        bells.add(&receiver_bell)?;
        Ok(Arc::new(Self {
            host: Account::new("memory_limit", options.memory_limit),
            device: Account::new("device_memory_limit", options.device_memory_limit),
            pinned_bytes: 0.into(),
            release_queue: Arc::new(ReleaseQueue::new(receiver_bell.clone())),
            receiver_bell,
            bells,
            service_bell: Bell::new()?,
            closing: false.into(),
            wants_reminder: false.into(),
            under_pressure: false.into(),
            leaving: 0.into(),
            idleness: Idleness::default(),
            awaited: ANY_LANE.into(),
            batches: 0.into(),
            fenced: Default::default(),
            ipc_policy: Mutex::new(IpcPolicy::AnyDevice),
            gpus: Mutex::default(),
            upload_pools: Mutex::default(),
            new_lanes: Mutex::default(),
            has_new_lanes: false.into(),
        }))
    }

    #[inline]
    pub fn account(&self, on_device: bool) -> &Account {
        if on_device { &self.device } else { &self.host }
    }

    /// Returns whether that is a change.
    #[inline]
    pub fn set_awaited(&self, awaited: Awaited) -> bool {
        let word = match awaited {
            Awaited::Any => ANY_LANE,
            Awaited::Lane(id) => id,
            Awaited::Later(id) => LATER | id,
            Awaited::Unknown => LATER,
        };
        let is_change = self.awaited.load(Ordering::Relaxed) != word;
        if is_change {
            self.awaited.store(word, Ordering::Relaxed);
        }
        is_change
    }

    pub(super) fn awaited(&self) -> Awaited {
        match self.awaited.load(Ordering::Relaxed) {
            ANY_LANE => Awaited::Any,
            LATER => Awaited::Unknown,
            id if id < LATER => Awaited::Lane(id),
            word => Awaited::Later(word - LATER),
        }
    }

    /// Opens each device once. This is slow, so the service thread never calls it.
    pub fn gpu(
        &self,
        is_it: impl Fn(&Gpu) -> bool,
        open: impl FnOnce() -> Result<Arc<Gpu>>,
    ) -> Result<Arc<Gpu>> {
        let mut gpus = lock(&self.gpus);
        if let Some(known) = gpus.iter().find(|gpu| is_it(gpu)) {
            return Ok(known.clone());
        }
        let gpu = open()?;
        gpus.push(gpu.clone());
        Ok(gpu)
    }

    /// A pool for the targets of uploads, whose empty arenas the service thread may free.
    pub fn add_upload_pool(&self, gpu: Arc<Gpu>) -> Arc<DevicePool> {
        let (budget, release_queue) = (self.device.budget.clone(), self.release_queue.clone());
        let pool = Arc::new(DevicePool::new(gpu, budget, Some(release_queue)));
        lock(&self.upload_pools).push(Arc::downgrade(&pool));
        pool
    }

    pub fn upload_pools(&self) -> Vec<Arc<DevicePool>> {
        lock(&self.upload_pools)
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }

    /// Gives the receiver a lane if `welcome` succeeds. The two are one step, so that a receive that
    /// starts after `connect` has returned meets the lane.
    pub fn announce(&self, lane: Arc<Lane>, welcome: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut new_lanes = lock(&self.new_lanes);
        self.has_new_lanes.store(true, Ordering::SeqCst);
        welcome()?;
        new_lanes.push(lane);
        drop(new_lanes);
        self.receiver_bell.ring();
        Ok(())
    }

    #[inline]
    pub fn has_new_lanes(&self) -> bool {
        self.has_new_lanes.load(Ordering::SeqCst)
    }

    pub fn take_new_lanes(&self) -> Vec<Arc<Lane>> {
        self.has_new_lanes.store(false, Ordering::SeqCst);
        std::mem::take(&mut lock(&self.new_lanes))
    }

    /// Lets the service thread look at waiting asks again.
    #[inline]
    pub fn nudge(&self) {
        if self.under_pressure.load(Ordering::Relaxed) {
            self.service_bell.ring();
        }
    }
}
