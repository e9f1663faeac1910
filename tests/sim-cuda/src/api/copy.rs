//! Copies and fills. Each returns as early, and does its work as late, as the driver may.

use crate::code::{self, Result, require};
use crate::model::Location::{self, Device, Pageable, Pinned};
use crate::model::{Action, Handle, Span};
use crate::process::Call;

/// Where a call's target and source may lie. Pinned memory also has a device address.
pub type Direction = (&'static [Location], &'static [Location]);

const ON_DEVICE: &[Location] = &[Device, Pinned];
const ON_HOST: &[Location] = &[Pinned, Pageable];
pub const UP: Direction = (ON_DEVICE, ON_HOST);
pub const DOWN: Direction = (ON_HOST, ON_DEVICE);
pub const ACROSS: Direction = (ON_DEVICE, ON_DEVICE);
pub const ANY: Direction = (&[Device, Pinned, Pageable], &[Device, Pinned, Pageable]);

/// The calls without a stream.
pub fn blocking(direction: Direction) -> impl Fn(&mut Call, usize, usize, usize) -> Result {
    move |call, target, source, len| {
        call.refuse_if_unsafe()?;
        copy(call, direction, [target, source, len], None)
    }
}

pub fn queued(direction: Direction) -> impl Fn(&mut Call, usize, usize, usize, Handle) -> Result {
    move |call, target, source, len, stream| {
        copy(call, direction, [target, source, len], Some(stream))
    }
}

pub fn peer(
    call: &mut Call,
    target: usize,
    to: Handle,
    source: usize,
    from: Handle,
    len: usize,
    stream: Handle,
) -> Result {
    call.context_device(to)?;
    call.context_device(from)?;
    copy(call, ACROSS, [target, source, len], Some(stream))
}

fn copy(
    call: &mut Call,
    direction: Direction,
    [target, source, len]: [usize; 3],
    stream: Option<Handle>,
) -> Result {
    let is_async = stream.is_some();
    let stream = call.stream(stream.unwrap_or(0))?;
    if len == 0 {
        return Ok(());
    }
    let (target, source) = (
        locate_target(call, target, len, direction.0)?,
        call.locate(source, len)?,
    );
    require(direction.1.contains(&source.location), code::INVALID_VALUE)?;
    if call.is_captured(stream)? {
        return Ok(());
    }

    let defers_pageable = is_async && call.settings.late_pageable;
    let (kind, waits) = match (source.location, target.location) {
        (Device, Device) => ("device", false),
        (Pageable, Device) => ("upload-pageable", false),
        (Pinned, Device) => ("upload-pinned", !is_async),
        (Device, Pinned) => ("download", !is_async),
        (Device, Pageable) => ("download", !defers_pageable),
        _ => ("host", true),
    };
    call.report.add("bytes", kind, len as i64);
    let action = if source.location == Pageable && !defers_pageable && !waits {
        Action::Write {
            target,
            bytes: source.to_vec(),
        }
    } else {
        Action::Copy { target, source }
    };
    let point = call.enqueue(stream, action, Vec::new());
    if waits { call.finish(&[point]) } else { Ok(()) }
}

pub fn fill_bytes(
    call: &mut Call,
    target: usize,
    value: u8,
    count: usize,
    stream: Handle,
) -> Result {
    fill(call, target, [value; 4], count, stream)
}

pub fn fill_words(
    call: &mut Call,
    target: usize,
    value: u32,
    count: usize,
    stream: Handle,
) -> Result {
    require(target.is_multiple_of(4), code::INVALID_VALUE)?;
    fill(
        call,
        target,
        value.to_ne_bytes(),
        count.saturating_mul(4),
        stream,
    )
}

fn fill(call: &mut Call, target: usize, pattern: [u8; 4], len: usize, stream: Handle) -> Result {
    let stream = call.stream(stream)?;
    if len > 0 {
        let target = locate_target(call, target, len, ON_DEVICE)?;
        if !call.is_captured(stream)? {
            call.enqueue(stream, Action::Fill { target, pattern }, Vec::new());
        }
    }
    Ok(())
}

fn locate_target(
    call: &mut Call,
    address: usize,
    len: usize,
    allowed: &[Location],
) -> Result<Span> {
    let span = call.locate(address, len)?;
    let is_read_only = call
        .pinned_within(address, len)
        .is_some_and(|(_, pinned)| pinned.read_only);
    require(
        allowed.contains(&span.location) && !is_read_only,
        code::INVALID_VALUE,
    )?;
    Ok(span)
}
