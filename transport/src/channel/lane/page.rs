//! The layout of a lane's shared page. Changing it changes [`VERSION`](super::protocol::VERSION).

use super::loan_word::LoanWord;
use super::ring::Ring;
use super::sleep::SleepFlag;
use crate::error::Result;
use crate::os::{Handle, Mapping, Segment};
use std::marker::PhantomData;
use std::mem::offset_of;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};

/// The most arenas that one sender can have mapped.
pub const SLOTS: usize = 1024;
const RING_WORDS: usize = 8192;

/// Keeps a value on cache lines of its own. x86 fetches lines in pairs, and Apple's are 128 bytes.
#[repr(C, align(128))]
pub struct Apart<T>(T);

impl<T> Deref for Apart<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.0
    }
}

/// A yes or no that the peer may have set to any number, unlike an `AtomicBool`.
#[repr(transparent)]
pub struct Flag(AtomicU32);

impl Flag {
    pub fn set(&self) {
        self.0.store(1, Ordering::SeqCst);
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::SeqCst) == 1
    }

    #[inline]
    pub fn take(&self) -> bool {
        self.is_set() && self.0.swap(0, Ordering::SeqCst) == 1
    }
}

/// One side's progress through a ring, and through the batches on it.
#[repr(C)]
pub struct Progress {
    position: AtomicU64,
    pub batches: AtomicU64,
}

/// What changes at most once, or seldom.
#[repr(C)]
pub struct Status {
    /// The sender closed in good order.
    pub sender_done: Flag,
    /// The sender has closed and has no block left to write.
    pub handed_back: Flag,
    /// The receiver closed in good order.
    pub receiver_done: Flag,
    /// The receiver has more for the return ring than it could hold.
    pub backlog: Flag,
}

/// Only atomics, for which any bytes are valid, and zeros are the start.
#[repr(C)]
pub struct Page {
    pub posted: Apart<Progress>,
    pub delivered: Apart<Progress>,
    return_tail: Apart<AtomicU64>,
    return_head: Apart<AtomicU64>,
    pub receiver_asleep: Apart<SleepFlag>,
    pub sender_asleep: Apart<SleepFlag>,
    pub status: Apart<Status>,
    pub loans: [LoanWord; SLOTS],
    /// The device arena that the sender may have open in each slot, or zero.
    pub imports: [AtomicU64; SLOTS],
    batch_words: [AtomicU64; RING_WORDS],
    return_words: [AtomicU64; RING_WORDS],
}

const _: () = {
    assert!(offset_of!(Page, loans) == 7 * 128);
    assert!(offset_of!(Page, batch_words) == 7 * 128 + 16 * SLOTS);
    assert!(size_of::<Page>() == 7 * 128 + 16 * SLOTS + 16 * RING_WORDS);
    assert!(RING_WORDS.is_power_of_two());
};

impl Page {
    /// Manifests, from the sender.
    #[inline]
    pub fn batch_ring(&self) -> Ring<'_> {
        Ring {
            head: &self.delivered.position,
            tail: &self.posted.position,
            words: &self.batch_words,
        }
    }

    /// Releases, loans and messages, from the receiver.
    #[inline]
    pub fn return_ring(&self) -> Ring<'_> {
        Ring {
            head: &self.return_head,
            tail: &self.return_tail,
            words: &self.return_words,
        }
    }
}

/// The layout of a shared page.
///
/// # Safety
/// Any bytes must be a valid value, even while another process changes them.
pub unsafe trait AnyBytes {}

// SAFETY: the page consists of integer atomics.
unsafe impl AnyBytes for Page {}

/// A mapped page.
#[derive(Debug)]
pub struct SharedPage<T = Page>(Mapping, PhantomData<T>);

impl<T: AnyBytes> SharedPage<T> {
    pub fn create() -> Result<(Self, Segment)> {
        let segment = Segment::create_anonymous(size_of::<T>())?;
        segment.reserve()?;
        Ok((Self::map(&segment)?, segment))
    }

    pub fn open(handle: Handle) -> Result<Self> {
        Self::map(&Segment::from_handle(handle, size_of::<T>())?)
    }

    fn map(segment: &Segment) -> Result<Self> {
        let mapping = segment.map()?;
        mapping.prefault(0..mapping.len());
        Ok(Self(mapping, PhantomData))
    }
}

impl<T: AnyBytes> Deref for SharedPage<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is page-aligned and as long as a `T`, which is valid for any bytes.
        unsafe { &*self.0.as_ptr().cast() }
    }
}
