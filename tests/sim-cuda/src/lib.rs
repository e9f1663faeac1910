//! A strict simulated CUDA driver and NVML. `docs/simulator.md` is its manual.

pub mod profile;
