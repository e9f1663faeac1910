//! `pinlane probe`.

mod verify;

use std::ffi::OsString;
use std::io::{self, Write};

use pinlane::{DeviceInfo, Error, ErrorKind, Result, Route};

pub(crate) use verify::Send;
use verify::{Trial, Verdict};

#[derive(clap::Args)]
pub(crate) struct Probe {
    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Also send real bytes over each route between two processes
    #[arg(long)]
    verify: bool,
}

#[derive(serde::Serialize)]
struct Report {
    #[serde(flatten)]
    probe: pinlane::Probe,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    verified: Vec<Trial>,
}

impl Probe {
    pub(crate) fn run(&self, own_command: &[OsString], out: &mut impl Write) -> Result<()> {
        // This process forks no worker, so it may ask the driver.
        let probe = pinlane::Probe::with_driver();
        let verified = match self.verify && probe.route_error.is_none() {
            true => verify::each_route(&probe, own_command),
            false => Vec::new(),
        };
        let report = Report { probe, verified };
        if self.json {
            serde_json::to_writer_pretty(&mut *out, &report).map_err(io::Error::from)?;
            writeln!(out)?;
        } else {
            report.print(out)?;
        }
        if let Some(cause) = report.probe.route_error {
            return Err(Error::new(ErrorKind::Unsupported, cause));
        }
        match report
            .verified
            .iter()
            .find(|trial| trial.result == Verdict::Failed)
        {
            Some(trial) => Err(Error::new(ErrorKind::Device, trial.to_string())),
            None => Ok(()),
        }
    }
}

impl Report {
    fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let mut row = |name: &str, text: &str| writeln!(out, "{name:<13}{text}");
        let probe = &self.probe;
        row("platform", probe.platform.name())?;
        let driver = probe
            .driver_version
            .as_ref()
            .map(|version| format!("CUDA {version}"));
        row("driver", driver.as_deref().unwrap_or("none"))?;
        if probe.devices.is_empty() {
            row("devices", "none")?;
        }
        for info in &probe.devices {
            row(&info.device.to_string(), &identity(info))?;
            row("", &abilities(info))?;
        }
        row("host-made", &format!("{}: {}", probe.route, probe.reason))?;
        if !probe.devices.is_empty() {
            let first = if probe.device_route == Route::Ipc {
                ""
            } else {
                "downloaded, then "
            };
            row(
                "device-made",
                &format!("{first}{}: {}", probe.device_route, probe.device_reason),
            )?;
        }
        self.verified
            .iter()
            .try_for_each(|trial| row("verify", &trial.to_string()))
    }
}

fn identity(info: &DeviceInfo) -> String {
    let memory = info.memory.map(|bytes| format!("{} MiB", bytes >> 20));
    let parts = [info.name.clone(), memory, info.uuid.clone()];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

fn abilities(info: &DeviceInfo) -> String {
    let [registration, ipc, fence, integrated] = [
        info.registration,
        info.ipc,
        info.context_fence,
        info.integrated,
    ]
    .map(|fact| fact.map_or("unknown", |is_so| if is_so { "yes" } else { "no" }));
    format!(
        "registration: {registration}, IPC: {ipc}, context fence: {fence}, integrated: {integrated}"
    )
}
