//! Streaming stores on 64-bit Arm.

use std::arch::asm;

use super::{Kernel, LINE};

/// The kernels that this processor can run. Every one has NEON.
#[inline]
pub(super) fn kernels() -> impl Iterator<Item = Kernel> {
    [neon as Kernel].into_iter()
}

/// `stnp` is ordered like any store, so the release that posts the batch covers it.
#[inline]
pub(super) fn fence() {}

/// Starts to load a cache line. Any address will do.
#[inline]
pub(crate) fn prefetch(address: usize) {
    // SAFETY: a prefetch never faults, and changes nothing.
    unsafe { asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags)) }
}

/// Starts to take a cache line from the other cores, so that a store to it will not wait.
#[inline]
pub(crate) fn prefetch_for_write(address: usize) {
    // SAFETY: a prefetch never faults, and changes nothing.
    unsafe { asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, preserves_flags)) }
}

/// # Safety
/// As for [`Kernel`].
unsafe fn neon(dst: *mut u8, src: *const u8, lines: usize) {
    for line in 0..lines {
        // SAFETY: this reads and writes one line within the caller's ranges. A prefetch never
        // faults, so it may pass the end of the source.
        unsafe {
            asm!(
                "prfm pldl1strm, [{src}, #1024]",
                "ldp {a:q}, {b:q}, [{src}]",
                "ldp {c:q}, {d:q}, [{src}, #32]",
                "stnp {a:q}, {b:q}, [{dst}]",
                "stnp {c:q}, {d:q}, [{dst}, #32]",
                src = in(reg) src.add(line * LINE),
                dst = in(reg) dst.add(line * LINE),
                a = out(vreg) _,
                b = out(vreg) _,
                c = out(vreg) _,
                d = out(vreg) _,
                options(nostack, preserves_flags),
            );
        }
    }
}
