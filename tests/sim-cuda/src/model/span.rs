//! A run of bytes that work reads or writes, on the host or on a device.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use super::Memory;
use crate::os;

#[derive(Clone, Copy, PartialEq)]
pub enum Location {
    Device,
    Pinned,
    Pageable,
}

#[derive(Clone)]
pub struct Span {
    pub location: Location,
    /// The address by which the caller knows it.
    pub address: usize,
    /// Where the bytes really are in this process.
    pub bytes: Range<usize>,
    /// Keeps a device's bytes mapped.
    pub memory: Option<Arc<Memory>>,
}

impl Span {
    pub fn on_host(location: Location, address: usize, len: usize) -> Self {
        Self {
            location,
            address,
            bytes: address..address + len,
            memory: None,
        }
    }

    /// False for host memory that the caller has unmapped. Check it before touching the bytes.
    pub fn is_mapped(&self) -> bool {
        self.memory.is_some() || os::is_mapped(self.bytes.start, self.bytes.len())
    }

    /// Changes whenever a single word does, and almost surely otherwise.
    pub fn fingerprint(&self) -> u64 {
        let mix = |state: u64, word: u64| {
            (state ^ word)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .rotate_left(29)
        };
        let (blocks, tail) = self.as_slice().as_chunks::<32>();
        let mut lanes = [1, 2, 3, 4];
        for block in blocks {
            for (lane, &word) in lanes.iter_mut().zip(block.as_chunks().0) {
                *lane = mix(*lane, u64::from_ne_bytes(word));
            }
        }
        lanes
            .into_iter()
            .chain(tail.iter().map(|&byte| byte.into()))
            .fold(0, mix)
    }

    pub fn to_vec(&self) -> Vec<u8> {
        let mask = self.mask();
        self.as_slice().iter().map(|byte| byte ^ mask).collect()
    }

    /// Copies from a span of the same length.
    pub fn copy_from(&self, source: &Self) {
        if overlap(&self.bytes, &source.bytes) {
            self.write(&source.to_vec(), 0);
        } else {
            self.write(source.as_slice(), source.mask());
        }
    }

    /// Writes `bytes`, which are stored under `mask`.
    pub fn write(&self, bytes: &[u8], mask: u8) {
        let mask = mask ^ self.mask();
        self.modify(|target| {
            target
                .iter_mut()
                .zip(bytes)
                .for_each(|(target, byte)| *target = byte ^ mask)
        });
    }

    pub fn fill(&self, pattern: [u8; 4]) {
        let pattern = pattern.map(|byte| byte ^ self.mask());
        self.modify(|target| {
            let (words, tail) = target.as_chunks_mut();
            words.fill(pattern);
            tail.fill(pattern[0]);
        });
    }

    fn mask(&self) -> u8 {
        self.memory.as_ref().map_or(0, |memory| memory.mask)
    }

    fn as_slice(&self) -> &[u8] {
        // SAFETY: `memory` keeps a device's bytes mapped, and the caller of the driver vouches for the host's.
        unsafe { std::slice::from_raw_parts(self.bytes.start as *const u8, self.bytes.len()) }
    }

    fn modify(&self, change: impl FnOnce(&mut [u8])) {
        // SAFETY: as above; the driver's lock keeps out other work.
        change(unsafe {
            std::slice::from_raw_parts_mut(self.bytes.start as *mut u8, self.bytes.len())
        });
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let side = if self.location == Location::Device {
            "device"
        } else {
            "host"
        };
        write!(
            f,
            "{} bytes at {side} address {:#x}",
            self.bytes.len(),
            self.address
        )
    }
}

pub fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}
