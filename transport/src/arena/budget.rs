//! The account of one kind of memory.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What the arenas of a channel take, on the host or on devices.
#[derive(Debug)]
pub(crate) struct Budget {
    /// The option's name, for messages.
    pub name: &'static str,
    pub limit: usize,
    used: AtomicUsize,
    peak: AtomicUsize,
    arenas: AtomicUsize,
}

impl Budget {
    pub(crate) fn new(name: &'static str, limit: Option<usize>) -> Self {
        Self {
            name,
            limit: limit.unwrap_or(usize::MAX),
            used: 0.into(),
            peak: 0.into(),
            arenas: 0.into(),
        }
    }

    pub(crate) fn add_arena(&self, bytes: usize) {
        self.arenas.fetch_add(1, Relaxed);
        self.peak
            .fetch_max(self.used.fetch_add(bytes, Relaxed) + bytes, Relaxed);
    }

    /// An arena gave some of its pages back.
    pub(crate) fn shrink(&self, bytes: usize) {
        self.used.fetch_sub(bytes, Relaxed);
    }

    pub(crate) fn remove_arena(&self, bytes: usize) {
        self.arenas.fetch_sub(1, Relaxed);
        self.shrink(bytes);
    }

    pub(crate) fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub(crate) fn room(&self) -> usize {
        self.limit.saturating_sub(self.used())
    }

    pub(crate) fn peak(&self) -> usize {
        self.peak.load(Relaxed)
    }

    pub(crate) fn arenas(&self) -> usize {
        self.arenas.load(Relaxed)
    }
}
