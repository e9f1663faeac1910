//! Enough of virtual memory management to make the memory that PyTorch's expandable segments use.

use std::sync::Arc;

use super::Out;
use super::memory::{count, remove_when_idle};
use crate::code::{self, Result, require};
use crate::model::{Allocation, Memory, Source};
use crate::os::Pages;
use crate::process::Call;

pub const GRANULE: usize = 2 << 20;

/// `properties` is the start of a `CUmemAllocationProp`, which ends with the device's ordinal.
pub fn granularity(
    call: &mut Call,
    out: Out<usize>,
    properties: Out<[i32; 4]>,
    kind: u32,
) -> Result {
    call.device(properties.get()?[3])?;
    require(kind < 2, code::INVALID_VALUE)?;
    out.set(GRANULE)
}

pub fn create(
    call: &mut Call,
    out: Out<u64>,
    len: usize,
    properties: Out<[i32; 4]>,
    flags: u64,
) -> Result {
    out.check()?;
    require(
        len.is_multiple_of(GRANULE) && flags == 0,
        code::INVALID_VALUE,
    )?;
    let device = call.device(properties.get()?[3])?;
    call.check_room(device, len)?;
    let handle = call.new_handle() as u64;
    call.physical.insert(handle, (device, Memory::junk(len)?));
    count(call, len as i64);
    out.set(handle)
}

pub fn release(call: &mut Call, memory: u64) -> Result {
    let (_, memory) = call.physical.remove(&memory).ok_or(code::INVALID_VALUE)?;
    count(call, -(memory.len as i64));
    Ok(())
}

pub fn reserve(
    call: &mut Call,
    out: Out<usize>,
    len: usize,
    align: usize,
    _hint: usize,
    flags: u64,
) -> Result {
    out.check()?;
    require(
        len > 0 && len.is_multiple_of(GRANULE) && flags == 0,
        code::INVALID_VALUE,
    )?;
    let align = align.max(GRANULE);
    let pages = Pages::forbidden(len.saturating_add(align)).map_err(|_| code::OUT_OF_MEMORY)?;
    let address = pages.address().next_multiple_of(align);
    call.reserved.insert(address, (len, pages));
    out.set(address)
}

pub fn free_addresses(call: &mut Call, address: usize, len: usize) -> Result {
    require(
        call.reserved
            .get(&address)
            .is_some_and(|(reserved, _)| *reserved == len),
        code::INVALID_VALUE,
    )?;
    require(is_unmapped(call, address, len), code::INVALID_VALUE)?;
    call.reserved.remove(&address);
    Ok(())
}

pub fn map(
    call: &mut Call,
    address: usize,
    len: usize,
    offset: usize,
    memory: u64,
    flags: u64,
) -> Result {
    let (device, memory) = call.physical.get(&memory).ok_or(code::INVALID_VALUE)?;
    require(
        len == memory.len && offset == 0 && flags == 0,
        code::INVALID_VALUE,
    )?;
    let (base, (reserved, _)) = call
        .reserved
        .range(..=address)
        .next_back()
        .ok_or(code::INVALID_VALUE)?;
    require(
        address.saturating_add(len) <= base + reserved && is_unmapped(call, address, len),
        code::INVALID_VALUE,
    )?;
    let source = Source::Mapped { accessible: false };
    let allocation = Allocation {
        device: *device,
        source,
        memory: Arc::clone(memory),
        _addresses: None,
    };
    call.allocations.insert(address, allocation);
    Ok(())
}

/// `grants` are `CUmemAccessDesc`s, each of which ends with the access that it gives.
pub fn set_access(
    call: &mut Call,
    address: usize,
    len: usize,
    grants: Out<[i32; 3]>,
    count: usize,
) -> Result {
    require(count > 0, code::INVALID_VALUE)?;
    let accessible = grants.get()?[2] != 0;
    mapping(call, address, len)?.source = Source::Mapped { accessible };
    Ok(())
}

pub fn unmap(call: &mut Call, address: usize, len: usize) -> Result {
    mapping(call, address, len)?;
    remove_when_idle(call, address)
}

fn mapping(call: &mut Call, address: usize, len: usize) -> Result<&mut Allocation> {
    let found = call.allocations.get_mut(&address);
    found
        .filter(|found| matches!(found.source, Source::Mapped { .. }) && found.memory.len == len)
        .ok_or(code::INVALID_VALUE)
}

fn is_unmapped(call: &Call, address: usize, len: usize) -> bool {
    call.allocation_at(address).is_none()
        && call
            .allocations
            .range(address..address + len)
            .next()
            .is_none()
}
