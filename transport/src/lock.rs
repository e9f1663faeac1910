//! Locking inside one process.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning: a release must work while a panic unwinds, and no guarded state is left half
/// changed by one.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
