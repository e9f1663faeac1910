//! Primary contexts, and each thread's stack of them.

use std::env;
use std::fs::File;

use super::Out;
use crate::code::{self, Result, require};
use crate::model::{Driver, Handle};
use crate::process::Call;

const PROHIBITED: i32 = 2;
const EXCLUSIVE: i32 = 3;

pub fn retain(call: &mut Call, out: Out<Handle>, ordinal: i32) -> Result {
    out.check()?;
    let device = call.device(ordinal)?;
    if call.contexts[device].retains == 0 {
        match call.settings.facts.compute_mode {
            PROHIBITED => return Err(code::UNKNOWN),
            EXCLUSIVE => call.contexts[device].claim = Some(claim(call, device)?),
            _ => {}
        }
        call.create_context(device);
    }
    call.contexts[device].retains += 1;
    out.set(Driver::context_handle(device))
}

/// Processes are on the same machine if they share a report directory.
fn claim(call: &Call, device: usize) -> Result<File> {
    let directory = call.settings.reports.clone().unwrap_or_else(env::temp_dir);
    let file = File::create(directory.join(format!("sim-cuda-{device}.lock")))
        .map_err(|_| code::OPERATING_SYSTEM)?;
    file.try_lock().map_err(|_| code::DEVICE_UNAVAILABLE)?;
    Ok(file)
}

pub fn release(call: &mut Call, ordinal: i32) -> Result {
    let device = call.device(ordinal)?;
    // Waiting lets other threads in, and they may add work or retain the context.
    while call.contexts[device].retains == 1 {
        let work = call.end_of_context(device);
        if work.is_empty() {
            call.destroy_context(device);
            return Ok(());
        }
        let _ = call.finish(&work);
    }
    require(call.contexts[device].retains > 0, code::INVALID_CONTEXT)?;
    call.contexts[device].retains -= 1;
    Ok(())
}

pub fn state(call: &mut Call, ordinal: i32, flags: Out<u32>, active: Out<i32>) -> Result {
    let device = call.device(ordinal)?;
    flags.set(0)?;
    active.set((call.contexts[device].retains > 0).into())
}

pub fn push(call: &mut Call, context: Handle) -> Result {
    require(context != 0, code::INVALID_VALUE)?;
    let device = call.context_device(context)?;
    call.thread().contexts.push(device);
    Ok(())
}

pub fn pop(call: &mut Call, out: Out<Handle>) -> Result {
    let device = call.thread().contexts.pop().ok_or(code::INVALID_CONTEXT)?;
    out.offer(Driver::context_handle(device));
    Ok(())
}

pub fn current(call: &mut Call, out: Out<Handle>) -> Result {
    out.set(
        call.thread()
            .contexts
            .last()
            .map_or(0, |&device| Driver::context_handle(device)),
    )
}

pub fn set_current(call: &mut Call, context: Handle) -> Result {
    let device = (context != 0)
        .then(|| call.context_device(context))
        .transpose()?;
    let stack = &mut call.thread().contexts;
    stack.pop();
    stack.extend(device);
    Ok(())
}

pub fn device(call: &mut Call, out: Out<i32>, context: Handle) -> Result {
    let device = call.context_device(context)?;
    out.set(call.ordinal(device))
}

pub fn synchronize(call: &mut Call, context: Handle) -> Result {
    let device = call.context_device(context)?;
    call.refuse_if_context_captures(device)?;
    let work = call.end_of_context(device);
    call.finish(&work)
}
