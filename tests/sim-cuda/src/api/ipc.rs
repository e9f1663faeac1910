//! Sharing memory and events between processes.

use std::process;
use std::sync::Arc;

use super::virtual_memory::GRANULE;
use super::{Out, event, memory};
use crate::code::{self, Result, require};
use crate::model::{Counters, Handle, Memory, Source};
use crate::os::SegmentKey;
use crate::process::Call;
use crate::profile::MemoryIpc;

const MEMORY: [u8; 8] = *b"simCUmem";
const EVENT: [u8; 8] = *b"simCUevt";
const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// The 64 bytes of a `CUipcMemHandle` or a `CUipcEventHandle`. They may be unaligned.
#[derive(Clone, Copy)]
#[repr(C, packed)]
pub struct Ticket {
    kind: [u8; 8],
    key: SegmentKey,
    len: usize,
    device: usize,
    /// In the exporter.
    address: usize,
    unused: [u8; 16],
}

const _: () = assert!(size_of::<Ticket>() == 64);

impl Ticket {
    fn new(kind: [u8; 8], memory: &Memory, device: usize, address: usize) -> Self {
        Self {
            kind,
            key: memory.segment.key,
            len: memory.len,
            device,
            address,
            unused: [0; 16],
        }
    }

    fn check(&self, kind: [u8; 8]) -> Result {
        require(self.kind == kind, code::INVALID_VALUE)?;
        require(self.key.pid != process::id(), code::INVALID_CONTEXT)
    }
}

pub fn export_memory(call: &mut Call, out: Out<Ticket>, address: usize) -> Result {
    let (base, allocation) = call.allocation_at(address).ok_or(code::INVALID_VALUE)?;
    require(allocation.source == Source::Plain, code::INVALID_VALUE)?;
    let len = allocation.memory.len;
    out.set(Ticket::new(
        MEMORY,
        &allocation.memory,
        allocation.device,
        base,
    ))?;
    if !len.is_multiple_of(GRANULE) {
        call.violation(
            "export-size",
            &format!("{len} bytes at {base:#x} may share a block with other allocations"),
        );
    }
    Ok(())
}

pub fn open_memory(call: &mut Call, out: Out<usize>, ticket: Ticket, flags: u32) -> Result {
    out.check()?;
    call.refuse_if_unsafe()?;
    require(flags <= LAZY_ENABLE_PEER_ACCESS, code::INVALID_VALUE)?;
    ticket.check(MEMORY)?;
    let Ticket {
        key,
        len,
        device: home,
        address: in_exporter,
        ..
    } = ticket;
    let device = call.current_device()?;
    let can_reach =
        home == device || (flags == LAZY_ENABLE_PEER_ACCESS && call.visible.contains(&home));
    require(can_reach, code::PEER_ACCESS_UNSUPPORTED)?;

    let mut already_open = None;
    for (&base, allocation) in &mut call.allocations {
        match &mut allocation.source {
            Source::Imported { from, opens } if *from == key && allocation.device == device => {
                *opens += 1;
                return out.set(base);
            }
            Source::Imported { from, .. } if *from == key => {
                already_open = Some(Arc::clone(&allocation.memory))
            }
            _ => {}
        }
    }
    let memory = match (call.settings.facts.memory_ipc, already_open) {
        (MemoryIpc::Fails(code), _) => return Err(code),
        (_, Some(memory)) => memory,
        (MemoryIpc::Zeros, None) => Memory::zeroed(len)?,
        (MemoryIpc::Works, None) => Memory::open(key, len)?,
    };
    let address = call.place(
        device,
        Source::Imported {
            from: key,
            opens: 1,
        },
        memory,
        in_exporter,
    )?;
    call.report.acquired("import");
    out.set(address)
}

pub fn close_memory(call: &mut Call, address: usize) -> Result {
    call.refuse_if_unsafe()?;
    match call
        .allocations
        .get_mut(&address)
        .map(|allocation| &mut allocation.source)
    {
        Some(Source::Imported { opens: 1, .. }) => {
            memory::remove_when_idle(call, address)?;
            call.report.released("import");
        }
        Some(Source::Imported { opens, .. }) => *opens -= 1,
        _ => return Err(code::INVALID_VALUE),
    }
    Ok(())
}

pub fn export_event(call: &mut Call, out: Out<Ticket>, event: Handle) -> Result {
    require(call.settings.facts.event_ipc, code::NOT_SUPPORTED)?;
    let event = call.event(event)?;
    let counters = event
        .shared
        .as_ref()
        .filter(|counters| !counters.0.is_foreign)
        .ok_or(code::INVALID_HANDLE)?;
    out.set(Ticket::new(EVENT, &counters.0, event.device, 0))
}

pub fn open_event(call: &mut Call, out: Out<Handle>, ticket: Ticket) -> Result {
    require(call.settings.facts.event_ipc, code::NOT_SUPPORTED)?;
    ticket.check(EVENT)?;
    event::insert(
        call,
        out,
        Some(Counters(Memory::open(ticket.key, Counters::LEN)?)),
    )
}
