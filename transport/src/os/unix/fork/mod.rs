//! Keeps a fork from changing anything.
//!
//! The child closes our descriptors, so that it keeps no lane or name alive, and every inherited
//! handle turns inert. Its mappings of received blocks turn copy-on-write. The parent watches each
//! child, to learn for how long it may still read the blocks that user code held.

mod child_watch;
mod private_view;

use crate::error::{Result, bail};
use crate::os::names;
use child_watch::{ChildToken, ChildWatch};
use private_view::PrivateView;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard};

/// How many forks lie between the first process and this one.
static DEPTH: AtomicU64 = AtomicU64::new(0);
/// Advances before and after each fork, so it is odd while one is under way.
static FORK_CLOCK: AtomicU64 = AtomicU64::new(0);
static TOKEN: AtomicU64 = AtomicU64::new(0);

/// Held across every fork, so that a child never meets it locked or half changed.
static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    descriptors: BTreeMap::new(),
    private_views: BTreeMap::new(),
    children: Vec::new(),
    child_token: None,
});

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Registry>>>> =
        const { Cell::new(None) };
}

pub(super) struct Registry {
    /// Our open descriptors, and whether user code knows the number.
    pub(super) descriptors: BTreeMap<RawFd, bool>,
    /// For each mapping of received blocks, by its address, what replaces it in a child.
    private_views: BTreeMap<usize, PrivateView>,
    children: Vec<Child>,
    /// Present during a fork.
    child_token: Option<ChildToken>,
}

/// A child that has inherited mappings of received blocks.
struct Child {
    /// The fork clock during its fork.
    forked_at: u64,
    watch: ChildWatch,
}

pub(super) fn registry() -> MutexGuard<'static, Registry> {
    crate::lock(&REGISTRY)
}

/// Makes a mapping copy-on-write in every child that is forked from now on.
///
/// # Safety
/// `start` must map the first `len` bytes of `file` until [`remove_private_mapping`].
pub(super) unsafe fn add_private_mapping(
    file: impl AsFd,
    start: *mut u8,
    len: usize,
) -> nix::Result<()> {
    // Under the lock, or a child could inherit a view that it does not know of.
    let mut registry = registry();
    let view = PrivateView::new(file, start, len)?;
    registry.private_views.insert(start.addr(), view);
    Ok(())
}

pub(super) fn remove_private_mapping(start: *mut u8) {
    let mut registry = registry();
    registry.private_views.remove(&start.addr());
    // A watch holds a descriptor, and is needed only while its child can keep a block from reuse.
    let has_blocks = !registry.private_views.is_empty();
    (registry.children).retain(|child| has_blocks && child.watch.is_alive());
}

extern "C" fn before_fork() {
    let mut registry = registry();
    let forked_at = FORK_CLOCK.fetch_add(1, Ordering::SeqCst) + 1;
    registry.children.retain(|child| child.watch.is_alive());
    // Whether or not a block is held now: another thread may receive one before the fork happens.
    if !registry.private_views.is_empty() {
        let (watch, token) = ChildWatch::new();
        registry.children.push(Child { forked_at, watch });
        registry.child_token = token;
    }
    FORKING.set(Some(ManuallyDrop::new(registry)));
}

/// Ends a fork on either side, and takes over the lock from [`before_fork`].
fn after_fork() -> Option<MutexGuard<'static, Registry>> {
    let registry = FORKING.take().map(ManuallyDrop::into_inner)?;
    FORK_CLOCK.fetch_add(1, Ordering::SeqCst);
    Some(registry)
}

extern "C" fn in_parent() {
    if let Some(mut registry) = after_fork() {
        registry.child_token = None;
    }
}

extern "C" fn in_child() {
    DEPTH.fetch_add(1, Ordering::Relaxed);
    TOKEN.store(0, Ordering::Relaxed);
    let Some(mut registry) = after_fork() else {
        return;
    };
    std::mem::forget(registry.child_token.take());
    registry.children.clear();
    // Freeing is not safe here under every allocator, so the old maps are leaked.
    for view in ManuallyDrop::new(std::mem::take(&mut registry.private_views)).values() {
        // SAFETY: the view was listed at the fork, so its mapping exists, and it is never dropped.
        unsafe { view.install() };
    }
    let descriptors = ManuallyDrop::new(std::mem::take(&mut registry.descriptors));
    for (&fd, &exposed) in descriptors.iter() {
        // SAFETY: the descriptor is ours, and its `Handle` is inert from here on.
        unsafe {
            libc::close(fd);
            // User code may still poll this number, so it must not come to mean another file.
            if exposed {
                let null = libc::open(c"/dev/null".as_ptr(), libc::O_RDONLY | libc::O_CLOEXEC);
                if null >= 0 && null != fd {
                    libc::fcntl(null, libc::F_DUPFD_CLOEXEC, fd);
                    libc::close(null);
                }
            }
        }
    }
}

/// The process that made a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Origin(u64);

impl Origin {
    pub(crate) fn here() -> Self {
        // Not a `Once`: a child forked in the middle of one would wait on it for ever.
        static INSTALLED: AtomicBool = AtomicBool::new(false);
        if !INSTALLED.load(Ordering::Relaxed) && !INSTALLED.swap(true, Ordering::Relaxed) {
            // SAFETY: the handlers are plain functions that live as long as this library.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        }
        Self(DEPTH.load(Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn is_here(self) -> bool {
        self.0 == DEPTH.load(Ordering::Relaxed)
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        if !self.is_here() {
            bail!(
                Forked,
                "this handle was made before a fork and acts only in the parent; make a new one in the child"
            );
        }
        Ok(())
    }
}

/// A number that tells this process from every other, whatever their pid namespaces.
pub(crate) fn process_token() -> Result<u64> {
    Origin::here();
    let fresh = names::random()? | 1;
    let known = TOKEN.compare_exchange(0, fresh, Ordering::Relaxed, Ordering::Relaxed);
    Ok(known.err().unwrap_or(fresh))
}

/// Says that user code can see a block, so that a child forked now can too. The block must lie in a
/// mapping from [`Segment::map_private_in_forks`](super::Segment::map_private_in_forks).
pub(crate) struct UserHold {
    since: u64,
}

impl UserHold {
    #[inline]
    pub(crate) fn begin() -> Self {
        Self {
            since: FORK_CLOCK.load(Ordering::SeqCst),
        }
    }

    /// Ends the hold, and names the forks that happened during it, if any.
    #[inline]
    pub(crate) fn end(self) -> Option<ForkMark> {
        let until = FORK_CLOCK.load(Ordering::SeqCst);
        (until != self.since || until % 2 == 1).then_some(ForkMark {
            since: self.since,
            until,
        })
    }
}

/// The children that were forked during one hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ForkMark {
    since: u64,
    until: u64,
}

impl ForkMark {
    /// Whether one of these children has neither exited nor called exec.
    pub(crate) fn has_living_child(self) -> bool {
        let during = |child: &Child| (self.since..=self.until).contains(&child.forked_at);
        let mut registry = registry();
        registry
            .children
            .retain(|c| !during(c) || c.watch.is_alive());
        registry.children.iter().any(during)
    }
}
