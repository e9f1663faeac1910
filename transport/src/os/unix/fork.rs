//! Keeps a fork from changing anything.
//!
//! The child closes our descriptors, so that it keeps no lane or name alive, and every inherited
//! handle turns inert. The parent learns, through a pipe, for how long each child may still read
//! the blocks that user code held.

use crate::error::{Result, bail};
use crate::os::names;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use std::cell::Cell;
use std::collections::BTreeMap;
use std::io::{PipeReader, PipeWriter};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// How many forks lie between the first process and this one.
static DEPTH: AtomicU64 = AtomicU64::new(0);
/// How many times this process has forked.
static FORKS: AtomicU64 = AtomicU64::new(0);
static USER_HOLDS: AtomicUsize = AtomicUsize::new(0);
static TOKEN: AtomicU64 = AtomicU64::new(0);

/// Held across every fork, so that a child never meets it locked or half changed.
static REGISTRY: Mutex<Registry> = Mutex::new(Registry {
    descriptors: BTreeMap::new(),
    children: Vec::new(),
    child_end: None,
});

thread_local! {
    static FORKING: Cell<Option<ManuallyDrop<MutexGuard<'static, Registry>>>> =
        const { Cell::new(None) };
}

pub(super) struct Registry {
    /// Our open descriptors, and whether user code knows the number.
    pub(super) descriptors: BTreeMap<RawFd, bool>,
    children: Vec<Child>,
    child_end: Option<PipeWriter>,
}

/// A child that was forked while user code held blocks.
struct Child {
    fork: u64,
    /// Reaches its end when the child exits or execs. With no pipe the child counts as alive for good.
    pipe: Option<PipeReader>,
}

impl Child {
    fn is_alive(&self) -> bool {
        self.pipe.as_ref().is_none_or(|pipe| {
            let mut entry = [PollFd::new(pipe.as_fd(), PollFlags::POLLIN)];
            let _ = poll(&mut entry, PollTimeout::ZERO);
            !entry[0]
                .revents()
                .is_some_and(|events| events.contains(PollFlags::POLLHUP))
        })
    }
}

pub(super) fn registry() -> MutexGuard<'static, Registry> {
    REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let mut registry = registry();
    let fork = FORKS.fetch_add(1, Ordering::SeqCst) + 1;
    registry.children.retain(Child::is_alive);
    if USER_HOLDS.load(Ordering::SeqCst) > 0 {
        let (pipe, child_end) = std::io::pipe().ok().unzip();
        registry.children.push(Child { fork, pipe });
        registry.child_end = child_end;
    }
    FORKING.set(Some(ManuallyDrop::new(registry)));
}

extern "C" fn in_parent() {
    if let Some(mut registry) = FORKING.take().map(ManuallyDrop::into_inner) {
        registry.child_end = None;
    }
}

extern "C" fn in_child() {
    DEPTH.fetch_add(1, Ordering::Relaxed);
    USER_HOLDS.store(0, Ordering::Relaxed);
    TOKEN.store(0, Ordering::Relaxed);
    let Some(mut registry) = FORKING.take().map(ManuallyDrop::into_inner) else {
        return;
    };
    std::mem::forget(registry.child_end.take());
    registry.children.clear();
    // Freeing is not safe here under every allocator, so the old map is leaked.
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

/// Says that user code can see a block, so that a child forked now can too.
pub(crate) struct UserHold {
    since: u64,
}

impl UserHold {
    #[inline]
    pub(crate) fn begin() -> Self {
        USER_HOLDS.fetch_add(1, Ordering::SeqCst);
        Self {
            since: FORKS.load(Ordering::SeqCst),
        }
    }

    /// Ends the hold, and names the forks that happened during it, if any.
    #[inline]
    pub(crate) fn end(self) -> Option<ForkMark> {
        let until = FORKS.load(Ordering::SeqCst);
        USER_HOLDS.fetch_sub(1, Ordering::SeqCst);
        (until != self.since).then_some(ForkMark {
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
    /// Whether one of them has neither exited nor called exec.
    pub(crate) fn has_living_child(self) -> bool {
        let during = |child: &Child| self.since < child.fork && child.fork <= self.until;
        let mut registry = registry();
        registry.children.retain(|c| !during(c) || c.is_alive());
        registry.children.iter().any(during)
    }
}
