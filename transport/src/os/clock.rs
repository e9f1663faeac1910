//! A clock that is cheap enough to read for every batch.

use std::time::Duration;

/// The time since some fixed moment. It may lag by a scheduler's tick, which is 10 ms at most.
#[cfg(target_os = "linux")]
#[inline]
pub(crate) fn coarse_time() -> Duration {
    // SAFETY: zeros are a valid `timespec`, and the call writes only to that.
    let time = unsafe {
        let mut time = std::mem::zeroed();
        libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The time since some fixed moment.
#[cfg(not(target_os = "linux"))]
pub(crate) fn coarse_time() -> Duration {
    use std::time::Instant;
    static START: std::sync::LazyLock<Instant> = std::sync::LazyLock::new(Instant::now);
    START.elapsed()
}
