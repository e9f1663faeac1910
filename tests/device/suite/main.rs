//! The device routes between real processes. `docs/devices.md` says how to run them on a GPU.

// The simulator exists for Linux only.
#![cfg(target_os = "linux")]

#[macro_use]
mod support;

mod adapter;
mod backend;
mod capture;
mod device_made;
mod failures;
mod fences;
mod fork;
mod limits;
mod loader;
mod pinning;
mod probe;
mod routes;
mod steady;
mod upload;
