//! `pinlane probe --verify`: real bytes over each route, from a second process.

use std::ffi::OsString;
use std::fmt;
use std::io::Read;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use pinlane::{
    Batch, Device, Error, ErrorKind, Layout, Probe, Receiver, ReceiverOptions, Result, Route,
    SenderOptions, Stream, Strided, Value,
};

const GPU: Device = Device::cuda(0);
/// More than can be in flight, so that blocks are reused.
const BATCHES: u32 = 12;
const WORDS: u32 = 1 << 16;
const PATIENCE: Duration = Duration::from_secs(60);

/// The contents of a batch. No two words of a trial are the same, and none is zero.
fn words(batch: u32) -> Vec<u32> {
    (1..=WORDS)
        .map(|word| (batch * WORDS + word).wrapping_mul(0x9e37_79b1))
        .collect()
}

/// The second process.
#[derive(clap::Args)]
pub(crate) struct Send {
    channel: String,
    made_on: Device,
}

impl Send {
    pub(crate) fn run(&self) -> Result<()> {
        // The channel was bound first, so if it is not there the command has ended.
        let options = SenderOptions::new().wait_for_bind(false);
        let mut sender = options.connect(&self.channel)?;
        for number in 0..BATCHES {
            let layout = Layout::of::<u32>([WORDS as usize])?;
            let mut tensor =
                match sender.reserve_on(&self.made_on, layout, Stream::default(), PATIENCE) {
                    // Only this side can tell that IPC failed its proof.
                    Err(error) if error.kind() == ErrorKind::Unsupported => {
                        return sender.send(Value::Str(error.to_string()));
                    }
                    other => other?,
                };
            tensor.copy_from(&Strided::from_slice(&words(number), [WORDS as usize])?)?;
            sender.send(tensor)?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Verdict {
    Passed,
    /// The machine lacks the route, and batches would fall back.
    Unavailable,
    Failed,
}

#[derive(serde::Serialize)]
pub(super) struct Trial {
    made_on: Device,
    route: Route,
    pub result: Verdict,
    detail: String,
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let result = match self.result {
            Verdict::Passed => "passed",
            Verdict::Unavailable => "unavailable",
            Verdict::Failed => "FAILED",
        };
        write!(
            f,
            "made on {}, by {}: {result} ({})",
            self.made_on, self.route, self.detail
        )
    }
}

pub(super) fn each_route(probe: &Probe, own_command: &[OsString]) -> Vec<Trial> {
    let info = probe.devices.first();
    let no_device = info.is_none().then_some(&*probe.reason);
    let cannot_register = info.filter(|info| info.registration == Some(false));
    let no_registration =
        no_device.or(cannot_register.map(|_| "the device cannot register host memory"));
    let no_ipc = no_device.or(info.and_then(|info| info.ipc_obstacle.as_deref()));
    let downloaded = if cannot_register.is_some() {
        Route::Staged
    } else {
        Route::Pinned
    };
    let cases = [
        (Device::CPU, Route::Shared, None),
        (Device::CPU, Route::Pinned, no_registration),
        (Device::CPU, Route::Staged, no_device),
        (GPU, Route::Ipc, no_ipc),
        (GPU, downloaded, no_device),
        (Device::CPU, Route::Mapped, no_registration),
    ];
    let try_one = |(made_on, route, obstacle): (Device, Route, Option<&str>)| {
        let (result, detail) = match obstacle {
            Some(obstacle) => (Verdict::Unavailable, obstacle.to_owned()),
            None => match transfer(&made_on, route, own_command) {
                Ok(()) => (Verdict::Passed, format!("{} bytes", BATCHES * WORDS * 4)),
                Err(error) if error.kind() == ErrorKind::Unsupported => {
                    (Verdict::Unavailable, error.to_string())
                }
                Err(error) => (Verdict::Failed, error.to_string()),
            },
        };
        Trial {
            made_on,
            route,
            result,
            detail,
        }
    };
    cases.into_iter().map(try_one).collect()
}

fn transfer(made_on: &Device, route: Route, own_command: &[OsString]) -> Result<()> {
    let device = if route == Route::Shared {
        Device::CPU
    } else {
        GPU
    };
    let channel = pinlane::unique_name();
    let mut receiver = ReceiverOptions::new()
        .device(device)
        .route(route)
        .bind(&channel)?;
    let mut command = crate::command_for(own_command)?;
    command.args(["probe-sender", &channel, &made_on.to_string()]);
    let mut child = command
        .stdin(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()?;

    let outcome = (0..BATCHES).try_for_each(|number| {
        let batch = next_batch(&mut receiver, &mut child)?;
        if let Value::Str(obstacle) = batch.value() {
            return Err(Error::new(ErrorKind::Unsupported, obstacle));
        }
        let received = batch
            .value()
            .as_tensor()
            .map(|tensor| tensor.to_vec::<u32>())
            .transpose()?;
        if batch.route() != route || received != Some(words(number)) {
            let message = format!(
                "batch {number} came by {} with other contents than were sent",
                batch.route()
            );
            return Err(Error::new(ErrorKind::Device, message));
        }
        Ok(())
    });
    if outcome.is_err() {
        child.kill()?;
    }
    child.wait()?;
    outcome
}

/// If the sender has ended early, the error is what it printed.
fn next_batch(receiver: &mut Receiver, sender: &mut Child) -> Result<Batch> {
    let start = Instant::now();
    loop {
        let ended = sender.try_wait()?;
        let error = match receiver.recv_within(Duration::from_millis(100)) {
            Ok(batch) => return Ok(batch),
            Err(error) => error,
        };
        let is_senders = matches!(error.kind(), ErrorKind::Timeout | ErrorKind::PeerDied);
        match (ended, &mut sender.stderr) {
            (Some(status), Some(stderr)) if is_senders => {
                let mut said = String::new();
                stderr.read_to_string(&mut said)?;
                let message = format!("the sender ended, {status}: {}", said.trim());
                return Err(Error::new(ErrorKind::Worker, message));
            }
            _ if is_senders && start.elapsed() < PATIENCE => {}
            _ => return Err(error),
        }
    }
}
