//! The rate of each route to `cuda:0`, beside plain copies of the same size.
//!
//! Neither the plain copies nor the host worker refill their source, so that both measure the way
//! to the device and not the speed of one core's writes.

use std::error::Error;
use std::process::{Child, ExitCode};
use std::time::{Duration, Instant};

use pinlane::{
    Device, ErrorKind, Layout, Probe, Receiver, ReceiverOptions, Route, Sender, Stream, Wait,
};
use sim_harness::cuda::{self, Host};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const GPU: Device = Device::cuda(0);
/// A small batch, and 256 images of 3 x 224 x 224 bytes.
const SIZES: [usize; 2] = [4 << 20, 256 * 3 * 224 * 224];
const WINDOW: Duration = Duration::from_millis(400);
const WINDOWS: usize = 5;
/// Copies queued between two waits.
const DEPTH: usize = 32;
const GOAL_PERCENT: f64 = 95.0;
const SKIPPED: u8 = 77;

fn main() -> Result<ExitCode> {
    if let [_, channel, device, bytes] = &std::env::args().collect::<Vec<_>>()[..] {
        send_for_ever(channel, &device.parse()?, bytes.parse()?)?;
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
    SIZES
        .into_iter()
        .try_for_each(|bytes| compare(bytes, &probe))?;
    Ok(ExitCode::SUCCESS)
}

fn compare(bytes: usize, probe: &Probe) -> Result {
    println!("\nbatches of {bytes} bytes");
    let pinned = driver(Host::pinned(bytes, 1))?;
    let plain = copy_plainly(pinned, bytes)?;
    // SAFETY: its copies have ended.
    driver(unsafe { pinned.free() })?;
    let show = |name: &str, rates: Rates| {
        let percent = 100.0 * rates.median / plain.median;
        let Rates {
            median,
            lowest,
            highest,
        } = rates;
        println!(
            "  {name:<36}{median:>8.2} GB/s ({lowest:.2} to {highest:.2}){percent:>7.1}% of plain pinned"
        );
        percent
    };
    show("plain copy from cuMemHostAlloc", plain);
    show(
        "plain copy from pageable memory",
        copy_plainly(Host::pageable(bytes, 1), bytes)?,
    );

    let host_made = [Route::Pinned, Route::Staged].map(|route| (Device::CPU, route));
    for (made_on, route) in host_made
        .into_iter()
        .chain([(GPU, Route::Ipc), (GPU, probe.route)])
    {
        let name = format!("made on {made_on}, route {route}");
        match load(&made_on, route, bytes) {
            Ok(rates) => {
                let percent = show(&name, rates);
                if made_on.is_cpu() && route == Route::Pinned {
                    let verdict = if percent >= GOAL_PERCENT {
                        "met"
                    } else {
                        "MISSED"
                    };
                    println!("    the goal of {GOAL_PERCENT}% is {verdict}");
                }
            }
            // Forced routes that this machine lacks, which `pinlane probe --verify` tells from faults.
            Err(error) if route != probe.route || !made_on.is_cpu() => {
                println!("  {name:<36}not run: {error}")
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// In GB/s.
#[derive(Clone, Copy)]
struct Rates {
    median: f64,
    lowest: f64,
    highest: f64,
}

/// Times `queue`, which starts moving `bytes` on `stream`. The first window only warms up.
fn measure(bytes: usize, stream: cuda::Stream, mut queue: impl FnMut() -> Result) -> Result<Rates> {
    let mut rates = Vec::new();
    for _ in 0..=WINDOWS {
        let (start, mut count) = (Instant::now(), 0);
        while start.elapsed() < WINDOW {
            (0..DEPTH).try_for_each(|_| queue())?;
            driver(cuda::synchronize(stream))?;
            count += DEPTH;
        }
        rates.push((count * bytes) as f64 / 1e9 / start.elapsed().as_secs_f64());
    }
    let rates = &mut rates[1..];
    rates.sort_by(f64::total_cmp);
    Ok(Rates {
        median: rates[WINDOWS / 2],
        lowest: rates[0],
        highest: rates[WINDOWS - 1],
    })
}

fn copy_plainly(source: Host, bytes: usize) -> Result<Rates> {
    let (target, stream) = (driver(cuda::alloc(bytes))?, driver(cuda::side_stream())?);
    let rates = measure(bytes, stream, || driver(source.upload(target, stream)))?;
    driver(cuda::free(target).and(cuda::destroy_stream(stream)))?;
    Ok(rates)
}

/// A worker process, which is ended with its handle.
struct Worker(Child);

impl Drop for Worker {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}

fn load(made_on: &Device, route: Route, bytes: usize) -> Result<Rates> {
    let channel = pinlane::unique_name();
    let mut receiver: Receiver = ReceiverOptions::new()
        .device(GPU)
        .route(route)
        .bind(&channel)?;
    let arguments = [channel, made_on.to_string(), bytes.to_string()];
    let _worker = Worker(sim_harness::this_program().args(arguments).spawn()?);
    // The legacy stream is the consumer's, so it waits for each upload.
    measure(bytes, cuda::Stream::LEGACY, || {
        Ok(receiver.recv_within(Duration::from_secs(20)).map(drop)?)
    })
}

fn send_for_ever(channel: &str, device: &Device, bytes: usize) -> Result {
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
        sender.send(tensor)?;
    }
}

fn driver<T>(result: cuda::Result<T>) -> Result<T> {
    result.map_err(|code| format!("the driver returned {code}").into())
}
