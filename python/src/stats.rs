//! Counters as dictionaries.

use pinlane::Route;
use pyo3::{prelude::*, types::PyDict};

/// The routes that were taken, with their batches.
pub fn routes(py: Python<'_>, count: impl Fn(Route) -> u64) -> PyResult<Bound<'_, PyAny>> {
    let routes = py.import("collections")?.call_method0("Counter")?;
    for &route in Route::ALL.iter().filter(|&&route| count(route) > 0) {
        routes.set_item(route.name(), count(route))?;
    }
    Ok(routes)
}

pub fn of_receiver<'py>(py: Python<'py>, stats: &pinlane::Stats) -> PyResult<Bound<'py, PyDict>> {
    let dict = PyDict::new(py);
    dict.set_item("routes", routes(py, |route| stats.batches_by(route))?)?;
    dict.set_item("batches", stats.batches)?;
    dict.set_item("bytes", stats.bytes)?;
    dict.set_item("downloaded", stats.downloaded)?;
    dict.set_item("arenas", stats.arenas)?;
    dict.set_item("arena_bytes", stats.arena_bytes)?;
    dict.set_item("peak_arena_bytes", stats.peak_arena_bytes)?;
    dict.set_item("held_bytes", stats.held_bytes)?;
    dict.set_item("pinned_bytes", stats.pinned_bytes)?;
    dict.set_item("device_bytes", stats.device_bytes)?;
    dict.set_item("waits", stats.waits)?;
    dict.set_item("wait_seconds", stats.wait.as_secs_f64())?;
    Ok(dict)
}
