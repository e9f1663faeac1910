//! The loader as its users meet it.

mod collate;
#[cfg(unix)]
mod deaths;
#[cfg(target_os = "linux")]
mod devices;
mod engine;
mod failures;
mod files;
#[cfg(target_os = "linux")]
mod lifetime;
mod logs;
mod order;
mod resume;
mod streams;
mod support;
