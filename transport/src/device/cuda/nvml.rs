//! The list of GPUs from NVML, which leaves CUDA uninitialised.

use std::ffi::{c_char, c_uint, c_void};
use std::ptr;

use super::library::{SetOnce, entry_points, text_in};
use crate::device::platform::NVML_LIBRARY;

type Handle = *mut c_void;
type TextQuery = unsafe extern "system" fn(Handle, *mut c_char, c_uint) -> i32;

entry_points! {
    Nvml
    required {
        nvmlInit_v2();
        nvmlShutdown();
        nvmlDeviceGetCount_v2(*mut c_uint);
        nvmlDeviceGetHandleByIndex_v2(c_uint, *mut Handle);
    }
    optional {
        nvmlDeviceGetName(Handle, *mut c_char, c_uint);
        nvmlDeviceGetUUID(Handle, *mut c_char, c_uint);
        nvmlDeviceGetMigMode(Handle, *mut c_uint, *mut c_uint);
    }
}

/// A physical GPU.
#[derive(Default)]
pub struct Card {
    pub name: Option<String>,
    pub uuid: Option<String>,
    /// Whether it is split into MIG instances.
    pub has_mig: bool,
}

/// Every GPU, in bus order. NVML is shut down again, because its state does not survive a fork.
pub fn cards() -> Result<Vec<Card>, String> {
    static NVML: SetOnce<Nvml> = SetOnce::new();
    let nvml = NVML.get_or_try(|| Nvml::load(NVML_LIBRARY))?;
    // SAFETY: it takes no arguments, and is counted.
    check("nvmlInit", unsafe { (nvml.nvmlInit_v2)() })?;
    let mut count = 0;
    // SAFETY: NVML is initialised, and the pointer is to a local.
    let counted = check("nvmlDeviceGetCount", unsafe {
        (nvml.nvmlDeviceGetCount_v2)(&mut count)
    });
    let cards = counted.and_then(|()| (0..count).map(|index| nvml.card(index)).collect());
    // SAFETY: it matches the initialisation above.
    unsafe { (nvml.nvmlShutdown)() };
    cards
}

impl Nvml {
    fn card(&self, index: c_uint) -> Result<Card, String> {
        let mut handle = ptr::null_mut();
        // SAFETY: the pointer is to a local.
        let status = unsafe { (self.nvmlDeviceGetHandleByIndex_v2)(index, &mut handle) };
        check("nvmlDeviceGetHandleByIndex", status)?;
        let text = |query: TextQuery| {
            let mut buffer = [0u8; 128];
            // SAFETY: the handle is NVML's, and the length is the buffer's.
            let status = unsafe { query(handle, buffer.as_mut_ptr().cast(), buffer.len() as _) };
            text_in(&buffer).filter(|_| status == 0)
        };
        let has_mig = self.nvmlDeviceGetMigMode.is_some_and(|query| {
            let (mut current, mut pending) = (0, 0);
            // SAFETY: the handle is NVML's, and the pointers are to locals.
            unsafe { query(handle, &mut current, &mut pending) == 0 && current != 0 }
        });
        Ok(Card {
            name: self.nvmlDeviceGetName.and_then(text),
            uuid: self.nvmlDeviceGetUUID.and_then(text),
            has_mig,
        })
    }
}

fn check(call: &str, status: i32) -> Result<(), String> {
    match status {
        0 => Ok(()),
        _ => Err(format!("{call} returned {status}")),
    }
}
