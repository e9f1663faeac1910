//! What the machine offers.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::ptr;

use pinlane::{DeviceInfo, Probe};

use super::{pinlane_route, route_code};
use crate::boundary::{c_string, fault, give, guard, need, release, versioned, write};
use crate::status::{pinlane_bool, pinlane_status};

/// The findings of one look at the machine.
pub struct pinlane_probe {
    info: pinlane_probe_info,
    devices: Vec<pinlane_device_info>,
    /// What the two point into.
    _texts: Vec<CString>,
}

/// The machine, and the routes that batches would take to its first device.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinlane_probe_info {
    /// The size of this struct.
    pub size: usize,
    /// "linux", "jetson", "wsl", "windows", "macos" or "other".
    pub platform: *const c_char,
    /// The CUDA version of the driver, such as "12.8"; NULL without a driver.
    pub driver_version: *const c_char,
    /// How many devices this process can see; -1 if only the driver could tell.
    pub device_count: i64,
    /// The route of host-made batches.
    pub route: pinlane_route,
    /// The route of device-made batches.
    pub device_route: pinlane_route,
    /// Why host-made batches take their route.
    pub reason: *const c_char,
    /// Why device-made batches take theirs.
    pub device_reason: *const c_char,
    /// Why PINLANE_ROUTE in the environment cannot be obeyed, or NULL.
    pub route_error: *const c_char,
}
versioned!(pinlane_probe_info, route_error);

/// One device. A fact that is not known is NULL or -1.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct pinlane_device_info {
    /// The size of this struct.
    pub size: usize,
    /// Its name in this process, such as "cuda:0".
    pub device: *const c_char,
    /// The product name.
    pub name: *const c_char,
    /// Its name in every process, as nvidia-smi prints it.
    pub uuid: *const c_char,
    /// What rules IPC out, if anything does.
    pub ipc_obstacle: *const c_char,
    /// Bytes of device memory.
    pub memory: i64,
    /// 1 if it shares its memory with the host, or else 0.
    pub integrated: i32,
    /// 1 if the driver can pin an arena, or else 0.
    pub registration: i32,
    /// 1 if a worker may be lent device memory, or else 0. Each lane still has to prove it.
    pub ipc: i32,
    /// 1 if a fence can cover a whole context without waiting for it, or else 0.
    pub context_fence: i32,
}
versioned!(pinlane_device_info, context_fence);

impl From<Probe> for pinlane_probe {
    fn from(probe: Probe) -> Self {
        let texts = RefCell::new(Vec::new());
        let keep = |text: &str| {
            let mut texts = texts.borrow_mut();
            texts.push(c_string(text));
            texts[texts.len() - 1].as_ptr()
        };
        let known = |text: &Option<String>| text.as_deref().map_or(ptr::null(), keep);
        let fact = |fact: Option<bool>| fact.map_or(-1, i32::from);
        let describe = |device: &DeviceInfo| pinlane_device_info {
            size: 0,
            device: keep(&device.device.to_string()),
            name: known(&device.name),
            uuid: known(&device.uuid),
            ipc_obstacle: known(&device.ipc_obstacle),
            memory: device.memory.map_or(-1, |bytes| bytes as i64),
            integrated: fact(device.integrated),
            registration: fact(device.registration),
            ipc: fact(device.ipc),
            context_fence: fact(device.context_fence),
        };
        Self {
            info: pinlane_probe_info {
                size: 0,
                platform: keep(probe.platform.name()),
                driver_version: known(&probe.driver_version),
                device_count: match probe.devices_known {
                    true => probe.devices.len() as i64,
                    false => -1,
                },
                route: route_code(probe.route),
                device_route: route_code(probe.device_route),
                reason: keep(&probe.reason),
                device_reason: keep(&probe.device_reason),
                route_error: known(&probe.route_error),
            },
            devices: probe.devices.iter().map(describe).collect(),
            _texts: texts.into_inner(),
        }
    }
}

/// Looks at the machine, and creates no context. Without `with_driver` it reads only files and NVML,
/// and some facts stay unknown. With it CUDA is initialised, and a later fork cannot use CUDA.
///
/// Ownership: `*probe` is owned. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_probe_new(
    with_driver: pinlane_bool,
    probe: Option<&mut *mut pinlane_probe>,
) -> pinlane_status {
    guard(|| {
        need!(probe);
        *probe = give(match with_driver {
            0 => pinlane::probe().into(),
            _ => Probe::with_driver().into(),
        });
        Ok(())
    })
}

/// Fills `info`.
///
/// Ownership: its text is borrowed from `probe`. Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_probe_get_info(
    probe: Option<&pinlane_probe>,
    info: *mut pinlane_probe_info,
) -> pinlane_status {
    guard(|| {
        need!(probe);
        // SAFETY: the header asks for a struct that has its size.
        unsafe { write("info", info, || Ok(probe.info)) }
    })
}

/// Fills `info` for the device at `index`, which must be below the device count.
///
/// Ownership: its text is borrowed from `probe`. Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_probe_get_device(
    probe: Option<&pinlane_probe>,
    index: usize,
    info: *mut pinlane_device_info,
) -> pinlane_status {
    guard(|| {
        need!(probe);
        let count = probe.devices.len();
        let absent = || fault!(NotFound, "there is no device {index} among {count}");
        let device = || probe.devices.get(index).copied().ok_or_else(absent);
        // SAFETY: the header asks for a struct that has its size.
        unsafe { write("info", info, device) }
    })
}

/// Frees a probe.
///
/// Ownership: takes `probe`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_probe_free(probe: Option<Box<pinlane_probe>>) {
    release(probe);
}
