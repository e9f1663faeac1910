//! Device allocations, and questions about pointers.

use super::Out;
use crate::code::{self, Result, require};
use crate::model::{Action, Allocation, Driver, Handle, Memory, Source};
use crate::process::Call;

pub fn alloc(call: &mut Call, out: Out<usize>, len: usize) -> Result {
    call.refuse_if_unsafe()?;
    let device = call.current_device()?;
    allocate(call, out, device, len, Source::Plain)
}

pub fn alloc_from_pool(call: &mut Call, out: Out<usize>, len: usize, stream: Handle) -> Result {
    let stream = call.stream(stream)?;
    if len == 0 {
        return out.set(0);
    }
    let device = call.streams[&stream].device;
    allocate(call, out, device, len, Source::Pool)
}

fn allocate(call: &mut Call, out: Out<usize>, device: usize, len: usize, source: Source) -> Result {
    out.check()?;
    call.check_room(device, len)?;
    let address = call.place(device, source, Memory::junk(len)?, 0)?;
    count(call, len as i64);
    out.set(address)
}

pub fn alloc_managed(call: &mut Call, out: Out<usize>, len: usize, flags: u32) -> Result {
    out.check()?;
    call.refuse_if_unsafe()?;
    require(len > 0 && matches!(flags, 1 | 2), code::INVALID_VALUE)?;
    let (device, memory) = (call.current_device()?, Memory::zeroed(len)?);
    let address = memory.segment.pages.address();
    call.allocations.insert(
        address,
        Allocation {
            device,
            source: Source::Managed,
            memory,
            _addresses: None,
        },
    );
    count(call, len as i64);
    out.set(address)
}

pub fn free(call: &mut Call, address: usize) -> Result {
    call.refuse_if_unsafe()?;
    if address != 0 {
        let len = check_freeable(call, address)?;
        remove_when_idle(call, address)?;
        count(call, -(len as i64));
    }
    Ok(())
}

pub fn free_in_stream(call: &mut Call, address: usize, stream: Handle) -> Result {
    let stream = call.stream(stream)?;
    if address != 0 {
        let len = check_freeable(call, address)?;
        let target = call.locate(address, len)?;
        if !call.is_captured(stream)? {
            call.enqueue(stream, Action::Free { target }, Vec::new());
        }
        call.remove_allocation(address);
        count(call, -(len as i64));
    }
    Ok(())
}

/// Reports an allocation of `bytes`, or its end if that is negative.
pub fn count(call: &mut Call, bytes: i64) {
    call.report.add("live", "allocation", bytes.signum());
    call.report.add("size", "allocation", bytes);
}

fn check_freeable(call: &Call, address: usize) -> Result<usize> {
    match call.allocations.get(&address) {
        Some(Allocation {
            source: Source::Plain | Source::Pool | Source::Managed,
            memory,
            ..
        }) => Ok(memory.len),
        _ => Err(code::INVALID_VALUE),
    }
}

/// Removes an allocation that exists. Work that still uses it is flagged, and then run.
pub fn remove_when_idle(call: &mut Call, base: usize) -> Result {
    let allocation = &call.allocations[&base];
    let span = allocation.span(base, 0, allocation.memory.len);
    let work = call.check_idle(&span);
    call.finish(&work)?;
    call.remove_allocation(base);
    Ok(())
}

pub fn info(call: &mut Call, free: Out<usize>, total: Out<usize>) -> Result {
    let device = call.current_device()?;
    free.offer(call.settings.device_bytes - call.used_bytes(device));
    total.offer(call.settings.device_bytes);
    Ok(())
}

pub fn range(call: &mut Call, base: Out<usize>, len: Out<usize>, address: usize) -> Result {
    let found = Pointer::find(call, address).ok_or(code::NOT_FOUND)?;
    base.offer(found.base);
    len.offer(found.len);
    Ok(())
}

pub fn attribute(call: &mut Call, out: Out<u8>, attribute: i32, address: usize) -> Result {
    let pointer = Pointer::find(call, address).ok_or(code::INVALID_VALUE)?;
    require(
        attribute != HOST_POINTER || pointer.on_host != 0,
        code::INVALID_VALUE,
    )?;
    pointer.write(attribute, out)
}

/// Unlike the call for one attribute, this answers with empty values for an unknown pointer.
pub fn attributes(
    call: &mut Call,
    count: u32,
    which: Out<i32>,
    outs: Out<Out<u8>>,
    address: usize,
) -> Result {
    let pointer = Pointer::find(call, address).unwrap_or(Pointer {
        ordinal: -2,
        ..Pointer::default()
    });
    (0..count as usize)
        .try_for_each(|index| pointer.write(which.at(index)?.get()?, outs.at(index)?.get()?))
}

const HOST_POINTER: i32 = 4;

#[derive(Default)]
struct Pointer {
    context: Handle,
    ordinal: i32,
    /// 1 host, 2 device.
    memory_type: u32,
    on_device: usize,
    on_host: usize,
    base: usize,
    len: usize,
    source: Option<Source>,
}

impl Pointer {
    fn find(call: &Call, address: usize) -> Option<Self> {
        let (device, base, len, source) = match call.allocation_at(address) {
            Some((base, found)) => (found.device, base, found.memory.len, Some(found.source)),
            None => call
                .pinned_within(address, 1)
                .map(|(base, found)| (found.device, base, found.len, None))?,
        };
        let has_context = !matches!(source, Some(Source::Pool | Source::Mapped { .. }));
        Some(Self {
            context: if has_context {
                Driver::context_handle(device)
            } else {
                0
            },
            ordinal: call.ordinal(device),
            memory_type: if source.is_some() { 2 } else { 1 },
            on_device: address,
            on_host: if matches!(source, None | Some(Source::Managed)) {
                address
            } else {
                0
            },
            base,
            len,
            source,
        })
    }

    fn write(&self, attribute: i32, out: Out<u8>) -> Result {
        match attribute {
            1 => out.cast().set(self.context),
            2 => out.cast().set(self.memory_type),
            3 => out.cast().set(self.on_device),
            HOST_POINTER => out.cast().set(self.on_host),
            8 => out
                .cast()
                .set(u32::from(self.source == Some(Source::Managed))),
            9 => out.cast().set(self.ordinal),
            // Whether it can be exported.
            10 => out
                .cast()
                .set(u32::from(self.source == Some(Source::Plain))),
            11 => out.cast().set(self.base),
            12 => out.cast().set(self.len),
            _ => Err(code::INVALID_VALUE),
        }
    }
}
