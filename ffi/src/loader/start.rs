//! The three ways to start a loader.

use std::ffi::c_char;
use std::process::{Command, Stdio};

use super::dataset::pinlane_dataset;
use super::options::{builder, pinlane_loader_options};
use super::running::pinlane_loader;
use crate::boundary::{fault, give, guard, need, texts};
use crate::status::pinlane_status;

/// Starts a loader whose workers are copies of this program, with this process's arguments. Each
/// must find that it pinlane_is_worker, and call pinlane_serve. It returns when every worker has
/// opened its dataset. `options` may be NULL.
///
/// Ownership: `*loader` is owned. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_loader_processes(
    options: *const pinlane_loader_options,
    workers: usize,
    loader: Option<&mut *mut pinlane_loader>,
) -> pinlane_status {
    guard(|| {
        need!(loader);
        // SAFETY: the header describes the options.
        let builder = unsafe { builder(options) }?;
        *loader = give(pinlane_loader(builder.processes(workers)?));
        Ok(())
    })
}

/// As pinlane_loader_processes, with workers that run `argv`: a program, which is looked for in
/// PATH, then its arguments, then NULL. It must call pinlane_serve, or its equal in Rust.
///
/// Ownership: `*loader` is owned; `argv` is copied. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_loader_command(
    options: *const pinlane_loader_options,
    workers: usize,
    argv: *const *const c_char,
    loader: Option<&mut *mut pinlane_loader>,
) -> pinlane_status {
    guard(|| {
        need!(loader);
        // SAFETY: the header describes the options, and asks for C strings, then NULL.
        let (builder, argv) = unsafe { (builder(options)?, texts("argv", argv)?) };
        let Some((program, arguments)) = argv.split_first() else {
            return Err(fault!(InvalidInput, "`argv` names no program"));
        };
        let mut command = Command::new(program);
        command.args(arguments).stdin(Stdio::null());
        *loader = give(pinlane_loader(builder.command(workers, command)?));
        Ok(())
    })
}

/// As pinlane_loader_processes, with workers that are threads. With 0 workers each batch is made
/// inside pinlane_loader_next_batch, unless receiver options or a route call for one thread.
///
/// Ownership: `*loader` is owned, and shares `dataset`. Threads: shared, on `dataset`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_loader_threads(
    options: *const pinlane_loader_options,
    workers: usize,
    dataset: Option<&pinlane_dataset>,
    loader: Option<&mut *mut pinlane_loader>,
) -> pinlane_status {
    guard(|| {
        need!(dataset, loader);
        // SAFETY: the header describes the options.
        let builder = unsafe { builder(options) }?;
        *loader = give(pinlane_loader(dataset.start_threads(builder, workers)?));
        Ok(())
    })
}
