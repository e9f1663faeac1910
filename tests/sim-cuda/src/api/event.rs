//! Events, within a process and between processes.

use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use super::Out;
use crate::code::{self, Result, require};
use crate::model::{Action, Counters, Event, Handle, Memory, Point};
use crate::process::Call;

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;

pub fn create(call: &mut Call, out: Out<Handle>, flags: u32) -> Result {
    let is_shared = flags & INTERPROCESS != 0;
    require(
        flags < 8 && (!is_shared || flags & DISABLE_TIMING != 0),
        code::INVALID_VALUE,
    )?;
    let shared = is_shared
        .then(|| Memory::zeroed(Counters::LEN).map(Counters))
        .transpose()?;
    insert(call, out, shared)
}

pub fn insert(call: &mut Call, out: Out<Handle>, shared: Option<Counters>) -> Result {
    out.check()?;
    let (device, handle) = (call.current_device()?, call.new_handle());
    call.events.insert(
        handle,
        Event {
            device,
            shared,
            ..Event::default()
        },
    );
    call.report.acquired("event");
    out.set(handle)
}

pub fn destroy(call: &mut Call, event: Handle) -> Result {
    // A pending record keeps the counters alive, but importers may no longer use them.
    if let Some(counters) = &call.event(event)?.shared {
        counters.0.segment.withdraw();
    }
    call.events.remove(&event);
    call.report.released("event");
    Ok(())
}

pub fn record(call: &mut Call, event: Handle, stream: Handle) -> Result {
    let stream = call.stream(stream)?;
    require(
        call.event(event)?.device == call.streams[&stream].device,
        code::INVALID_HANDLE,
    )?;
    if call.is_captured(stream)? {
        call.event(event)?.captured_in = call.capture_of(stream).map(|capture| capture.streams[0]);
        return Ok(());
    }
    let Some(counters) = shared_counters(call, event)? else {
        let point = call.enqueue(stream, Action::Nothing, Vec::new());
        return set_snapshot(call, event, vec![point]);
    };
    let record = counters.recorded().fetch_add(1, Ordering::AcqRel) + 1;
    let point = call.enqueue(stream, Action::Signal(counters, record), Vec::new());
    // Another process may wait for it, and cannot run our work.
    call.later(move |call| _ = call.finish(&[point]));
    set_snapshot(call, event, vec![point])
}

pub fn record_context(call: &mut Call, context: Handle, event: Handle) -> Result {
    let device = call.context_device(context)?;
    call.failure.map_or(Ok(()), Err)?;
    require(call.event(event)?.device == device, code::INVALID_HANDLE)?;
    require(call.event(event)?.shared.is_none(), code::NOT_SUPPORTED)?;
    call.refuse_if_context_captures(device)?;
    let work = call.end_of_context(device);
    set_snapshot(call, event, work)
}

fn set_snapshot(call: &mut Call, event: Handle, snapshot: Vec<Point>) -> Result {
    let event = call.event(event)?;
    *event = Event {
        device: event.device,
        snapshot,
        shared: event.shared.take(),
        ..Event::default()
    };
    Ok(())
}

pub fn wait(call: &mut Call, stream: Handle, event: Handle, flags: u32) -> Result {
    let stream = call.stream(stream)?;
    require(flags == 0, code::INVALID_VALUE)?;
    if let Some(origin) = call.event(event)?.captured_in {
        let capture = call.capture_of(origin).ok_or(code::INVALID_VALUE)?;
        capture.streams.push(stream);
        return Ok(());
    }
    let snapshot = call.event(event)?.snapshot.clone();
    if call.is_captured(stream)? {
        // A graph cannot depend on work outside it.
        let is_unrecorded = snapshot.is_empty();
        call.capture_of(stream)
            .into_iter()
            .for_each(|capture| capture.is_invalidated = !is_unrecorded);
        return require(is_unrecorded, code::STREAM_CAPTURE_ISOLATION);
    }
    let action = latest_record(call, event)?.map_or(Action::Nothing, |(counters, record)| {
        Action::Await(counters, record)
    });
    call.enqueue(stream, action, snapshot);
    Ok(())
}

pub fn query(call: &mut Call, event: Handle) -> Result {
    let (snapshot, mut polls) = (snapshot(call, event)?, call.event(event)?.polls);
    let passed = call.poll(&snapshot, &mut polls);
    call.event(event)?.polls = polls;
    call.failure.map_or(Ok(()), Err)?;
    let latest = latest_record(call, event)?;
    require(
        passed && latest.is_none_or(|(counters, record)| counters.has_passed(record)),
        code::NOT_READY,
    )
}

pub fn synchronize(call: &mut Call, event: Handle) -> Result {
    let snapshot = snapshot(call, event)?;
    let latest = latest_record(call, event)?;
    call.finish(&snapshot)?;
    while latest
        .as_ref()
        .is_some_and(|(counters, record)| !counters.has_passed(*record))
    {
        call.unlocked(|| thread::sleep(Duration::from_micros(200)));
        shared_counters(call, event)?;
    }
    Ok(())
}

/// The work that a query or a wait on the host covers.
fn snapshot(call: &mut Call, event: Handle) -> Result<Vec<Point>> {
    require(
        call.event(event)?.captured_in.is_none(),
        code::CAPTURED_EVENT,
    )?;
    call.refuse_if_unsafe()?;
    Ok(call.event(event)?.snapshot.clone())
}

/// The latest record of an interprocess event, by any process.
fn latest_record(call: &mut Call, event: Handle) -> Result<Option<(Counters, u64)>> {
    Ok(shared_counters(call, event)?.map(|counters| {
        let record = counters.recorded().load(Ordering::Acquire);
        (counters, record)
    }))
}

fn shared_counters(call: &mut Call, event: Handle) -> Result<Option<Counters>> {
    let shared = call.event(event)?.shared.clone();
    if shared
        .as_ref()
        .is_some_and(|counters| counters.0.is_orphaned())
    {
        call.violation(
            "exporter-gone",
            &format!("the exporter of event {event:#x} destroyed it or ended"),
        );
        return Err(code::INVALID_HANDLE);
    }
    Ok(shared)
}
