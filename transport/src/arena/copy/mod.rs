//! The copy kernels.
//!
//! A tensor that is larger than the writer's cache is filled with streaming stores. They write whole
//! cache lines without reading them first, and leave the cache to the source.

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(
    not(any(target_arch = "x86_64", target_arch = "aarch64")),
    path = "portable.rs"
)]
mod arch;

pub(crate) use arch::{prefetch, prefetch_for_write};

/// The bytes in a cache line, which is what a kernel moves in one step.
const LINE: usize = 64;

/// A smaller tensor may stay in the cache, where its reader will find it sooner.
const MIN_TOTAL: usize = 2 << 20;

/// In a shorter piece, the partial lines at its ends cost more than the whole ones save.
const MIN_PIECE: usize = 512;

/// The fence that ends a series of pieces waits for memory. Fewer bytes do not make up for it.
const MIN_SERIES: usize = 4096;

/// Copies `lines` cache lines from `src` to `dst` with streaming stores.
///
/// # Safety
/// Both ranges must be valid and apart, `dst` must be aligned to [`LINE`], and the thread must call
/// `arch::fence` before anything else touches `dst`.
type Kernel = unsafe fn(dst: *mut u8, src: *const u8, lines: usize);

/// Copies one piece of a tensor of `total` bytes, by the fastest means for those sizes.
///
/// # Panics
/// If the slices differ in length.
#[inline]
pub fn copy_bytes(dst: &mut [u8], src: &[u8], total: usize) {
    assert_eq!(
        dst.len(),
        src.len(),
        "the two sides of a copy differ in length"
    );
    let len = src.len();
    // SAFETY: the slices are equally long and cannot overlap, and `dst` outlives the copier.
    unsafe { Copier::new(len, len, total).copy(dst.as_mut_ptr(), src.as_ptr(), len) }
}

/// Copies a series of pieces, and pays only once, when it is dropped, for finishing streaming stores.
pub(super) struct Copier(Option<Kernel>);

impl Copier {
    /// A copier for `series` bytes in pieces of `piece` bytes, all part of a tensor of `total` bytes.
    #[inline]
    pub(super) fn new(piece: usize, series: usize, total: usize) -> Self {
        match total >= MIN_TOTAL && series >= MIN_SERIES && piece >= MIN_PIECE {
            true => Self(arch::kernels().next()),
            false => Self(None),
        }
    }

    /// # Safety
    /// As for [`std::ptr::copy_nonoverlapping`]. Nothing else may touch the bytes at `dst` until this
    /// thread has dropped the copier.
    #[inline]
    pub(super) unsafe fn copy(&self, dst: *mut u8, src: *const u8, len: usize) {
        let Some(kernel) = self.0 else {
            // SAFETY: the caller's promise.
            return unsafe { dst.copy_from_nonoverlapping(src, len) };
        };
        let head = (dst.addr().wrapping_neg() % LINE).min(len);
        let lines = (len - head) / LINE;
        let tail = head + lines * LINE;
        // SAFETY: the three parts make up the caller's range, the middle one is aligned or empty,
        // and `drop` fences.
        unsafe {
            dst.copy_from_nonoverlapping(src, head);
            kernel(dst.add(head), src.add(head), lines);
            dst.add(tail)
                .copy_from_nonoverlapping(src.add(tail), len - tail);
        }
    }
}

impl Drop for Copier {
    #[inline]
    fn drop(&mut self) {
        if self.0.is_some() {
            arch::fence();
        }
    }
}

#[cfg(test)]
mod tests;
