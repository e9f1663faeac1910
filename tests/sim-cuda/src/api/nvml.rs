//! The part of NVML that a probe needs. It sees whole GPUs, and ignores `CUDA_VISIBLE_DEVICES`.

use super::Out;
use super::device::model_name;
use crate::code::{Result, require};
use crate::model::Handle;
use crate::process::Call;
use crate::profile::Facts;

const UNINITIALIZED: i32 = 1;
const INVALID_ARGUMENT: i32 = 2;
const NOT_SUPPORTED: i32 = 3;
const INSUFFICIENT_SIZE: i32 = 7;
const DRIVER_NOT_LOADED: i32 = 9;

const FIRST_HANDLE: Handle = 0x2000;

pub fn init(call: &mut Call) -> Result {
    require(call.settings.facts.nvml, DRIVER_NOT_LOADED)?;
    call.nvml_users += 1;
    Ok(())
}

pub fn shut_down(call: &mut Call) -> Result {
    call.nvml_users = call.nvml_users.checked_sub(1).ok_or(UNINITIALIZED)?;
    Ok(())
}

pub fn driver_version(call: &mut Call, out: Out<u8>, capacity: u32) -> Result {
    let branch = match facts(call)?.driver_version {
        ..12000 => "470.0",
        12000..13000 => "570.0",
        _ => "580.0",
    };
    set_text(out, capacity, branch)
}

pub fn cuda_version(call: &mut Call, out: Out<i32>) -> Result {
    set(out, facts(call)?.driver_version)
}

pub fn count(call: &mut Call, out: Out<u32>) -> Result {
    set(out, facts(call)?.gpus() as u32)
}

pub fn handle(call: &mut Call, index: u32, out: Out<Handle>) -> Result {
    let gpu = FIRST_HANDLE + index as usize;
    facts_of(call, gpu)?;
    set(out, gpu)
}

pub fn uuid(call: &mut Call, gpu: Handle, out: Out<u8>, capacity: u32) -> Result {
    set_text(
        out,
        capacity,
        &Facts {
            mig: false,
            ..facts_of(call, gpu)?
        }
        .uuid_text(gpu - FIRST_HANDLE),
    )
}

pub fn name(call: &mut Call, gpu: Handle, out: Out<u8>, capacity: u32) -> Result {
    set_text(out, capacity, &model_name(&facts_of(call, gpu)?))
}

/// Total, free and used.
pub fn memory(call: &mut Call, gpu: Handle, out: Out<[u64; 3]>) -> Result {
    require(!facts_of(call, gpu)?.integrated, NOT_SUPPORTED)?;
    let (total, used) = (
        call.settings.device_bytes,
        call.used_bytes(gpu - FIRST_HANDLE),
    );
    set(out, [total, total - used, used].map(|bytes| bytes as u64))
}

pub fn capability(call: &mut Call, gpu: Handle, major: Out<i32>, minor: Out<i32>) -> Result {
    let capability = facts_of(call, gpu)?.capability;
    set(major, capability.0)?;
    set(minor, capability.1)
}

pub fn mig_mode(call: &mut Call, gpu: Handle, current: Out<u32>, pending: Out<u32>) -> Result {
    // Most GPUs have no such mode, and say so.
    require(facts_of(call, gpu)?.mig, NOT_SUPPORTED)?;
    set(current, 1)?;
    set(pending, 1)
}

pub fn compute_mode(call: &mut Call, gpu: Handle, out: Out<i32>) -> Result {
    set(out, facts_of(call, gpu)?.compute_mode)
}

fn facts(call: &Call) -> Result<Facts> {
    require(call.nvml_users > 0, UNINITIALIZED).map(|()| call.settings.facts)
}

fn facts_of(call: &Call, gpu: Handle) -> Result<Facts> {
    let facts = facts(call)?;
    require(
        (FIRST_HANDLE..FIRST_HANDLE + facts.gpus()).contains(&gpu),
        INVALID_ARGUMENT,
    )
    .map(|()| facts)
}

fn set<T>(out: Out<T>, value: T) -> Result {
    out.set(value).map_err(|_| INVALID_ARGUMENT)
}

fn set_text(out: Out<u8>, capacity: u32, text: &str) -> Result {
    require(text.len() < capacity as usize, INSUFFICIENT_SIZE)?;
    out.set_text(capacity as usize, text)
        .map_err(|_| INVALID_ARGUMENT)
}
