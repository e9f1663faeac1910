//! What the application's threads and the service thread both see.

use super::Lane;
use super::idle::Idleness;
use super::policy::snapshot::Awaited;
use crate::channel::ReceiverOptions;
use crate::delivery::Resources;
use crate::error::Result;
use crate::lock;
use crate::os::{Bell, BellSet};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

/// How [`Awaited`] is kept in one word. Lane ids start at 1, and never reach `LATER`.
const ANY_LANE: u64 = 0;
const LATER: u64 = 1 << 63;

pub struct Shared {
    pub resources: Arc<Resources>,
    pub pinned_bytes: AtomicUsize,
    pub receiver_bell: Arc<Bell>,
    /// The receiver's own bell and those of the lanes.
    pub bells: BellSet,
    pub service_bell: Arc<Bell>,
    pub closing: AtomicBool,
    /// The receiver's descriptor should become readable in a moment, for another look at fences.
    pub wants_reminder: AtomicBool,
    /// An ask is waiting or a limit is passed, so a release should reach the service thread.
    pub under_pressure: AtomicBool,
    /// What the budgets do not show yet: the helper's jobs, and retired arenas that are empty.
    pub(super) changes: AtomicUsize,
    pub idleness: Idleness,
    awaited: AtomicU64,
    /// Batches delivered, ever.
    pub batches: AtomicU64,
    new_lanes: Mutex<Vec<Arc<Lane>>>,
    has_new_lanes: AtomicBool,
}

impl Shared {
    pub fn new(options: &ReceiverOptions, receiver_bell: Arc<Bell>) -> Result<Arc<Self>> {
        let bells = BellSet::new()?;
        bells.add(&receiver_bell)?;
        let service_bell = Arc::new(Bell::new()?);
        let resources = Resources::new(&options.delivery, receiver_bell.clone())
            .with_pool(options.memory_limit, service_bell.clone());
        Ok(Arc::new(Self {
            resources: Arc::new(resources),
            pinned_bytes: 0.into(),
            receiver_bell,
            bells,
            service_bell,
            closing: false.into(),
            wants_reminder: false.into(),
            under_pressure: false.into(),
            changes: 0.into(),
            idleness: Idleness::default(),
            awaited: ANY_LANE.into(),
            batches: 0.into(),
            new_lanes: Mutex::default(),
            has_new_lanes: false.into(),
        }))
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
