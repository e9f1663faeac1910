//! The device routes between real processes. `docs/devices.md` says how to run them on a GPU.

// The simulator exists for these two only.
#![cfg(any(target_os = "linux", windows))]

#[macro_use]
mod support;

mod adapter;
mod backend;
mod capture;
mod device_made;
mod failures;
mod fences;
#[cfg(target_os = "linux")]
mod fork;
mod limits;
mod loader;
mod mapped;
mod pinning;
mod probe;
mod routes;
mod steady;
mod subscribers;
mod targets;
mod unrelated_work;
mod upload;
