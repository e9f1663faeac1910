//! Descriptors that a forked child does not inherit.

use super::fork::{Origin, registry};
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

/// An open descriptor. It is closed in a forked child, where dropping it does nothing.
#[derive(Debug)]
pub(crate) struct Handle {
    fd: ManuallyDrop<OwnedFd>,
    origin: Origin,
}

impl Handle {
    /// Runs `open`, which must not block, with no fork between it and the registration.
    pub(super) fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let mut handle = None;
        Self::open_many(|fds| open().map(|fd| fds.push(fd)), |h| handle = Some(h))?;
        Ok(handle.expect("one descriptor was pushed"))
    }

    /// Like [`Self::open`], for a call that yields any number of descriptors.
    pub(super) fn open_many<T, E>(
        open: impl FnOnce(&mut Vec<OwnedFd>) -> Result<T, E>,
        mut keep: impl FnMut(Self),
    ) -> Result<T, E> {
        let origin = Origin::here();
        let mut fds = Vec::new();
        let mut registry = registry();
        let result = open(&mut fds);
        let numbers = fds.iter().map(|fd| (fd.as_raw_fd(), false));
        registry.descriptors.extend(numbers);
        drop(registry);
        for fd in fds {
            keep(Self {
                fd: ManuallyDrop::new(fd),
                origin,
            });
        }
        result
    }

    pub(super) fn origin(&self) -> Origin {
        self.origin
    }

    /// Hands the descriptor's number to user code.
    pub(super) fn expose(&self) -> Exposed<'_> {
        if self.origin.is_here() {
            registry().descriptors.insert(self.fd.as_raw_fd(), true);
        }
        Exposed(self.fd.as_fd())
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.origin.is_here() {
            let mut registry = registry();
            registry.descriptors.remove(&self.fd.as_raw_fd());
            // SAFETY: this is the only place that drops the descriptor.
            unsafe { ManuallyDrop::drop(&mut self.fd) };
        }
    }
}

/// What an event loop can wait on.
pub(crate) struct Exposed<'a>(pub(crate) BorrowedFd<'a>);

impl Exposed<'_> {
    pub(crate) fn raw(&self) -> i64 {
        self.0.as_raw_fd().into()
    }
}

/// Gives a type that has a `pollable()` method the platform's traits for event loops.
macro_rules! impl_pollable {
    ($type:ty) => {
        impl std::os::fd::AsFd for $type {
            fn as_fd(&self) -> std::os::fd::BorrowedFd<'_> {
                self.pollable().0
            }
        }

        impl std::os::fd::AsRawFd for $type {
            fn as_raw_fd(&self) -> std::os::fd::RawFd {
                self.pollable().0.as_raw_fd()
            }
        }
    };
}
pub(crate) use impl_pollable;
