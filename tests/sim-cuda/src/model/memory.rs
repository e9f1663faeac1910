//! Device allocations and pinned host ranges, and finding an address among them.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use super::MAPPED_BIT;
use super::{Driver, Location, Span};
use crate::code::{self, Result, require};
use crate::os::{self, Pages, Role, Segment};

/// Device bytes are stored XOR this, so that fresh zero pages read as junk without being touched.
const JUNK: u8 = 0xa5;

/// The bytes behind a device allocation.
pub struct Memory {
    pub segment: Segment,
    pub len: usize,
    pub mask: u8,
    /// Whether another process created it.
    pub is_foreign: bool,
}

impl Memory {
    pub fn junk(len: usize) -> Result<Arc<Self>> {
        Self::create(len, JUNK)
    }

    pub fn zeroed(len: usize) -> Result<Arc<Self>> {
        Self::create(len, 0)
    }

    pub fn open(key: os::SegmentKey, len: usize) -> Result<Arc<Self>> {
        let segment = Segment::open(key, len).map_err(|_| code::INVALID_HANDLE)?;
        Ok(Arc::new(Self {
            segment,
            len,
            mask: JUNK,
            is_foreign: true,
        }))
    }

    pub fn is_orphaned(&self) -> bool {
        self.is_foreign && !self.segment.is_held_by(Role::Creator)
    }

    fn create(len: usize, mask: u8) -> Result<Arc<Self>> {
        let segment = Segment::create(len, RandomState::new().hash_one(len))
            .map_err(|_| code::OUT_OF_MEMORY)?;
        Ok(Arc::new(Self {
            segment,
            len,
            mask,
            is_foreign: false,
        }))
    }
}

/// The call that an allocation came from.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    Plain,
    Pool,
    Managed,
    Mapped { accessible: bool },
    Imported { from: os::SegmentKey, opens: u32 },
}

pub struct Allocation {
    pub device: usize,
    pub source: Source,
    pub memory: Arc<Memory>,
    /// Its addresses, which fault on the host. Managed and mapped memory have theirs from elsewhere.
    pub _addresses: Option<Pages>,
}

impl Allocation {
    pub fn span(&self, base: usize, offset: usize, len: usize) -> Span {
        let start = self.memory.segment.pages.address() + offset;
        let memory = Some(Arc::clone(&self.memory));
        Span {
            location: Location::Device,
            address: base + offset,
            bytes: start..start + len,
            memory,
        }
    }
}

/// Host memory that was registered, or that the driver allocated.
pub struct Pinned {
    pub device: usize,
    pub len: usize,
    pub portable: bool,
    pub read_only: bool,
    /// What was mapped there when it was pinned.
    pub identity: u64,
    /// The driver's own allocation.
    pub owned: Option<Pages>,
}

fn last_up_to<T>(map: &BTreeMap<usize, T>, address: usize) -> Option<(usize, &T)> {
    map.range(..=address)
        .next_back()
        .map(|(&base, value)| (base, value))
}

impl Driver {
    /// Bytes that this process has allocated on a device.
    pub fn used_bytes(&self, device: usize) -> usize {
        let allocated = self.allocations.values().filter(|allocation| {
            allocation.device == device && matches!(allocation.source, Source::Plain | Source::Pool)
        });
        let physical = self.physical.values().filter(|(other, _)| *other == device);
        allocated
            .map(|allocation| allocation.memory.len)
            .chain(physical.map(|(_, memory)| memory.len))
            .sum()
    }

    pub fn check_room(&self, device: usize, len: usize) -> Result {
        require(len > 0, code::INVALID_VALUE)?;
        require(
            len <= self.settings.device_bytes - self.used_bytes(device),
            code::OUT_OF_MEMORY,
        )
    }

    /// Gives `memory` a device address other than `avoid`.
    pub fn place(
        &mut self,
        device: usize,
        source: Source,
        memory: Arc<Memory>,
        avoid: usize,
    ) -> Result<usize> {
        // The extra byte keeps allocations from touching, so that an overrun lands in no other.
        let reserve = || Pages::forbidden(memory.len + 1).map_err(|_| code::OUT_OF_MEMORY);
        let mut addresses = reserve()?;
        if addresses.address() == avoid {
            addresses = reserve()?;
        }
        let base = addresses.address();
        self.allocations.insert(
            base,
            Allocation {
                device,
                source,
                memory,
                _addresses: Some(addresses),
            },
        );
        Ok(base)
    }

    pub fn allocation_at(&self, address: usize) -> Option<(usize, &Allocation)> {
        last_up_to(&self.allocations, address)
            .filter(|(base, found)| address - base < found.memory.len)
    }

    /// The last pinned range that shares a byte with this one.
    pub fn pinned_within(&self, address: usize, len: usize) -> Option<(usize, &Pinned)> {
        last_up_to(&self.pinned, address + (len - 1))
            .filter(|(base, found)| base + found.len > address)
    }

    /// Finds `len` bytes, which must not cross the edge of an allocation or a registration.
    pub fn locate(&mut self, address: usize, len: usize) -> Result<Span> {
        let end = address
            .checked_add(len)
            .filter(|_| address != 0)
            .ok_or(code::INVALID_VALUE)?;
        if let Some((base, allocation)) = self.allocation_at(address) {
            require(end <= base + allocation.memory.len, code::INVALID_VALUE)?;
            require(
                allocation.source != Source::Mapped { accessible: false },
                code::INVALID_VALUE,
            )?;
            return Ok(allocation.span(base, address - base, len));
        }
        let device = self.current_device()?;
        let (address, end) = (address & !MAPPED_BIT, end & !MAPPED_BIT);
        let Some((base, pinned)) = self.pinned_within(address, len) else {
            let span = Span::on_host(Location::Pageable, address, len);
            return require(span.is_mapped(), code::INVALID_VALUE).map(|()| span);
        };
        require(
            base <= address && end <= base + pinned.len,
            code::INVALID_VALUE,
        )?;
        let location = if pinned.portable || pinned.device == device {
            Location::Pinned
        } else {
            Location::Pageable
        };
        let span = Span::on_host(location, address, len);
        if !span.is_mapped() {
            self.violation(
                "unmapped",
                &format!("{span} were unmapped while registered"),
            );
            return Err(code::INVALID_VALUE);
        }
        Ok(span)
    }

    /// Flags a registration whose pages are no longer the ones that were pinned.
    pub fn check_still_mapped(&mut self, base: usize) {
        let Some(&Pinned {
            len,
            identity,
            owned: None,
            ..
        }) = self.pinned.get(&base)
        else {
            return;
        };
        if os::backing(base, len).is_none_or(|now| now.identity != identity) {
            self.violation(
                "unmapped",
                &format!("{len} bytes at {base:#x} were unmapped while registered"),
            );
        }
    }

    /// Removes an allocation, and flags it if another process has it open.
    pub fn remove_allocation(&mut self, base: usize) {
        let Some(Allocation {
            memory,
            source: Source::Plain,
            ..
        }) = self.allocations.remove(&base)
        else {
            return;
        };
        memory.segment.withdraw();
        if memory.segment.is_held_by(Role::Guest) {
            let message = format!(
                "{} bytes at {base:#x} are still open in another process",
                memory.len
            );
            self.violation("free-before-close", &message);
        }
    }

    pub(super) fn drop_memory_of(&mut self, device: usize) {
        let allocations = self
            .allocations
            .iter()
            .filter(|(_, allocation)| allocation.device == device);
        for base in allocations.map(|(&base, _)| base).collect::<Vec<_>>() {
            self.remove_allocation(base);
        }
        let pinned = self
            .pinned
            .iter()
            .filter(|(_, pinned)| pinned.device == device);
        for base in pinned.map(|(&base, _)| base).collect::<Vec<_>>() {
            self.check_still_mapped(base);
            self.pinned.remove(&base);
        }
    }
}
