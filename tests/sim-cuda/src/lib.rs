//! A strict simulated CUDA driver and NVML. `docs/simulator.md` is its manual.
//!
//! `api` has the exports and their argument checks, `process` admits each call, and `model` is the
//! state that they act on. `os` is the only module that knows the platform.

// Empty wherever `os` has no version, so that the workspace still builds there.
#![cfg(any(target_os = "linux", windows))]

mod api;
mod code;
mod model;
mod os;
mod process;
pub mod profile;
mod report;
mod settings;
