//! Streams, host functions and graph capture.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Out;
use crate::code::{self, Result, require};
use crate::model::{Action, CaptureMode, Driver, Handle, Point};
use crate::process::Call;

pub type HostFunction = extern "system" fn(usize);

const NON_BLOCKING: u32 = 1;

pub fn priorities(_: &mut Call, least: Out<i32>, greatest: Out<i32>) -> Result {
    least.offer(0);
    greatest.offer(-5);
    Ok(())
}

pub fn create(call: &mut Call, out: Out<Handle>, flags: u32, _priority: i32) -> Result {
    out.check()?;
    require(flags <= NON_BLOCKING, code::INVALID_VALUE)?;
    let device = call.current_device()?;
    call.report.acquired("stream");
    out.set(call.create_stream(device, flags != NON_BLOCKING))
}

pub fn destroy(call: &mut Call, handle: Handle) -> Result {
    require(call.stream(handle)? == handle, code::INVALID_HANDLE)?;
    call.end_capture(handle);
    call.destroy_stream(handle);
    call.report.released("stream");
    Ok(())
}

pub fn context(call: &mut Call, stream: Handle, out: Out<Handle>) -> Result {
    let stream = call.stream(stream)?;
    out.set(Driver::context_handle(call.streams[&stream].device))
}

pub fn contexts(call: &mut Call, stream: Handle, out: Out<Handle>, green: Out<Handle>) -> Result {
    green.offer(0);
    context(call, stream, out)
}

pub fn flags(call: &mut Call, stream: Handle, out: Out<u32>) -> Result {
    let stream = call.stream(stream)?;
    out.set((!call.streams[&stream].is_blocking).into())
}

/// The work that a query or a wait covers. On the legacy stream that includes the blocking ones.
fn outstanding(call: &mut Call, stream: Handle) -> Result<Point> {
    let stream = call.stream(stream)?;
    call.refuse_if_captured(stream)?;
    call.refuse_if_unsafe()?;
    Ok(if call.is_legacy(stream) {
        call.enqueue(stream, Action::Nothing, Vec::new())
    } else {
        call.end_of(stream)
    })
}

pub fn query(call: &mut Call, stream: Handle) -> Result {
    let end = outstanding(call, stream)?;
    let mut polls = call.streams[&end.stream].polls;
    let passed = call.poll(&[end], &mut polls);
    call.streams
        .entry(end.stream)
        .and_modify(|stream| stream.polls = polls);
    require(
        passed && call.failure.is_none(),
        call.failure.unwrap_or(code::NOT_READY),
    )
}

pub fn synchronize(call: &mut Call, stream: Handle) -> Result {
    let end = outstanding(call, stream)?;
    call.finish(&[end])
}

pub fn launch(
    call: &mut Call,
    stream: Handle,
    function: Option<HostFunction>,
    data: usize,
) -> Result {
    let (stream, function) = (call.stream(stream)?, function.ok_or(code::INVALID_VALUE)?);
    if call.is_captured(stream)? {
        return Ok(());
    }
    let before = call.enqueue(stream, Action::Nothing, Vec::new());
    let returned = Arc::new(AtomicBool::new(false));
    call.enqueue(stream, Action::Gate(Arc::clone(&returned)), Vec::new());
    call.later(move |call| {
        if call.finish(&[before]).is_ok() {
            call.thread().in_host_function = true;
            call.unlocked(|| function(data));
        }
        returned.store(true, Ordering::Release);
    });
    Ok(())
}

pub fn begin_capture(call: &mut Call, stream: Handle, mode: u32) -> Result {
    let (stream, mode) = (call.stream(stream)?, CaptureMode::from_number(mode)?);
    require(!call.is_legacy(stream), code::STREAM_CAPTURE_UNSUPPORTED)?;
    require(call.capture_of(stream).is_none(), code::ILLEGAL_STATE)?;
    call.begin_capture(stream, mode);
    Ok(())
}

pub fn end_capture(call: &mut Call, stream: Handle, out: Out<Handle>) -> Result {
    let (stream, caller) = (call.stream(stream)?, call.caller);
    out.set(0)?;
    let capture = call
        .capture_of(stream)
        .filter(|capture| capture.streams[0] == stream)
        .ok_or(code::ILLEGAL_STATE)?;
    require(
        capture.thread == caller || capture.mode == CaptureMode::Relaxed,
        code::STREAM_CAPTURE_WRONG_THREAD,
    )?;
    let is_invalidated = capture.is_invalidated;
    call.end_capture(stream);
    require(!is_invalidated, code::STREAM_CAPTURE_INVALIDATED)?;
    let graph = call.new_handle();
    call.graphs.insert(graph);
    call.report.acquired("graph");
    out.set(graph)
}

/// 0 none, 1 active, 2 invalidated.
pub fn capture_status(call: &mut Call, stream: Handle, out: Out<u32>) -> Result {
    let stream = call.stream(stream)?;
    out.set(
        call.capture_of(stream)
            .map_or(0, |capture| 1 + u32::from(capture.is_invalidated)),
    )
}

pub fn exchange_capture_mode(call: &mut Call, mode: Out<u32>) -> Result {
    let new = CaptureMode::from_number(mode.get()?)?;
    mode.set(std::mem::replace(&mut call.thread().capture_mode, new) as u32)
}

pub fn destroy_graph(call: &mut Call, graph: Handle) -> Result {
    require(call.graphs.remove(&graph), code::INVALID_VALUE)?;
    call.report.released("graph");
    Ok(())
}
