//! Device arenas that the receiver is done with, but that another process still has open.
//!
//! They may outlast their channel, so a thread of their own frees them. It runs only while there
//! are any. A forked child never gets here, since it cannot allocate device memory.

use crate::channel::lane::SharedPage;
use crate::device::DeviceMemory;
use crate::lock;
use crate::os::{self, Peer};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// The pause between two looks doubles from the first to the second, as a close wakes nobody.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(500));

static STILL_OPEN: Mutex<StillOpen> = Mutex::new(StillOpen {
    arenas: Vec::new(),
    has_thread: false,
});

struct StillOpen {
    arenas: Vec<(Arc<DeviceMemory>, Vec<Importer>)>,
    has_thread: bool,
}

/// A sender that was given an arena's handle.
pub(super) struct Importer {
    pub arena: u64,
    pub page: Arc<SharedPage>,
    pub slot: usize,
    pub peer: Peer,
}

impl Importer {
    fn has_it_open(&self) -> bool {
        self.page.imports[self.slot].load(SeqCst) == self.arena && !self.peer.is_gone()
    }

    /// Whether it has closed the arena or never opened it, and cannot open it any more.
    pub(super) fn is_done(&self) -> bool {
        let status = &self.page.status;
        let has_left = status.sender_done.is_set() || status.handed_back.is_set();
        self.peer.is_gone() || (has_left && !self.has_it_open())
    }
}

/// Keeps `memory`, which is on loan to nobody, for as long as an importer has it open.
pub(super) fn keep(memory: &Arc<DeviceMemory>, importers: Vec<Importer>) {
    if !importers.iter().any(Importer::has_it_open) {
        return;
    }
    let mut still_open = lock(&STILL_OPEN);
    still_open.arenas.push((memory.clone(), importers));
    // With no thread to be had, the arena is freed after a later call has started one, or at exit.
    still_open.has_thread =
        still_open.has_thread || os::spawn_quiet("pinlane-imports", watch).is_ok();
}

fn watch() {
    let mut pause = PAUSES.0;
    loop {
        std::thread::sleep(pause);
        pause = PAUSES.1.min(2 * pause);
        let mut still_open = lock(&STILL_OPEN);
        let closed: Vec<_> = (still_open.arenas)
            .extract_if(.., |(_, importers)| {
                !importers.iter().any(Importer::has_it_open)
            })
            .collect();
        let is_last = still_open.arenas.is_empty();
        still_open.has_thread = !is_last;
        drop(still_open);
        drop(closed);
        if is_last {
            return;
        }
    }
}
