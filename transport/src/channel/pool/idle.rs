//! The idle receivers of a process keep one warm pool between them.

use super::Shared;
use crate::lock;
use crate::os::Origin;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};
use std::time::Instant;

const ACTIVE: u8 = 0;
/// Idle, with its pool kept.
const WARM: u8 = 1;
/// Idle, with its pool given back.
const SURPLUS: u8 = 2;

/// The receiver that last went idle with its pool kept, and when.
static KEPT: Mutex<Option<(Origin, Weak<Shared>, Instant)>> = Mutex::new(None);

#[derive(Default)]
pub struct Idleness {
    state: AtomicU8,
    last_went_idle: Mutex<Option<Instant>>,
}

impl Idleness {
    pub fn is_idle(&self) -> bool {
        self.state.load(SeqCst) != ACTIVE
    }

    pub(super) fn is_surplus(&self) -> bool {
        self.state.load(SeqCst) == SURPLUS
    }
}

impl Shared {
    /// Of two idle receivers, the one with the larger pool keeps it. If that one has stayed idle
    /// through a whole run of the other, it may be done with, and the other keeps its pool instead.
    pub fn set_idle(self: &Arc<Self>, is_idle: bool) {
        if self.idleness.is_idle() == is_idle {
            return;
        }
        if !is_idle {
            return self.idleness.state.store(ACTIVE, SeqCst);
        }
        let now = Instant::now();
        let last_went_idle = lock(&self.idleness.last_went_idle).replace(now);
        let mut state = SURPLUS;
        // Not waited for: a fork may have caught it locked.
        let mut kept = KEPT.try_lock();
        if let Ok(kept) = &mut kept {
            let rival = kept.as_ref().filter(|(origin, ..)| origin.is_here());
            let rival = rival.and_then(|(_, rival, since)| Some((rival.upgrade()?, *since)));
            let rival = rival.filter(|(rival, _)| rival.idleness.state.load(SeqCst) == WARM);
            let size = |shared: &Self| {
                shared.resources.host.budget.used() + shared.resources.device.budget.used()
            };
            let beats = |(rival, since): &(Arc<Self>, Instant)| {
                size(self) > size(rival) || last_went_idle > Some(*since)
            };
            if rival.as_ref().is_none_or(beats) {
                (**kept, state) = (Some((Origin::here(), Arc::downgrade(self), now)), WARM);
                if let Some((rival, _)) = rival {
                    _ = (rival.idleness.state).compare_exchange(WARM, SURPLUS, SeqCst, SeqCst);
                    rival.service_bell.ring();
                }
            }
        }
        self.idleness.state.store(state, SeqCst);
        self.service_bell.ring();
    }
}
