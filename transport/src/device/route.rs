//! Routes, and the choice among them as a pure function of the facts.

use std::{fmt, str::FromStr};

use super::DeviceInfo;
use crate::error::{Error, Result, bail, error};

/// How a batch reached the consumer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Route {
    /// In a host arena that is not pinned.
    Shared,
    /// In a host arena that a device can read directly.
    Pinned,
    /// From a host arena that is not pinned, through buffers that the driver pinned.
    Staged,
    /// In a device arena that the worker wrote into.
    Ipc,
    /// In a pinned host arena that kernels read in place, with no upload. Meant for integrated
    /// GPUs, and taken only when it is forced.
    Mapped,
}

impl Route {
    /// Every route.
    pub const ALL: &'static [Self] = &[
        Self::Shared,
        Self::Pinned,
        Self::Staged,
        Self::Ipc,
        Self::Mapped,
    ];

    /// The lower-case name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Shared => "shared",
            Self::Pinned => "pinned",
            Self::Staged => "staged",
            Self::Ipc => "ipc",
            Self::Mapped => "mapped",
        }
    }

    /// The route that the option forces, or else the one that `PINLANE_ROUTE` does.
    pub(crate) fn forced(option: Option<Self>) -> Result<Option<Self>> {
        if option.is_some() {
            return Ok(option);
        }
        let value = std::env::var_os("PINLANE_ROUTE").unwrap_or_default();
        match &*value.to_string_lossy() {
            "" | "auto" => Ok(None),
            name => name
                .parse()
                .map(Some)
                .map_err(|e: Error| e.context("PINLANE_ROUTE")),
        }
    }
}

impl FromStr for Route {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let found = Self::ALL.iter().find(|route| route.name() == text);
        found.copied().ok_or_else(|| {
            error!(
                InvalidInput,
                "{text:?} is not a route: write shared, pinned, staged, ipc or mapped"
            )
        })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A note on the cost of a route, which never rules one out.
const OLD_DRIVER: &str = "; the driver is older than 12.5, so a thread waits for the device before \
                          a block is reused, unless a fence stream is named";

/// A route and the reason for it.
pub(crate) type Choice = (Route, String);

/// The routes of a receiver that asked for a device.
#[derive(Debug)]
pub(crate) struct Plan {
    pub host_made: Choice,
    /// Any route but `ipc` means that the worker downloads the batch first.
    pub device_made: Choice,
}

impl Plan {
    /// The best routes to `device`, or to none for the reason given.
    pub fn automatic(device: Result<&DeviceInfo, &str>) -> Self {
        let info = match device {
            Ok(info) => info,
            Err(absence) => return Self::by_host(Route::Shared, absence.into(), absence),
        };
        let name = &info.device;
        let (route, mut reason) = match info.registration {
            Some(true) => (Route::Pinned, format!("{name} can register host memory")),
            Some(false) => (Route::Staged, format!("{name} cannot register host memory")),
            None => (
                Route::Pinned,
                format!("{name} is expected to register host memory; the driver was not asked"),
            ),
        };
        if info.context_fence == Some(false) {
            reason += OLD_DRIVER;
        }
        match &info.ipc_obstacle {
            Some(obstacle) => Self::by_host(route, reason, obstacle),
            None => Self {
                host_made: (route, reason),
                device_made: (
                    Route::Ipc,
                    format!("nothing rules out IPC on {name}; each lane proves it before use"),
                ),
            },
        }
    }

    /// As [`automatic`](Self::automatic) unless a route is forced. One that cannot work is an error.
    pub fn choose(device: Result<&DeviceInfo, &str>, forced: Option<Route>) -> Result<Self> {
        let automatic = Self::automatic(device);
        let Some(route) = forced else {
            return Ok(automatic);
        };
        let (best, why) = match route {
            Route::Ipc => &automatic.device_made,
            _ => &automatic.host_made,
        };
        let why = why.trim_end_matches(OLD_DRIVER);
        let reason = format!("the route {route} is forced");
        match route {
            Route::Ipc if *best == route => Ok(Self {
                device_made: (route, reason),
                ..automatic
            }),
            Route::Pinned if *best == route => Ok(Self::by_host(route, reason.clone(), &reason)),
            Route::Staged if device.is_ok() => Ok(Self::by_host(route, reason.clone(), &reason)),
            Route::Mapped if *best == Route::Pinned => match device {
                Ok(info) if info.mapping == Some(false) => bail!(
                    Unsupported,
                    "{reason}, but cannot work: {} cannot map host memory",
                    info.device
                ),
                _ => Ok(Self::by_host(route, reason.clone(), &reason)),
            },
            Route::Shared => Ok(Self::by_host(route, reason.clone(), &reason)),
            _ => bail!(Unsupported, "{reason}, but cannot work: {why}"),
        }
    }

    fn by_host(route: Route, reason: String, why_not_ipc: &str) -> Self {
        Self {
            host_made: (route, reason),
            device_made: (route, why_not_ipc.into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Route::*, *};
    use crate::ErrorKind;
    use crate::device::{Platform, facts::Attributes};

    const DISCRETE: Attributes = Attributes {
        integrated: false,
        registration: true,
        mapping: true,
        unified_addressing: true,
        shareable: true,
        capability: (9, 0),
        context_fence: true,
    };
    const ORIN: Attributes = Attributes {
        integrated: true,
        capability: (8, 7),
        ..DISCRETE
    };
    const NANO: Attributes = Attributes {
        registration: false,
        capability: (5, 3),
        ..ORIN
    };

    fn plan(platform: Platform, attributes: Attributes, forced: Option<Route>) -> Result<Plan> {
        Plan::choose(Ok(&DeviceInfo::settled(0, platform, &attributes)), forced)
    }

    fn routes(plan: &Plan) -> (Route, Route) {
        (plan.host_made.0, plan.device_made.0)
    }

    #[test]
    fn each_platform_gets_its_routes_with_a_reason() {
        let spark = Attributes {
            capability: (12, 1),
            ..ORIN
        };
        let exclusive = Attributes {
            shareable: false,
            ..DISCRETE
        };
        for (platform, attributes, expected, why) in [
            (Platform::Linux, DISCRETE, (Pinned, Ipc), "proves"),
            (Platform::Jetson, DISCRETE, (Pinned, Ipc), "proves"),
            (Platform::Linux, ORIN, (Pinned, Pinned), "Jetson"),
            (Platform::Jetson, NANO, (Staged, Staged), "Jetson"),
            (Platform::Linux, spark, (Pinned, Pinned), "integrated"),
            (Platform::Linux, exclusive, (Pinned, Pinned), "compute mode"),
            (Platform::Wsl, DISCRETE, (Pinned, Pinned), "WSL"),
            (Platform::Windows, DISCRETE, (Pinned, Pinned), "Windows"),
        ] {
            let plan = plan(platform, attributes, None).unwrap();
            assert_eq!(routes(&plan), expected, "{plan:?}");
            assert!(plan.device_made.1.contains(why), "{plan:?}");
        }
    }

    #[test]
    fn a_forced_route_is_taken_where_it_can_work() {
        for (route, expected) in [
            (Shared, (Shared, Shared)),
            (Pinned, (Pinned, Pinned)),
            (Staged, (Staged, Staged)),
            (Ipc, (Pinned, Ipc)),
            (Mapped, (Mapped, Mapped)),
        ] {
            assert_eq!(
                routes(&plan(Platform::Linux, DISCRETE, Some(route)).unwrap()),
                expected
            );
        }
    }

    #[test]
    fn a_forced_route_that_cannot_work_is_an_error_with_the_cause() {
        for (result, why) in [
            (
                plan(Platform::Jetson, NANO, Some(Pinned)),
                "cannot register",
            ),
            (
                plan(Platform::Jetson, NANO, Some(Mapped)),
                "cannot register",
            ),
            (plan(Platform::Wsl, DISCRETE, Some(Ipc)), "zeros"),
            (Plan::choose(Err("no driver"), Some(Pinned)), "no driver"),
            (Plan::choose(Err("no driver"), Some(Staged)), "no driver"),
            (Plan::choose(Err("no driver"), Some(Ipc)), "no driver"),
        ] {
            let error = result.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Unsupported);
            assert!(error.to_string().contains(why), "{error}");
        }
    }

    #[test]
    fn without_a_device_the_route_is_shared_and_says_why() {
        let plan = Plan::choose(Err("no driver"), None).unwrap();
        assert_eq!(plan.host_made, (Shared, "no driver".into()));
    }

    #[test]
    fn an_old_driver_is_named_in_the_reason() {
        let old = Attributes {
            context_fence: false,
            ..DISCRETE
        };
        let (_, reason) = plan(Platform::Linux, old, None).unwrap().host_made;
        assert!(reason.contains("12.5"), "{reason}");

        let cannot_pin = Attributes {
            registration: false,
            ..old
        };
        let error = plan(Platform::Linux, cannot_pin, Some(Mapped)).unwrap_err();
        assert!(
            error.to_string().ends_with("cannot register host memory"),
            "{error}"
        );
    }
}
