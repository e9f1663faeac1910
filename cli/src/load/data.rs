//! What is loaded, and the workers that load it.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;

use pinlane::{Error, Result};
use pinlane_loader::{FileDataset, FileField, Loader, LoaderBuilder, serve_with};

use super::images::Images;
use super::report::Field;

/// Beyond this many workers, memory bandwidth is the limit.
const MOST_USEFUL_WORKERS: usize = 8;

/// The arguments that a worker needs too.
#[derive(clap::Args)]
pub(crate) struct Data {
    /// .npy, .npz and .safetensors files, whose first axis counts samples; a folder of shards; or
    /// NAME=PATTERN [default: built-in images]
    #[arg(value_name = "FILE")]
    files: Vec<PathBuf>,

    /// Load only these fields, such as x_train,y_train [default: all]
    #[arg(long, value_name = "NAMES", value_delimiter = ',', requires = "files")]
    fields: Vec<String>,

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
    ) -> Result<(Loader, Vec<Field>)> {
        // Opened here too, so that a bad file is reported once and plainly.
        let files = (!self.files.is_empty()).then(|| self.open_files());
        let files = files.transpose()?;
        let fields = match &files {
            Some(files) => files.schema().iter().map(Field::from).collect(),
            None => Images::fields(),
        };
        let loader = match (self.workers(), files) {
            (0, Some(files)) => builder.no_workers(files),
            (0, None) => builder.no_workers(Images::new(self.samples, 1)?),
            // Threads share one unpacked copy, where each process would make its own.
            (workers, Some(files)) if files.schema().iter().any(FileField::is_unpacked) => {
                builder.threads(workers, files)
            }
            (workers, _) => builder.command(workers, self.worker_command(own_command)?),
        };
        Ok((loader?, fields))
    }

    fn open_files(&self) -> Result<FileDataset> {
        FileDataset::open_fields(&self.files, self.fields.iter().map(|name| name.trim()))
            .map_err(|error| self.with_hint_at_commas(error))
    }

    /// After `--fields a b`, the second name has been taken for a file.
    fn with_hint_at_commas(&self, error: Error) -> Error {
        let is_word = |text: &&str| !text.contains(['.', '/', '\\', '=', '*', '?', '[']);
        let missing = self.files.iter().filter(|path| !path.exists());
        let words = Vec::from_iter(missing.filter_map(|path| path.to_str()).filter(is_word));
        if self.fields.is_empty() || words.is_empty() {
            return error;
        }
        let (fields, words) = (self.fields.join(","), words.join(","));
        let hint = format!("to name several fields, use commas: --fields {fields},{words}");
        Error::new(error.kind(), format!("{error}; {hint}"))
    }

    fn worker_command(&self, own_command: &[OsString]) -> Result<Command> {
        let mut command = crate::command_for(own_command)?;
        command.arg("worker");
        command.arg(format!("--workers={}", self.workers()));
        command.args(self.fields.iter().map(|name| format!("--fields={name}")));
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
            false => serve_with(|| Ok(self.open_files()?)),
        };
        Err(error)
    }
}
