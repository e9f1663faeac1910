//! Routes as numbers.

use std::ffi::{CString, c_char};
use std::sync::LazyLock;

use pinlane::{Result, Route};

use crate::boundary::{c_string, fault, guard, need};
use crate::status::pinlane_status;

/// How a batch reaches the consumer. A later release may add routes.
pub type pinlane_route = i32;
/// As an option: whatever PINLANE_ROUTE in the environment says, or else the best that works.
pub const PINLANE_ROUTE_AUTO: pinlane_route = 0;
/// In a host arena that is not pinned.
pub const PINLANE_ROUTE_SHARED: pinlane_route = 1;
/// In a host arena that a device can read directly.
pub const PINLANE_ROUTE_PINNED: pinlane_route = 2;
/// From a host arena that is not pinned, through buffers that the driver pinned.
pub const PINLANE_ROUTE_STAGED: pinlane_route = 3;
/// In a device arena that the worker wrote into.
pub const PINLANE_ROUTE_IPC: pinlane_route = 4;
/// In a pinned host arena that kernels read in place, with no upload. Taken only when forced.
pub const PINLANE_ROUTE_MAPPED: pinlane_route = 5;

#[inline]
pub(crate) fn route_code(route: Route) -> pinlane_route {
    match route {
        Route::Shared => PINLANE_ROUTE_SHARED,
        Route::Pinned => PINLANE_ROUTE_PINNED,
        Route::Staged => PINLANE_ROUTE_STAGED,
        Route::Ipc => PINLANE_ROUTE_IPC,
        Route::Mapped => PINLANE_ROUTE_MAPPED,
        _ => PINLANE_ROUTE_AUTO,
    }
}

/// `None` for the automatic choice.
pub(crate) fn route_of(code: pinlane_route) -> Result<Option<Route>> {
    if code == PINLANE_ROUTE_AUTO {
        return Ok(None);
    }
    match Route::ALL.iter().find(|&&route| route_code(route) == code) {
        Some(&route) => Ok(Some(route)),
        None => Err(fault!(InvalidInput, "{code} is not a pinlane_route")),
    }
}

/// A counter for each route, at the route's number.
pub(crate) fn count_by_route(count: impl Fn(Route) -> u64) -> [u64; 8] {
    let mut counts = [0; 8];
    for &route in Route::ALL {
        counts[route_code(route) as usize] = count(route);
    }
    counts
}

/// A route's name, such as "pinned".
///
/// Ownership: `*name` is static. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_route_name(
    route: pinlane_route,
    name: Option<&mut *const c_char>,
) -> pinlane_status {
    static NAMES: LazyLock<Vec<CString>> =
        LazyLock::new(|| Route::ALL.iter().map(|it| c_string(it.name())).collect());
    guard(|| {
        need!(name);
        *name = route_of(route)?.map_or(c"auto".as_ptr(), |it| NAMES[it as usize].as_ptr());
        Ok(())
    })
}

#[cfg(test)]
#[test]
fn every_route_has_a_number() {
    for &route in Route::ALL {
        assert_eq!(route_of(route_code(route)).unwrap(), Some(route));
    }
}
