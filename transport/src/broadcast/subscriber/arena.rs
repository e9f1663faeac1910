//! An owner's arena as a reader has it mapped, and the way back of its blocks.

use crate::arena::{Accelerator, Block, BlockOwner, ReleaseQueue, SMALL_ALIGN, Span};
use crate::batch::manifest::BlockRef;
use crate::broadcast::lane::{Page, Release, reason};
use crate::channel::lane::{Producer, SharedPage};
use crate::device::HostRegion;
use crate::error::{Result, bail};
use crate::lock;
use crate::os::{self, Link, Mapping, Origin, Segment, UserHold};
use crate::step::Step;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

/// How often a thread looks at what wakes nobody: a forked child's end, or room for releases.
const LOOK: Duration = Duration::from_millis(50);

/// The reader's end of its lane. Held blocks keep it, since the link's end releases them all.
pub struct Lane {
    pub link: Link,
    pub page: SharedPage<Page>,
    origin: Origin,
    /// The release ring, and what it has had no room for.
    releases: Mutex<(Producer, VecDeque<Release>)>,
    has_backlog: AtomicBool,
}

impl Lane {
    pub fn new(link: Link, page: SharedPage<Page>) -> Arc<Self> {
        Arc::new(Self {
            link,
            page,
            origin: Origin::here(),
            releases: Mutex::default(),
            has_backlog: false.into(),
        })
    }

    /// Posts a release and the backlog before it, as far as the ring has room. True if all fitted.
    fn post(&self, release: Option<Release>) -> bool {
        let mut guard = lock(&self.releases);
        let (producer, backlog) = &mut *guard;
        backlog.extend(release);
        while let Some(next) = backlog.front().map(bytemuck::bytes_of)
            && let Ok(true) = producer.push(self.page.release_ring(), next, false)
        {
            backlog.pop_front();
        }
        let is_done = backlog.is_empty();
        // Under the lock, so that a backlog always has a thread.
        if is_done && release.is_none() {
            self.has_backlog.store(false, Relaxed);
        }
        drop(guard);
        Step::Released.reached();
        if self.page.service_asleep.claim_wake(reason::RELEASED) {
            self.wake_service();
        }
        is_done
    }

    /// Never waits: what a stopped owner has no room for is left to a thread.
    fn release(self: &Arc<Self>, release: Release) {
        if !self.post(Some(release)) && !self.has_backlog.swap(true, Relaxed) {
            let lane = Arc::downgrade(self);
            let _ = os::spawn_quiet("pinlane-release", move || {
                while lane.upgrade().is_some_and(|lane| !lane.post(None)) {
                    std::thread::sleep(LOOK);
                }
            });
        }
    }

    pub fn wake_service(&self) {
        // A full link has wake-ups enough, and a closed one has nobody to wake.
        let _ = self.link.send(&[0], &[]);
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        if self.origin.is_here() {
            self.link.shut_down();
        }
    }
}

pub struct ReaderArena {
    mapping: Arc<Mapping>,
    is_writable: bool,
    lane: Arc<Lane>,
    release_queue: Arc<ReleaseQueue>,
    pinned: OnceLock<Result<Arc<Accelerator>>>,
    /// The blocks that have been taken and not released.
    held: AtomicUsize,
    /// Notes the children that are forked while it is mapped.
    forks: Option<UserHold>,
}

impl ReaderArena {
    pub fn map(
        segment: &Segment,
        is_writable: bool,
        lane: &Arc<Lane>,
        release_queue: &Arc<ReleaseQueue>,
    ) -> Result<Arc<Self>> {
        let mapping = segment.map_private_in_forks()?;
        if !is_writable {
            mapping.set_writable(false)?;
        }
        Ok(Arc::new(Self {
            mapping: Arc::new(mapping),
            is_writable,
            lane: lane.clone(),
            release_queue: release_queue.clone(),
            pinned: OnceLock::new(),
            held: 0.into(),
            forks: Some(UserHold::begin()),
        }))
    }

    /// Takes over a block that a manifest names.
    pub fn accept(self: &Arc<Self>, named: &BlockRef, release: Release) -> Result<Block> {
        let BlockRef { offset, len, .. } = *named;
        let size = self.mapping.len() as u64;
        let is_inside = offset.checked_add(len).is_some_and(|end| end <= size);
        if !is_inside || len == 0 || !offset.is_multiple_of(SMALL_ALIGN as u64) {
            bail!(
                Protocol,
                "a manifest names {len} bytes at offset {offset} of an arena of {size} bytes"
            );
        }
        let span = Span {
            offset: offset as usize,
            len: len as usize,
            key: bytemuck::cast(release),
        };
        self.held.fetch_add(1, Relaxed);
        // SAFETY: the range lies in the arena, and its owner keeps it unchanged until its release.
        Ok(unsafe {
            Block::new(
                self.clone(),
                self.mapping.as_ptr().expose_provenance(),
                span,
            )
        })
    }

    fn region(&self) -> HostRegion {
        HostRegion::new(self.mapping.as_ptr(), self.mapping.len())
    }
}

impl BlockOwner for ReaderArena {
    fn release(&self, span: Span) {
        self.held.fetch_sub(1, Relaxed);
        self.lane.release(bytemuck::cast(span.key));
    }

    fn accelerator(&self) -> Option<&Arc<Accelerator>> {
        self.pinned.get()?.as_ref().ok()
    }

    fn is_read_only(&self) -> bool {
        !self.is_writable
    }

    fn release_queue(&self) -> Option<&Arc<ReleaseQueue>> {
        Some(&self.release_queue)
    }

    fn pin(&self, with: &Arc<Accelerator>) -> Result<()> {
        let register = || {
            // Not every driver can pin pages that are mapped for reading only.
            self.mapping.set_writable(true)?;
            with.register(self.region())?;
            self.mapping.keep_in_forks();
            Ok(with.clone())
        };
        let outcome = self.pinned.get_or_init(register);
        outcome.as_ref().map(drop).map_err(Clone::clone)
    }
}

impl Drop for ReaderArena {
    fn drop(&mut self) {
        if !self.lane.origin.is_here() {
            // No back end's code may run in a forked child.
            return std::mem::forget(self.pinned.take());
        }
        if let Some(accelerator) = self.accelerator() {
            accelerator.unregister(self.region(), self.mapping.clone());
        }
        // Blocks that were never released are a forked child's, so the link must outlast that child.
        if let (1.., Some(forks)) = (
            *self.held.get_mut(),
            self.forks.take().and_then(UserHold::end),
        ) {
            let kept = (self.lane.clone(), self.mapping.clone());
            let _ = os::spawn_quiet("pinlane-forks", move || {
                while forks.has_living_child() {
                    std::thread::sleep(LOOK);
                }
                drop(kept);
            });
        }
    }
}
