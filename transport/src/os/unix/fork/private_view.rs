//! Turns a shared mapping into a copy-on-write one in forked children, so that a child's writes
//! stay its own. No byte is copied at the fork.

pub(super) use platform::*;

#[cfg(target_os = "linux")]
mod platform {
    use crate::os::unix::page::page_size;
    use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
    use std::num::NonZeroUsize;
    use std::os::fd::AsFd;
    use std::ptr::NonNull;

    /// A mapping of a file's first page, which is never touched.
    pub(in crate::os) struct Page(NonNull<libc::c_void>);

    // SAFETY: a mapping belongs to the process, and nothing reads or writes through this one.
    unsafe impl Send for Page {}

    impl Page {
        pub(in crate::os) fn map(file: impl AsFd, flags: MapFlags) -> nix::Result<Self> {
            let len = NonZeroUsize::new(page_size()).unwrap_or(NonZeroUsize::MIN);
            // SAFETY: the kernel picks the address, so nothing that exists is replaced.
            unsafe { mmap(None, len, ProtFlags::PROT_READ, flags, file, 0) }.map(Self)
        }
    }

    impl Drop for Page {
        fn drop(&mut self) {
            // SAFETY: nothing refers to the page.
            let _ = unsafe { munmap(self.0, page_size()) };
        }
    }

    /// A private mapping of one page, which a child stretches over the shared mapping. Mapping the
    /// file afresh would need a descriptor for every arena in which a tensor is still held.
    pub(in crate::os) struct PrivateView {
        seed: Page,
        start: usize,
        len: usize,
    }

    impl PrivateView {
        pub(in crate::os) fn new(file: impl AsFd, start: *mut u8, len: usize) -> nix::Result<Self> {
            Ok(Self {
                seed: Page::map(file, MapFlags::MAP_PRIVATE | MapFlags::MAP_NORESERVE)?,
                start: start.expose_provenance(),
                len: len.next_multiple_of(page_size()),
            })
        }

        /// # Safety
        /// Call this once, in a new child that has the shared mapping, and never drop `self` there.
        pub(in crate::os) unsafe fn install(&self) {
            let start = std::ptr::with_exposed_provenance_mut::<libc::c_void>(self.start);
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            // SAFETY: the new mapping shows the same bytes as the one that it replaces.
            unsafe {
                let moved = libc::mremap(self.seed.0.as_ptr(), page_size(), self.len, flags, start);
                // If the kernel refuses, a write must fault and not reach the parent.
                let write = if moved == start { libc::PROT_WRITE } else { 0 };
                libc::mprotect(start, self.len, libc::PROT_READ | write);
            }
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod platform {
    use std::os::fd::AsFd;

    /// macOS cannot map shared memory privately, but can be told what a child inherits.
    pub(in crate::os) struct PrivateView;

    impl PrivateView {
        pub(in crate::os) fn new(_: impl AsFd, start: *mut u8, len: usize) -> nix::Result<Self> {
            // SAFETY: the call changes nothing in this process.
            let result = unsafe { libc::minherit(start.cast(), len, libc::VM_INHERIT_COPY) };
            nix::errno::Errno::result(result).map(|_| Self)
        }

        /// # Safety
        /// None is needed, since the kernel has done the work.
        pub(in crate::os) unsafe fn install(&self) {}
    }
}
