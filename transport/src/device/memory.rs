//! Memory that a driver allocates: on the device, imported from a peer, or pinned on the host.

use std::sync::Arc;
use std::{ptr, slice};

use super::gpu::{Gpu, clean_up};
use crate::error::{Error, ErrorKind, Result};
use crate::os::Origin;

/// Smaller allocations share their pages with others, which an export would expose.
const DEVICE_PAGE: usize = 2 << 20;

/// A device allocation, or a peer's as mapped here. Drop it only once no work uses it.
pub struct DeviceMemory {
    gpu: Arc<Gpu>,
    address: u64,
    len: usize,
    ownership: Ownership,
    origin: Origin,
}

enum Ownership {
    Allocated,
    Imported,
    Released,
}

/// Host memory that the driver pinned. Drop it only once no work uses it.
pub struct PinnedBuffer {
    gpu: Arc<Gpu>,
    start: *mut u8,
    len: usize,
    origin: Origin,
}

// SAFETY: it owns its bytes as a `Box<[u8]>` would, and any thread may free them.
unsafe impl Send for PinnedBuffer {}
// SAFETY: writing needs `&mut self`.
unsafe impl Sync for PinnedBuffer {}

impl Gpu {
    /// Takes whole pages of 2 MiB from the device, so that the memory can be exported.
    pub fn alloc(self: &Arc<Self>, len: usize) -> Result<DeviceMemory> {
        let size = len.max(1).checked_next_multiple_of(DEVICE_PAGE);
        let size = size.unwrap_or(len);
        let address = self.runtime.alloc(size);
        let address = address.map_err(|error| self.explain_refusal(error, size))?;
        Ok(self.memory_at(address, len, Ownership::Allocated))
    }

    fn explain_refusal(&self, error: Error, wanted: usize) -> Error {
        let mut doing = format!("allocating {wanted} bytes on {}", self.device());
        if error.kind() == ErrorKind::OutOfMemory
            && let Ok((free, total)) = self.runtime.memory_info()
        {
            doing += &format!(", which has {free} of {total} available");
        }
        error.context(doing)
    }

    /// Maps what another process exported. Success does not prove that the bytes are shared.
    pub fn import(self: &Arc<Self>, handle: &[u8; 64], len: usize) -> Result<DeviceMemory> {
        Ok(self.memory_at(self.runtime.import(handle)?, len, Ownership::Imported))
    }

    fn memory_at(self: &Arc<Self>, address: u64, len: usize, ownership: Ownership) -> DeviceMemory {
        DeviceMemory {
            gpu: self.clone(),
            address,
            len,
            ownership,
            origin: Origin::here(),
        }
    }

    /// Zeroed host memory, pinned for every device.
    pub fn alloc_host(self: &Arc<Self>, len: usize) -> Result<PinnedBuffer> {
        let start = (self.runtime.alloc_host(len.max(1)))
            .map_err(|error| error.context(format_args!("allocating {len} pinned bytes")))?;
        // SAFETY: the allocation has `len` bytes.
        unsafe { start.write_bytes(0, len) };
        Ok(PinnedBuffer {
            gpu: self.clone(),
            start,
            len,
            origin: Origin::here(),
        })
    }
}

impl DeviceMemory {
    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Closes an import now. Returns false if the driver did not.
    pub fn close(&mut self) -> bool {
        let was_open = matches!(self.ownership, Ownership::Imported);
        if was_open {
            self.ownership = Ownership::Released;
        }
        // SAFETY: the address came from `import`, and is closed once.
        was_open
            && clean_up(self.origin, || unsafe {
                self.gpu.runtime.close_import(self.address)
            })
    }

    /// A handle for [`Gpu::import`]. The memory must outlive every import.
    pub fn export(&self) -> Result<[u8; 64]> {
        self.gpu.runtime.export(self.address)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let (origin, address) = (self.origin, self.address);
        match self.ownership {
            Ownership::Allocated => self.gpu.tear_down(move |gpu| {
                // SAFETY: the address came from `alloc`.
                clean_up(origin, || unsafe { gpu.runtime.free(address) });
            }),
            _ => _ = self.close(),
        }
    }
}

impl PinnedBuffer {
    pub fn as_mut_slice(&mut self) -> &mut [u8] {
        // SAFETY: the allocation has `len` initialised bytes, and `self` is borrowed uniquely.
        unsafe { slice::from_raw_parts_mut(self.start, self.len) }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        let (origin, start) = (self.origin, self.start.expose_provenance());
        self.gpu.tear_down(move |gpu| {
            let start = ptr::with_exposed_provenance_mut(start);
            // SAFETY: the pointer came from `alloc_host`.
            clean_up(origin, || unsafe { gpu.runtime.free_host(start) });
        });
    }
}
