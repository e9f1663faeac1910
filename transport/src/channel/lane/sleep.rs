//! The flag that spares a system call while the peer is awake.
//!
//! The sleeper raises the flag and then looks for work; the waker publishes work and then looks at
//! the flag. A full fence between the two steps on each side means that one of them sees the other.

use super::atomic::{
    AtomicU32,
    Ordering::{Relaxed, SeqCst},
    fence,
};

/// Zero, or the reasons for which its owner wants to be woken.
#[derive(Default)]
#[repr(transparent)]
pub struct SleepFlag(AtomicU32);

impl SleepFlag {
    /// The caller must look for work once more before it sleeps.
    #[inline]
    pub fn raise(&self, reasons: u32) {
        self.0.fetch_or(reasons, Relaxed);
        fence(SeqCst);
    }

    #[inline]
    pub fn lower(&self) {
        if self.0.load(Relaxed) != 0 {
            self.0.store(0, Relaxed);
        }
    }

    /// Call after publishing. If true, the caller must wake the owner; the flag is lowered, so that
    /// one wake-up serves several messages.
    #[inline]
    pub fn claim_wake(&self, reasons: u32) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) & reasons != 0 && self.0.swap(0, Relaxed) != 0
    }
}
