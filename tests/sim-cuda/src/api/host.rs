//! Pinned host memory: registered by the caller, or allocated by the driver.

use super::Out;
use crate::code::{self, Result, require};
use crate::model::{Location, MAPPED_BIT, Pinned, Span};
use crate::os::{self, Pages};
use crate::process::Call;

const PORTABLE: u32 = 1;
const READ_ONLY: u32 = 8;

pub fn register(call: &mut Call, address: usize, len: usize, flags: u32) -> Result {
    call.refuse_if_unsafe()?;
    require(call.settings.facts.can_register, code::NOT_SUPPORTED)?;
    require(
        len > 0 && address.checked_add(len).is_some() && flags < 16,
        code::INVALID_VALUE,
    )?;
    if let Some((base, _)) = call.pinned_within(address, len) {
        call.check_still_mapped(base);
        return Err(code::HOST_MEMORY_ALREADY_REGISTERED);
    }
    let backing = os::backing(address, len).ok_or(code::INVALID_VALUE)?;
    let read_only = flags & READ_ONLY != 0;
    require(
        read_only || (backing.writable && !backing.on_disk),
        code::INVALID_VALUE,
    )?;
    let used: usize = call
        .pinned
        .values()
        .filter(|pinned| pinned.owned.is_none())
        .map(|pinned| pinned.len)
        .sum();
    require(
        len <= call.settings.facts.pin_budget - used,
        code::OUT_OF_MEMORY,
    )?;

    let (device, portable, identity) = (
        call.current_device()?,
        flags & PORTABLE != 0,
        backing.identity,
    );
    call.pinned.insert(
        address,
        Pinned {
            device,
            len,
            portable,
            read_only,
            identity,
            owned: None,
        },
    );
    // The driver does not promise that a forked child keeps what was registered.
    os::set_inherited(address, len, false);
    call.report.acquired("registration");
    call.report.add("size", "registration", len as i64);
    Ok(())
}

pub fn unregister(call: &mut Call, address: usize) -> Result {
    call.refuse_if_unsafe()?;
    let device = call.current_device()?;
    let is_ours =
        |pinned: &Pinned| pinned.owned.is_none() && (pinned.portable || pinned.device == device);
    require(
        call.pinned.get(&address).is_some_and(is_ours),
        code::HOST_MEMORY_NOT_REGISTERED,
    )?;
    call.check_still_mapped(address);
    os::set_inherited(address, call.pinned[&address].len, true);
    unpin(call, address, "registration")
}

pub fn alloc(call: &mut Call, out: Out<usize>, len: usize, flags: u32) -> Result {
    out.check()?;
    call.refuse_if_unsafe()?;
    require(len > 0 && flags < 8, code::INVALID_VALUE)?;
    let pages = Pages::private(len).map_err(|_| code::OUT_OF_MEMORY)?;
    let (device, address) = (call.current_device()?, pages.address());
    // Under unified addressing, the driver's own allocations are always portable.
    let pinned = Pinned {
        device,
        len,
        portable: true,
        read_only: false,
        identity: 0,
        owned: Some(pages),
    };
    call.pinned.insert(address, pinned);
    call.report.acquired("host-allocation");
    call.report.add("size", "host-allocation", len as i64);
    out.set(address)
}

pub fn free(call: &mut Call, address: usize) -> Result {
    call.refuse_if_unsafe()?;
    require(
        call.pinned
            .get(&address)
            .is_some_and(|pinned| pinned.owned.is_some()),
        code::INVALID_VALUE,
    )?;
    unpin(call, address, "host-allocation")
}

pub fn device_pointer(call: &mut Call, out: Out<usize>, address: usize, flags: u32) -> Result {
    require(
        flags == 0 && call.locate(address, 1)?.location == Location::Pinned,
        code::INVALID_VALUE,
    )?;
    match call.settings.facts.moves_mapped {
        true => out.set(address | MAPPED_BIT),
        false => out.set(address),
    }
}

fn unpin(call: &mut Call, address: usize, kind: &'static str) -> Result {
    let span = Span::on_host(Location::Pinned, address, call.pinned[&address].len);
    let work = call.check_idle(&span);
    call.finish(&work)?;
    call.pinned.remove(&address);
    call.report.released(kind);
    call.report.add("size", kind, -(span.bytes.len() as i64));
    Ok(())
}
