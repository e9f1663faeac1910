//! The rate of each route to `cuda:0` beside plain copies of the same size, and the cost of a fence.
//!
//! The plain copies do not refill their source, and neither does a worker unless its row says so.
//! Those rows measure the way to the device, and not the speed of the cores' writes.

use std::error::Error;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use pinlane::{
    Device, ErrorKind, Layout, Probe, Receiver, ReceiverOptions, Route, Sender, Stream, Wait,
};
use sim_harness::cuda::{self, Host};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const GPU: Device = Device::cuda(0);
/// 256 images of 3 x 224 x 224 bytes, and a small batch.
const SIZES: [usize; 2] = [256 * 3 * 224 * 224, 4 << 20];
const WINDOW: Duration = Duration::from_millis(250);
const WINDOWS: usize = 5;
/// Copies queued between two waits.
const DEPTH: usize = 32;
const PATIENCE: Duration = Duration::from_secs(10);
/// The most workers that write their batches.
const WRITERS: usize = 8;
const GOAL_PERCENT: f64 = 95.0;
const SKIPPED: u8 = 77;

fn main() -> Result<ExitCode> {
    if let [_, channel, device, bytes, writes] = &std::env::args().collect::<Vec<_>>()[..] {
        send_for_ever(channel, &device.parse()?, bytes.parse()?, writes.parse()?)?;
        return Ok(ExitCode::SUCCESS);
    }
    let probe = Probe::with_driver();
    let Some(info) = probe.devices.first() else {
        println!("skipped: {}", probe.reason);
        return Ok(SKIPPED.into());
    };
    if cuda::is_simulated() {
        println!("SIMULATED DRIVER: these figures say nothing about a GPU.");
    }
    println!(
        "{}, median and range of {WINDOWS} windows",
        info.name.as_deref().unwrap_or("cuda:0")
    );
    driver(cuda::start(0))?;
    let outcomes = [
        compare(SIZES[0], &probe),
        compare_fences(&probe),
        compare(SIZES[1], &probe),
    ];
    let mut status = ExitCode::SUCCESS;
    for error in outcomes.into_iter().filter_map(Result::err) {
        println!("FAILED: {error}");
        status = ExitCode::FAILURE;
    }
    Ok(status)
}

/// One row of the table.
struct Case {
    made_on: Device,
    route: Route,
    /// How many workers write every byte of their batches. With none, one sends them as they are.
    writers: usize,
}

/// A failed row does not keep the others from running.
fn compare(bytes: usize, probe: &Probe) -> Result {
    println!("\nbatches of {bytes} bytes");
    let pinned = driver(Host::pinned(bytes, 1))?;
    let plain = copy_plainly(pinned, bytes)?;
    // SAFETY: its copies have ended.
    driver(unsafe { pinned.free() })?;
    let show = |name: &str,
                Spread {
                    median,
                    lowest,
                    highest,
                }| {
        let percent = 100.0 * median / plain.median;
        println!(
            "  {name:<42}{median:>8.2} GB/s ({lowest:.2} to {highest:.2}){percent:>7.1}% of plain pinned"
        );
        percent
    };
    show("plain copy from cuMemHostAlloc", plain);
    show(
        "plain copy from pageable memory",
        copy_plainly(Host::pageable(bytes, 1), bytes)?,
    );

    let cores = std::thread::available_parallelism()?.get();
    let mut outcome = Ok(());
    for (made_on, route, writers) in [
        (Device::CPU, Route::Pinned, 0),
        (Device::CPU, probe.route, (cores - 1).clamp(1, WRITERS)),
        (Device::CPU, Route::Staged, 0),
        (Device::CPU, Route::Mapped, 0),
        (GPU, Route::Ipc, 0),
        (GPU, probe.route, 0),
    ] {
        let name = match writers {
            0 => format!("made on {made_on}, route {route}"),
            _ => format!("written by {writers} workers, route {route}"),
        };
        let has_goal = made_on.is_cpu() && route == Route::Pinned;
        let is_automatic = made_on.is_cpu() && route == probe.route;
        match load(
            &Case {
                made_on,
                route,
                writers,
            },
            bytes,
        ) {
            Ok(rates) => {
                let is_met = show(&name, rates) >= GOAL_PERCENT;
                if has_goal {
                    let verdict = if is_met { "met" } else { "MISSED" };
                    println!("    the goal of {GOAL_PERCENT}% is {verdict}");
                }
            }
            // `pinlane probe --verify` tells a forced route that this machine lacks from a fault.
            Err(error) => {
                println!("  {name:<42}not run: {error}");
                if is_automatic {
                    outcome = Err(error);
                }
            }
        }
    }
    outcome
}

/// Times a tiny batch from its receive until its block is free, with each kind of fence and none.
fn compare_fences(probe: &Probe) -> Result {
    println!("\nfrom a receive until the dropped batch is free, on an idle device");
    let pinning = || ReceiverOptions::new().route(Route::Pinned);
    if probe.route != Route::Pinned {
        println!("  fences not timed: {}", probe.reason);
        return Ok(());
    }
    let unfenced = time_round(ReceiverOptions::new(), None)?.median;
    println!("  {:<42}{unfenced:>8.2} us", "not pinned");
    for (name, stream) in [
        ("fence on the whole context", None),
        ("fence on a named stream", Some(Stream::default())),
    ] {
        let Spread {
            median,
            lowest,
            highest,
        } = time_round(pinning(), stream)?;
        let cost = median - unfenced;
        println!(
            "  {name:<42}{median:>8.2} us ({lowest:.2} to {highest:.2}); the fence costs {cost:.2} us"
        );
    }
    Ok(())
}

/// In microseconds.
fn time_round(options: ReceiverOptions, fence_stream: Option<Stream>) -> Result<Spread> {
    let channel = pinlane::unique_name();
    let mut receiver = options.bind(&channel)?;
    receiver.set_fence_stream(fence_stream);
    let mut sender = Sender::connect(&channel)?;
    in_windows(|| {
        let start = Instant::now();
        let (mut count, mut timed) = (0, Duration::ZERO);
        while start.elapsed() < WINDOW {
            let tensor = sender.reserve(Layout::of::<u8>([64])?, PATIENCE)?;
            sender.send(tensor)?;
            let receiving = Instant::now();
            drop(receiver.recv_within(PATIENCE)?);
            (count, timed) = (count + 1, timed + receiving.elapsed());
            // The fence must pass before the next, or one would serve many batches.
            while receiver.stats().held_bytes > 0 {
                let polling = Instant::now();
                receiver.try_recv()?;
                timed += polling.elapsed();
            }
        }
        Ok(timed.as_secs_f64() * 1e6 / f64::from(count))
    })
}

#[derive(Clone, Copy)]
struct Spread {
    median: f64,
    lowest: f64,
    highest: f64,
}

/// The first window only warms up.
fn in_windows(mut window: impl FnMut() -> Result<f64>) -> Result<Spread> {
    window()?;
    let mut figures = (0..WINDOWS).map(|_| window()).collect::<Result<Vec<_>>>()?;
    figures.sort_by(f64::total_cmp);
    Ok(Spread {
        median: figures[WINDOWS / 2],
        lowest: figures[0],
        highest: figures[WINDOWS - 1],
    })
}

/// The GB/s of `queue`, which starts moving `bytes` on `stream`.
fn measure(
    bytes: usize,
    stream: cuda::Stream,
    mut queue: impl FnMut() -> Result,
) -> Result<Spread> {
    // The simulator copies slowly, and only shows that this program runs.
    let depth = if cuda::is_simulated() { 1 } else { DEPTH };
    in_windows(|| {
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < WINDOW {
            (0..depth).try_for_each(|_| queue())?;
            count += depth;
            driver(cuda::synchronize(stream))?;
        }
        Ok((count * bytes) as f64 / 1e9 / start.elapsed().as_secs_f64())
    })
}

fn copy_plainly(source: Host, bytes: usize) -> Result<Spread> {
    let (target, stream) = (driver(cuda::alloc(bytes))?, driver(cuda::side_stream())?);
    let rates = measure(bytes, stream, || driver(source.upload(target, stream)))?;
    driver(cuda::free(target).and(cuda::destroy_stream(stream)))?;
    Ok(rates)
}

fn load(case: &Case, bytes: usize) -> Result<Spread> {
    let channel = pinlane::unique_name();
    let mut receiver: Receiver = ReceiverOptions::new()
        .device(GPU)
        .route(case.route)
        .bind(&channel)?;
    let writes = (case.writers > 0).to_string();
    let arguments = [channel, case.made_on.to_string(), bytes.to_string(), writes];
    let start = |_| test_support::Child::spawn(test_support::this_program().args(&arguments));
    let _workers: Vec<_> = (0..case.writers.max(1)).map(start).collect();
    let scratch = driver(cuda::alloc(bytes))?;
    // The legacy stream is the consumer's, so it waits for each upload.
    let rates = measure(bytes, cuda::Stream::LEGACY, || {
        let batch = receiver.recv_within(PATIENCE)?;
        // Nothing moves on this route until the device reads it.
        if let (Route::Mapped, Some(tensor)) = (case.route, batch.value().as_tensor()) {
            let source = tensor.as_ptr() as u64;
            driver(cuda::copy_on_device(
                scratch,
                source,
                bytes,
                cuda::Stream::LEGACY,
            ))?;
        }
        Ok(())
    })?;
    driver(cuda::free(scratch))?;
    Ok(rates)
}

fn send_for_ever(channel: &str, device: &Device, bytes: usize, writes: bool) -> Result {
    let piece = vec![1; if writes { 256 << 10 } else { 0 }];
    let mut sender = Sender::connect(channel)?;
    if device.is_cuda() {
        driver(cuda::start(0))?;
    }
    loop {
        let layout = Layout::of::<u8>([bytes])?;
        let mut tensor = match sender.reserve_on(device, layout, Stream::default(), Wait::Forever) {
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            other => other?,
        };
        if device.is_cuda() {
            driver(cuda::fill(
                tensor.as_mut_ptr() as u64,
                1,
                bytes,
                cuda::Stream::LEGACY,
            ))?;
        }
        if writes {
            for offset in (0..bytes).step_by(piece.len()) {
                tensor.write_at(offset, &piece[..piece.len().min(bytes - offset)])?;
            }
        }
        sender.send(tensor)?;
    }
}

fn driver<T>(result: cuda::Result<T>) -> Result<T> {
    result.map_err(|code| format!("the driver returned {code}").into())
}
