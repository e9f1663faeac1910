//! Memory that the driver allocates: on the device, imported from a peer, or pinned on the host.

use std::ffi::c_uint;
use std::sync::Arc;
use std::{ptr, slice};

use cudarc::driver::sys::{CU_MEMHOSTALLOC_PORTABLE, CUipcMem_flags, CUipcMemHandle};

use super::Gpu;
use super::driver::call;
use crate::error::{Error, ErrorKind, Result};

/// Smaller allocations share their pages with others, which an export would expose.
const DEVICE_PAGE: usize = 2 << 20;

/// A device allocation, or a peer's as mapped here. Drop it only once no work uses it.
pub struct DeviceMemory {
    gpu: Arc<Gpu>,
    address: u64,
    len: usize,
    is_imported: bool,
    is_owned: bool,
}

/// Host memory that the driver pinned. Drop it only once no work uses it.
pub struct PinnedBuffer {
    gpu: Arc<Gpu>,
    start: *mut u8,
    len: usize,
}

// SAFETY: it owns its bytes as a `Box<[u8]>` would, and any thread may free them.
unsafe impl Send for PinnedBuffer {}
// SAFETY: writing needs `&mut self`.
unsafe impl Sync for PinnedBuffer {}

impl Gpu {
    /// Takes whole pages of 2 MiB from the device, so that the memory can be exported.
    pub fn alloc(self: &Arc<Self>, len: usize) -> Result<DeviceMemory> {
        let size = len
            .max(1)
            .checked_next_multiple_of(DEVICE_PAGE)
            .unwrap_or(len);
        let mut address = 0;
        self.context
            // SAFETY: the pointer is to a local.
            .run(|driver| unsafe { call!(driver, cuMemAlloc_v2(&mut address, size)) })
            .map_err(|error| self.explain_refusal(error, size))?;
        Ok(DeviceMemory {
            gpu: self.clone(),
            address,
            len,
            is_imported: false,
            is_owned: true,
        })
    }

    fn explain_refusal(&self, error: Error, wanted: usize) -> Error {
        let mut doing = format!("allocating {wanted} bytes on {}", self.device());
        if error.kind() == ErrorKind::OutOfMemory {
            let (mut free, mut total) = (0, 0);
            let asked = self.context.run(|driver| {
                // SAFETY: the pointers are to locals.
                unsafe { call!(driver, cuMemGetInfo_v2(&mut free, &mut total)) }
            });
            if asked.is_ok() {
                doing += &format!(", which has {free} of {total} available");
            }
        }
        error.context(doing)
    }

    /// Maps what another process exported. Success does not prove that the bytes are shared.
    pub fn import(self: &Arc<Self>, handle: &[u8; 64], len: usize) -> Result<DeviceMemory> {
        let handle = CUipcMemHandle {
            reserved: bytemuck::cast(*handle),
        };
        let flags = CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as c_uint;
        let mut address = 0;
        self.context.run(|driver| {
            // SAFETY: the pointer is to a local, and the driver validates the handle.
            unsafe { call!(driver, cuIpcOpenMemHandle_v2(&mut address, handle, flags)) }
        })?;
        Ok(DeviceMemory {
            gpu: self.clone(),
            address,
            len,
            is_imported: true,
            is_owned: true,
        })
    }

    /// Zeroed host memory, pinned for every context.
    pub fn alloc_host(self: &Arc<Self>, len: usize) -> Result<PinnedBuffer> {
        let mut start = ptr::null_mut();
        self.context.run(|driver| {
            // SAFETY: the pointer is to a local.
            unsafe {
                call!(
                    driver,
                    cuMemHostAlloc(&mut start, len.max(1), CU_MEMHOSTALLOC_PORTABLE)
                )
            }
            .map_err(|error| error.context(format_args!("allocating {len} pinned bytes")))
        })?;
        let start = start.cast::<u8>();
        // SAFETY: the allocation has `len` bytes.
        unsafe { start.write_bytes(0, len) };
        Ok(PinnedBuffer {
            gpu: self.clone(),
            start,
            len,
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

    /// Leaves the memory to the end of the process, because work may still be using it.
    pub fn leak(&mut self) {
        self.is_owned = false;
    }

    /// Frees or closes it now. Returns false if the driver did not.
    pub fn release(&mut self) -> bool {
        // SAFETY: the address came from the call that this one undoes, and that is done once.
        std::mem::take(&mut self.is_owned)
            && self.gpu.context.clean_up(|driver| unsafe {
                match self.is_imported {
                    true => call!(driver, cuIpcCloseMemHandle(self.address)),
                    false => call!(driver, cuMemFree_v2(self.address)),
                }
            })
    }

    /// A handle for [`Gpu::import`]. The memory must outlive every import.
    pub fn export(&self) -> Result<[u8; 64]> {
        let mut handle = CUipcMemHandle { reserved: [0; 64] };
        self.gpu.context.run(|driver| {
            // SAFETY: the pointer is to a local, and the address is an allocation's base.
            unsafe { call!(driver, cuIpcGetMemHandle(&mut handle, self.address)) }
        })?;
        Ok(bytemuck::cast(handle.reserved))
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.release();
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
        let start = self.start.cast();
        // SAFETY: the pointer came from `cuMemHostAlloc`.
        self.gpu
            .context
            .clean_up(|driver| unsafe { call!(driver, cuMemFreeHost(start)) });
    }
}
