//! Streaming stores on x86-64.

use std::arch::x86_64::{
    _MM_HINT_T0, _mm_loadu_si128, _mm_prefetch, _mm_sfence, _mm_stream_si128, _mm256_loadu_si256,
    _mm256_stream_si256,
};

use super::{Kernel, LINE};

/// How far ahead of the loads the source is prefetched. The processor's own prefetcher stops at the
/// end of each page.
const AHEAD: usize = 32 * LINE;

/// The kernels that this processor can run, the fastest first.
#[inline]
pub(super) fn kernels() -> impl Iterator<Item = Kernel> {
    let wide = is_x86_feature_detected!("avx2").then_some(avx2 as Kernel);
    wide.into_iter().chain([sse2 as Kernel])
}

/// Makes streaming stores take effect before any later store, such as the one that posts the batch.
#[inline]
pub(super) fn fence() {
    // SAFETY: every x86-64 processor has SSE.
    unsafe { _mm_sfence() }
}

/// Starts to load a cache line. Any address will do.
#[inline]
pub(crate) fn prefetch(address: usize) {
    // SAFETY: every x86-64 processor has SSE, and a prefetch never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::without_provenance(address)) }
}

/// Starts to take a cache line from the other cores, so that a store to it will not wait.
#[inline]
pub(crate) fn prefetch_for_write(address: usize) {
    // SAFETY: a prefetch never faults, and an x86-64 processor that lacks this one skips it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags))
    }
}

macro_rules! kernel {
    ($name:ident, $feature:literal, $width:literal, $load:ident, $store:ident) => {
        /// # Safety
        /// As for [`Kernel`], on a processor that has the feature.
        #[target_feature(enable = $feature)]
        unsafe fn $name(dst: *mut u8, src: *const u8, lines: usize) {
            for line in 0..lines {
                // A prefetch never faults, so it may pass the end of the source.
                _mm_prefetch::<_MM_HINT_T0>(src.wrapping_add(line * LINE + AHEAD).cast());
                for part in 0..LINE / $width {
                    let at = line * LINE + part * $width;
                    // SAFETY: `at` is within both ranges, and keeps `dst` aligned to the vector.
                    unsafe { $store(dst.add(at).cast(), $load(src.add(at).cast())) }
                }
            }
        }
    };
}

kernel!(avx2, "avx2", 32, _mm256_loadu_si256, _mm256_stream_si256);
kernel!(sse2, "sse2", 16, _mm_loadu_si128, _mm_stream_si128);
