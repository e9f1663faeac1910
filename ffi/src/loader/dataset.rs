//! A dataset's handle, and the worker's side of a loader.

use std::ffi::c_char;
use std::sync::Arc;

use pinlane::Result;
use pinlane_loader::{FileDataset, Loader, LoaderBuilder, serve, serve_with};

use super::callbacks::{Callbacks, Streamed, pinlane_dataset_callbacks};
use crate::boundary::{fault, give, guard, need, read, release, texts};
use crate::status::{pinlane_bool, pinlane_status};

/// What a loader loads from. Any number of loaders may share it.
pub struct pinlane_dataset(Kind);

#[derive(Clone)]
enum Kind {
    Indexed(Arc<Callbacks>),
    Stream(Arc<Callbacks>),
    Files(FileDataset),
}

impl pinlane_dataset {
    pub(super) fn start_threads(&self, builder: LoaderBuilder, workers: usize) -> Result<Loader> {
        match self.0.clone() {
            Kind::Indexed(it) | Kind::Stream(it) if workers > 1 && it.has_shared_state() => {
                Err(fault!(
                    InvalidInput,
                    "{workers} threads cannot share one `state`: set `open`"
                ))
            }
            Kind::Indexed(it) => builder.threads_with(workers, || it.open()),
            Kind::Stream(it) => builder.threads_with(workers, || it.open().map(Streamed)),
            Kind::Files(files) => builder.threads(workers, files),
        }
    }
}

/// Makes a dataset of callbacks. None of them is called yet.
///
/// Ownership: `*dataset` is owned. On success it takes `user_data`. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_dataset_new(
    callbacks: *const pinlane_dataset_callbacks,
    dataset: Option<&mut *mut pinlane_dataset>,
) -> pinlane_status {
    guard(|| {
        need!(dataset);
        // SAFETY: the header asks for a struct that has its size, and describes the callbacks.
        let callbacks = Arc::new(unsafe { Callbacks::new(read("callbacks", callbacks)?) }?);
        *dataset = give(pinlane_dataset(match callbacks.is_stream() {
            true => Kind::Stream(callbacks),
            false => Kind::Indexed(callbacks),
        }));
        Ok(())
    })
}

/// Maps .npy and .safetensors files as a dataset; `paths` ends in NULL. Each array is a field, named
/// after its file's stem or its key, whose first axis counts the samples. The files must not change
/// while the dataset lives.
///
/// Ownership: `*dataset` is owned. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_dataset_open_files(
    paths: *const *const c_char,
    dataset: Option<&mut *mut pinlane_dataset>,
) -> pinlane_status {
    guard(|| {
        need!(dataset);
        // SAFETY: the header asks for C strings, then NULL.
        let files = FileDataset::open(unsafe { texts("paths", paths) }?)?;
        *dataset = give(pinlane_dataset(Kind::Files(files)));
        Ok(())
    })
}

/// Frees a dataset's handle. Loaders that use the dataset keep it.
///
/// Ownership: takes `dataset`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_dataset_free(dataset: Option<Box<pinlane_dataset>>) {
    release(dataset);
}

/// Whether a loader started this process, which should then call pinlane_serve.
///
/// Ownership: none. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_is_worker() -> pinlane_bool {
    pinlane_loader::is_worker().into()
}

/// Makes batches for the loader that started this process, in whatever language, and then calls
/// exit(0), or exit(69) if that loader is gone already. It returns only to say why it cannot. From
/// this call on, the process ends within a second of the loader's death, even inside a callback. No
/// other function ends its process.
///
/// Ownership: `dataset` is borrowed until the process ends. Threads: shared; one call a process.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_serve(dataset: Option<&pinlane_dataset>) -> pinlane_status {
    guard(|| {
        need!(dataset);
        let served = match dataset.0.clone() {
            Kind::Indexed(it) => serve_with(|| it.open()),
            Kind::Stream(it) => serve_with(|| it.open().map(Streamed)),
            Kind::Files(files) => serve(files),
        };
        // Keeps the handle reachable at the exit, or a leak checker would blame the caller.
        std::hint::black_box(dataset);
        served.map(|never| match never {})
    })
}
