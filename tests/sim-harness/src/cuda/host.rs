//! Host memory that asynchronous copies may use at any time.

use std::alloc::{Layout, alloc_zeroed};

use super::{Result, Stream, call, output};

/// A range of host memory. Those made here are never freed, so no copy can outlive them.
#[derive(Clone, Copy, Debug)]
pub struct Host {
    address: usize,
    len: usize,
}

impl Host {
    /// Page-aligned pageable memory, full of `byte`.
    pub fn pageable(len: usize, byte: u8) -> Self {
        let layout = Layout::from_size_align(len.max(1), 1 << 16).expect("a modest length");
        // SAFETY: the layout is not empty.
        let address = unsafe { alloc_zeroed(layout) } as usize;
        assert_ne!(address, 0, "out of memory");
        let host = Self { address, len };
        host.fill(byte);
        host
    }

    /// The same, registered as portable.
    pub fn registered(len: usize, byte: u8) -> Result<Self> {
        let host = Self::pageable(len, byte);
        host.register(1).map(|()| host)
    }

    /// Memory from `cuMemHostAlloc`, full of `byte`. It lasts as long as the current context.
    pub fn pinned(len: usize, byte: u8) -> Result<Self> {
        let address =
            output(|out| call!(cuMemHostAlloc(out => *mut usize, len => usize, 1 => u32)))?;
        let host = Self { address, len };
        host.fill(byte);
        Ok(host)
    }

    /// Someone else's memory, such as a tensor's.
    ///
    /// # Safety
    /// The range must be valid whenever this value, or a copy issued through it, touches it.
    pub unsafe fn from_raw(pointer: *const u8, len: usize) -> Self {
        Self {
            address: pointer as usize,
            len,
        }
    }

    /// The first byte's address.
    pub fn address(self) -> u64 {
        self.address as u64
    }

    /// `len` bytes from `offset`.
    pub fn part(self, offset: usize, len: usize) -> Self {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "outside the range"
        );
        Self {
            address: self.address + offset,
            len,
        }
    }

    /// Sets every byte, now.
    pub fn fill(self, byte: u8) {
        // SAFETY: the range is valid, and no reference to it exists.
        unsafe { (self.address as *mut u8).write_bytes(byte, self.len) };
    }

    /// The bytes as they are now.
    pub fn to_vec(self) -> Vec<u8> {
        // SAFETY: the range is valid.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }.to_vec()
    }

    /// `cuMemHostRegister`.
    pub fn register(self, flags: u32) -> Result {
        call!(cuMemHostRegister_v2(self.address => usize, self.len => usize, flags => u32))
    }

    /// `cuMemHostUnregister`.
    pub fn unregister(self) -> Result {
        call!(cuMemHostUnregister(self.address => usize))
    }

    /// `cuMemFreeHost`.
    ///
    /// # Safety
    /// Nothing may touch the range afterwards.
    pub unsafe fn free(self) -> Result {
        call!(cuMemFreeHost(self.address => usize))
    }

    /// `cuMemcpyHtoDAsync` from this range.
    pub fn upload(self, target: u64, stream: Stream) -> Result {
        call!(cuMemcpyHtoDAsync_v2(target => u64, self.address => usize, self.len => usize, stream => Stream))
    }

    /// `cuMemcpyDtoHAsync` into this range.
    pub fn download(self, source: u64, stream: Stream) -> Result {
        call!(cuMemcpyDtoHAsync_v2(self.address => usize, source => u64, self.len => usize, stream => Stream))
    }
}
