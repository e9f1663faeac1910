//! The sizes of pages.

pub(crate) fn page_size() -> usize {
    // SAFETY: sysconf only reads a setting.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

/// The size of a huge page, if a segment of `len` bytes should lie in huge pages. They make
/// reserving the segment ten times cheaper, and mapping it again or freeing it nearly free.
pub(super) fn huge_page_for(len: usize) -> Option<usize> {
    // A huge page is what one page table of eight-byte entries maps.
    let huge = page_size() * (page_size() / 8);
    (cfg!(target_os = "linux") && len >= 2 * huge).then_some(huge)
}
