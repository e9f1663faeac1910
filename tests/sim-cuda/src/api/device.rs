//! Initialisation and device queries.

use std::sync::atomic::Ordering;

use super::Out;
use crate::code::{self, Result, require};
use crate::process::{Call, INIT_HAS_RUN};
use crate::profile::Facts;

pub fn init(call: &mut Call, flags: u32) -> Result {
    require(flags == 0, code::INVALID_VALUE)?;
    let result = call.init_result.unwrap_or_else(|| first_init(call));
    call.init_result = Some(result);
    result
}

fn first_init(call: &mut Call) -> Result {
    // Set before this process's first `cuInit`, the flag can only have come through a fork.
    require(
        !INIT_HAS_RUN.swap(true, Ordering::AcqRel),
        code::NOT_INITIALIZED,
    )?;
    let code = call.settings.facts.init_code;
    require(code == 0, code)?;
    call.visible = call.settings.visible_devices();
    require(!call.visible.is_empty(), code::NO_DEVICE)
}

pub fn driver_version(call: &mut Call, out: Out<i32>) -> Result {
    out.set(call.settings.facts.driver_version)
}

pub fn count(call: &mut Call, out: Out<i32>) -> Result {
    out.set(call.visible.len() as i32)
}

pub fn get(call: &mut Call, out: Out<i32>, ordinal: i32) -> Result {
    call.device(ordinal)?;
    out.set(ordinal)
}

pub fn model_name(facts: &Facts) -> String {
    format!("Simulated GPU ({})", facts.name)
}

pub fn name(call: &mut Call, out: Out<u8>, capacity: i32, ordinal: i32) -> Result {
    call.device(ordinal)?;
    out.set_text(
        capacity.try_into().unwrap_or(0),
        &model_name(&call.settings.facts),
    )
}

pub fn uuid(call: &mut Call, out: Out<[u8; 16]>, ordinal: i32) -> Result {
    out.set(call.settings.facts.uuid(call.device(ordinal)?))
}

/// The first version of the call cannot tell MIG instances apart.
pub fn gpu_uuid(call: &mut Call, out: Out<[u8; 16]>, ordinal: i32) -> Result {
    let facts = call.settings.facts;
    out.set(
        Facts {
            mig: false,
            ..facts
        }
        .uuid(call.device(ordinal)? % facts.gpus()),
    )
}

pub fn total_memory(call: &mut Call, out: Out<usize>, ordinal: i32) -> Result {
    call.device(ordinal)?;
    out.set(call.settings.device_bytes)
}

pub fn attribute(call: &mut Call, out: Out<i32>, attribute: i32, ordinal: i32) -> Result {
    let device = call.device(ordinal)?;
    let facts = &call.settings.facts;
    let last = match facts.driver_version {
        ..11000 => 105,
        11000..12000 => 119,
        _ => 135,
    };
    require((1..=last).contains(&attribute), code::INVALID_VALUE)?;
    out.set(match attribute {
        18 => facts.integrated.into(),
        20 => facts.compute_mode,
        33 => 1 + device as i32, // PCI bus
        75 => facts.capability.0,
        76 => facts.capability.1,
        91 => (facts.can_register && !facts.moves_mapped).into(),
        99 | 113 => facts.can_register.into(),
        125 => facts.event_ipc.into(),
        // Mapped host memory, unified addressing, managed memory, virtual memory, pools.
        19 | 41 | 83 | 102 | 115 => 1,
        _ => 0,
    })
}
