//! What is loaded, and the workers that load it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use pinlane::Result;
use pinlane_loader::{FileDataset, Loader, LoaderBuilder, serve_with};

use super::images::Images;

/// Beyond this many workers, memory bandwidth is the limit.
const MOST_USEFUL_WORKERS: usize = 8;

/// The arguments that a worker needs too.
#[derive(clap::Args)]
pub(crate) struct Data {
    /// .npy and .safetensors files, whose first axis counts samples [default: built-in images]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Worker processes; 0 loads in this one [default: one for each core, at most 8]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(..=4096))]
    workers: Option<u16>,

    /// Samples in the built-in dataset
    #[arg(long, value_name = "N", default_value_t = 1 << 17, conflicts_with = "files")]
    samples: usize,
}

impl Data {
    pub(super) fn workers(&self) -> usize {
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let usual = || cores().min(MOST_USEFUL_WORKERS);
        self.workers.map_or_else(usual, usize::from)
    }

    /// Starts the loader, and says which fields its batches have.
    pub(super) fn start(
        &self,
        builder: LoaderBuilder,
        own_command: &[OsString],
    ) -> Result<(Loader, Vec<String>)> {
        // Opened here too, so that a bad file is reported once and plainly.
        let files = (!self.files.is_empty()).then(|| FileDataset::open(&self.files));
        let files = files.transpose()?;
        let fields = match &files {
            Some(files) => files.fields().map(|(name, ..)| name.into()).collect(),
            None => Images::FIELDS.map(String::from).into(),
        };
        let loader = match (self.workers(), files) {
            (0, Some(files)) => builder.no_workers(files),
            (0, None) => builder.no_workers(Images::new(self.samples, 1)?),
            (workers, _) => builder.command(workers, self.worker_command(own_command)?),
        };
        Ok((loader?, fields))
    }

    fn worker_command(&self, own_command: &[OsString]) -> Result<Command> {
        let mut command = crate::command_for(own_command)?;
        command.arg("worker");
        command.arg(format!("--workers={}", self.workers()));
        match self.files.is_empty() {
            true => command.arg(format!("--samples={}", self.samples)),
            false => command.arg("--").args(&self.files),
        };
        Ok(command)
    }

    /// The life of a worker process.
    pub(crate) fn serve(&self) -> Result<()> {
        let Err(error) = match self.files.is_empty() {
            true => serve_with(|| Ok(Images::new(self.samples, self.workers())?)),
            false => serve_with(|| Ok(FileDataset::open(&self.files)?)),
        };
        Err(error)
    }
}
