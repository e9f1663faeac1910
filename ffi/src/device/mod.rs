//! Routes, the probe, and back ends that C supplies.

mod route;

mod probe;

mod cleanup;

mod backend;

pub(crate) use backend::pinlane_backend;
pub(crate) use route::{count_by_route, pinlane_route, route_code, route_of};
