//! The `pinlane` command, run as its users run it.

#[cfg(target_os = "linux")]
mod clean;
mod load;
mod load_device;
#[cfg(target_os = "linux")]
mod load_hazards;
#[cfg(target_os = "linux")]
mod probe;
mod support;
