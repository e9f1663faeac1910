//! A worker's main loop, and the way into it for a process.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};

use pinlane::{Error, ErrorKind, Result, SenderOptions, Wait::Forever};

use super::protocol::{INTRODUCTION, encode_failure};
use super::runner::Runner;
use crate::dataset::{DatasetResult, Source, guard};
use crate::engine::{Work, Worker};
use crate::error::fault;

/// Tells a process that it is a worker, and whose.
pub(crate) const ADDRESS_VARIABLE: &str = "PINLANE_WORKER";

/// The exit code of a worker that finds no loader at its address: `EX_UNAVAILABLE`.
pub(crate) const NO_LOADER: i32 = 69;

/// Whether this process has taken up its address, which is good for one connection.
static HAS_CONNECTED: AtomicBool = AtomicBool::new(false);

/// Whether a loader started this process, which should then call [`serve`].
pub fn is_worker() -> bool {
    address().is_some()
}

fn address() -> Option<String> {
    let address = std::env::var(ADDRESS_VARIABLE).ok();
    address.filter(|address| !address.is_empty())
}

fn connect() -> Result<Worker> {
    let not_a_worker = "no loader started this process, so there is nobody to serve";
    let address = address().ok_or_else(|| fault!(InvalidInput, "{not_a_worker}"))?;
    if HAS_CONNECTED.swap(true, Ordering::Relaxed) {
        return Err(fault!(InvalidInput, "this process is serving already"));
    }
    let worker = Worker::connect(&address, SenderOptions::new());
    worker.map_err(|error| error.context("cannot reach the loader that started this worker"))
}

/// Makes batches from `dataset` for the loader that started this process, and then ends the
/// process. It returns only to say why it cannot. If the loader has gone already, it ends the
/// process at once, with exit code 69.
///
/// From this call on, the process ends within a second of the loader's death, even while it is
/// inside the dataset's code. Nothing watches before it, so build a slow dataset in [`serve_with`].
///
/// ```no_run
/// use pinlane_loader::{FileDataset, Loader, is_worker, serve};
///
/// if is_worker() {
///     serve(FileDataset::open(["images.npy", "labels.npy"])?)?;
/// }
/// let mut loader = Loader::builder().batch_size(256).processes(4)?;
/// # Ok::<(), pinlane_loader::Error>(())
/// ```
pub fn serve<Kind>(dataset: impl Source<Kind>) -> Result<Infallible> {
    serve_with(|| Ok(dataset))
}

/// Like [`serve`], for a dataset that takes long to build or may fail to. The loader's death is
/// noticed during `build` too, and an error or a panic in it reaches the loader with its message.
/// In a replacement that error is returned, and the loader counts the exit as one more death.
pub fn serve_with<Kind, D: Source<Kind>>(
    build: impl FnOnce() -> DatasetResult<D>,
) -> Result<Infallible> {
    use ErrorKind::{Closed, NotFound, PeerDied};
    let worker = match connect() {
        // After an early Ctrl-C each worker would print this. A loader that lives explains the code.
        Err(error) if matches!(error.kind(), NotFound | Closed | PeerDied) => {
            tracing::debug!(%error, "this worker leaves");
            std::process::exit(NO_LOADER)
        }
        worker => worker?,
    };
    worker.start_watchdog()?;
    build_and_work(worker, build)?;
    std::process::exit(0)
}

/// Keeps a worker from starting workers that would do the same, without end.
pub(crate) fn check_may_start_workers(is_this_program: bool) -> Result<()> {
    if !is_worker() || (HAS_CONNECTED.load(Ordering::Relaxed) && !is_this_program) {
        return Ok(());
    }
    let error = fault!(
        InvalidInput,
        "this process is a loader's worker, but it started a loader with worker processes of its \
         own; begin `main` with `if is_worker() {{ serve(dataset)?; }}`"
    );
    // The first loader's user should read this too, and not only that a worker has exited.
    if let Err(unsent) = connect().and_then(|worker| refuse(worker, &error)) {
        tracing::debug!(%unsent, "cannot tell the loader why this worker does not serve");
    }
    Err(error)
}

/// The life of a worker that is a thread.
pub(crate) fn work_at<Kind, D: Source<Kind>>(
    address: &str,
    build: impl FnOnce() -> DatasetResult<D>,
) -> Result<()> {
    build_and_work(Worker::connect(address, SenderOptions::new())?, build)
}

fn build_and_work<Kind, D: Source<Kind>>(
    worker: Worker,
    build: impl FnOnce() -> DatasetResult<D>,
) -> Result<()> {
    match guard(build) {
        Ok(dataset) => work(worker, dataset),
        Err(error) => refuse(worker, &error.context("cannot build the dataset")),
    }
}

fn work<Kind, D: Source<Kind>>(mut worker: Worker, dataset: D) -> Result<()> {
    let mut runner = Runner::new(dataset, worker.index());
    let outcome = loop {
        match worker.next(Forever)? {
            Work::Epoch {
                epoch,
                setup,
                batches,
                state,
            } => runner.begin(epoch, setup, batches, state),
            Work::Order { number, order } => {
                runner.accept(number, order);
                // If the loader is gone, `next` takes note, so that the watchdog allows no farewell.
                if let Err(error) = answer(&mut worker, &mut runner).or_else(unless_gone) {
                    break Err(error);
                }
            }
            Work::Stop => break Ok(()),
        }
    };
    // The lane ends first, so that the loader does not wait for the dataset's destructor.
    drop(worker);
    outcome
}

fn answer<Kind, D: Source<Kind>>(worker: &mut Worker, runner: &mut Runner<D, Kind>) -> Result<()> {
    let mut batch = worker.sender().batch()?;
    let outcome = runner.answer(&mut batch);
    let mut value = batch.into_value();
    if let Some(state) = &outcome.state {
        worker.attach_state(state, Forever)?;
    }
    let sent = outcome.is_filled.and_then(|is_filled| match is_filled {
        true => worker.reply(&mut value, Forever),
        false => worker.end(Forever),
    });
    drop(value);
    sent.or_else(|error| worker.fail(&mut encode_failure(&error), Forever))
}

/// Answers the loader's start with `error`. A replacement returns it instead, so that its orders go
/// to the next one and are not spent on errors.
fn refuse(mut worker: Worker, error: &Error) -> Result<()> {
    loop {
        match worker.next(Forever)? {
            Work::Epoch { setup, .. } if setup == INTRODUCTION => {}
            Work::Epoch { .. } => return Err(error.clone()),
            Work::Order { .. } => {
                let sent = worker.fail(&mut encode_failure(error), Forever);
                sent.or_else(unless_gone)?;
            }
            Work::Stop => return Ok(()),
        }
    }
}

/// The loader's going is how a worker's job ends, and no failure.
fn unless_gone(error: Error) -> Result<()> {
    match error.kind() {
        ErrorKind::Closed | ErrorKind::PeerDied => Ok(()),
        _ => Err(error),
    }
}
