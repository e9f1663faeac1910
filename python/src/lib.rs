//! The private native module of the Python package. `pinlane/_native.pyi` describes it.

mod arena;
mod channel;
mod collate;
mod error;
mod fence;
mod guarded;
mod interop;
mod loader;
mod orders;
mod outgoing;
mod outlet;
mod publisher;
mod queue;
mod read_only;
mod reservation;
mod rows;
mod shared_list;
mod stats;
mod store;
mod subscriber;
mod target;
mod tensor;
mod tree;

use std::ffi::OsString;

use pyo3::prelude::*;

/// The probe's report, as JSON.
#[pyfunction]
fn probe(py: Python<'_>, driver: bool) -> PyResult<String> {
    let report = py.detach(|| match driver {
        true => pinlane::Probe::with_driver(),
        false => pinlane::probe(),
    });
    serde_json::to_string(&report).map_err(|cause| error::Error::new_err(cause.to_string()))
}

/// Removes the names that killed processes left behind, and returns them.
#[pyfunction]
fn clean(py: Python<'_>) -> error::Result<Vec<String>> {
    Ok(py.detach(pinlane::clean)?)
}

/// Runs the `pinlane` command, which starts its workers with `own_command`.
#[pyfunction]
fn run_command(py: Python<'_>, arguments: Vec<OsString>, own_command: Vec<OsString>) -> u8 {
    py.detach(|| pinlane_cli::run(arguments, &own_command))
}

// Reading a foreign array relies on the GIL to keep its description still.
#[pymodule(gil_used = true)]
mod _native {
    #[pymodule_export]
    use super::{
        arena::Arena,
        channel::{Receiver, Sender},
        clean,
        collate::collate,
        error::{ClosedError, Error, PeerDiedError},
        fence::{Fence, Fencer},
        loader::{
            Counters, Delivery, Engine, EpochStart, Order, Position, Progress, Replies, Stopwatch,
            Taken, Worker, WorkerPosition, batch_seed,
        },
        orders::pickle_indices,
        outgoing::Outgoing,
        probe,
        publisher::{Publisher, Replier},
        queue::{Getter, Putter, Queue},
        reservation::Reservation,
        rows::gather_rows,
        run_command,
        shared_list::{ListBuilder, PickleList},
        store::Store,
        subscriber::Subscriber,
        tensor::{Tensor, to_torch, torch_dtypes},
    };

    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");
}
