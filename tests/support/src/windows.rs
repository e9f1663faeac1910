//! Counters of what this process has open.

use windows_sys::Win32::Foundation::GetHandleInformation;
use windows_sys::Win32::System::Memory::{MEM_MAPPED, MEMORY_BASIC_INFORMATION, VirtualQuery};

/// The handles that this process has open. Wine keeps no count, so each number is tried.
pub fn handles() -> usize {
    // SAFETY: asking about a handle that is not open only fails.
    let is_open = |&number: &usize| unsafe { GetHandleInformation(number as _, &mut 0) != 0 };
    (4..8192).step_by(4).filter(is_open).count()
}

/// The bytes in this process's views of sections.
pub fn mapped_bytes() -> usize {
    let (mut region, mut next, mut bytes) = (MEMORY_BASIC_INFORMATION::default(), 0, 0);
    // SAFETY: the buffer has the stated size, and the memory is not touched.
    while unsafe { VirtualQuery(next as _, &mut region, size_of_val(&region)) } != 0 {
        next += region.RegionSize;
        if region.Type == MEM_MAPPED {
            bytes += region.RegionSize;
        }
    }
    bytes
}
