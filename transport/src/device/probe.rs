//! The probe, at its two depths. Neither creates a context.

use super::route::Plan;
use super::runtime::{Survey, Vendor};
use super::{DeviceInfo, Platform, Route, VENDORS};

/// What this machine offers, and the routes that batches would take to its first device.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct Probe {
    /// The kind of machine.
    pub platform: Platform,
    /// The CUDA version of the driver, such as `12.8`.
    pub driver_version: Option<String>,
    /// The devices that this process can see.
    pub devices: Vec<DeviceInfo>,
    /// False if only the driver could tell which devices there are. `devices` is then empty.
    pub devices_known: bool,
    /// The route of host-made batches.
    pub route: Route,
    /// Why they take it.
    pub reason: String,
    /// The route of device-made batches. On any but `ipc` the worker downloads them first.
    pub device_route: Route,
    /// Why they take it.
    pub device_reason: String,
    /// Why `PINLANE_ROUTE` cannot be obeyed. The routes above are then the automatic ones.
    pub route_error: Option<String>,
}

/// Looks at files and NVML. It never initialises CUDA, so the process may still fork workers that
/// use it. Some facts stay unknown, and devices of different models may be listed in another order
/// than CUDA's.
///
/// ```
/// let probe = pinlane::probe();
/// println!("{}: {} ({})", probe.platform, probe.route, probe.reason);
/// ```
pub fn probe() -> Probe {
    let platform = Platform::detect();
    let (vendor, survey) = first_with_devices(|vendor| vendor.survey(platform));
    Probe::new(platform, vendor, survey)
}

/// The number of visible CUDA devices, found as [`probe`] does; `None` if only the driver can tell.
pub fn device_count() -> Option<usize> {
    let probe = probe();
    probe.devices_known.then_some(probe.devices.len())
}

/// The survey of the first vendor that may have devices, or else that of the first vendor.
fn first_with_devices(
    mut survey: impl FnMut(&dyn Vendor) -> Survey,
) -> (&'static dyn Vendor, Survey) {
    let surveys = VENDORS.map(|vendor| (vendor, survey(vendor))).into_iter();
    let best = surveys.min_by_key(|(_, survey)| matches!(survey, Survey::Absent(_)));
    best.expect("there is a vendor")
}

impl Probe {
    /// Asks the driver, which settles every fact. This initialises CUDA: a child forked afterwards
    /// cannot use it.
    pub fn with_driver() -> Self {
        let mut platform = Platform::detect();
        let (vendor, survey) = first_with_devices(|vendor| {
            let devices = vendor.survey_with_driver(&mut platform);
            devices.map_or_else(|e| Survey::Absent(e.to_string()), Survey::Devices)
        });
        Self::new(platform, vendor, survey)
    }

    fn new(platform: Platform, vendor: &dyn Vendor, survey: Survey) -> Self {
        let devices_known = !matches!(survey, Survey::Unknown(_));
        let (devices, absence) = match survey {
            Survey::Devices(devices) => (devices, "the CUDA driver has no device".into()),
            Survey::Absent(reason) => (Vec::new(), reason),
            Survey::Unknown(reason) => (Vec::new(), format!("devices are unknown: {reason}")),
        };
        let first = devices.first().ok_or(absence.as_str());
        let chosen = Route::forced(None).and_then(|forced| match forced {
            // No route is known to be impossible yet.
            Some(_) if !devices_known => {
                Plan::choose(Ok(&DeviceInfo::unsettled(0, platform)), forced)
            }
            _ => Plan::choose(first, forced),
        });
        let route_error = chosen.as_ref().err().map(ToString::to_string);
        let plan = chosen.unwrap_or_else(|_| Plan::automatic(first));
        Self {
            platform,
            driver_version: vendor.version(),
            devices,
            devices_known,
            route: plan.host_made.0,
            reason: plan.host_made.1,
            device_route: plan.device_made.0,
            device_reason: plan.device_made.1,
            route_error,
        }
    }
}
