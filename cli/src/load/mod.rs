//! `pinlane load`.

mod data;
mod images;
mod report;
mod tally;
mod values;

use std::ffi::OsString;
use std::io::Write;
use std::num::{NonZeroU64, NonZeroUsize};
use std::time::Instant;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pinlane::{Backing, Device, Result, Route};
use pinlane_loader::{Loader, LoaderBuilder, Shard};

pub(crate) use data::Data;
use report::Report;
use tally::Tally;
use values::{DeviceChoice, parse_size};

#[derive(clap::Args)]
pub(crate) struct Load {
    #[command(flatten)]
    data: Data,

    /// Samples in a batch
    #[arg(long, value_name = "N", default_value = "256")]
    batch_size: NonZeroUsize,

    /// Passes over the dataset
    #[arg(long, value_name = "N", default_value = "1")]
    epochs: NonZeroU64,

    /// Give each epoch its own random order
    #[arg(long)]
    shuffle: bool,

    /// The seed of that order
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// Drop a last batch that is not full
    #[arg(long)]
    drop_last: bool,

    /// Take batches as they are ready, and not in order
    #[arg(long)]
    unordered: bool,

    /// Batches made ahead for each worker
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = clap::value_parser!(u16).range(1..))]
    prefetch: u16,

    /// Start on the next epoch as this one runs out
    #[arg(long)]
    prefetch_epochs: bool,

    /// Where batches are delivered: auto, cpu or cuda:N. auto takes a GPU if there is one
    #[arg(long, value_name = "DEVICE", default_value = "auto")]
    device: DeviceChoice,

    /// Pin batches that stay on the host
    #[arg(long)]
    pin_memory: bool,

    /// The most shared memory to use, such as 512M or 2G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory_limit: Option<usize>,

    /// What shared memory is made of: auto, shm or memfd [default: auto]
    #[arg(long, value_name = "KIND")]
    backing: Option<Backing>,

    /// Load only this rank's share, as torchrun, Open MPI or srun has numbered it
    #[arg(long)]
    distributed: bool,

    /// Read every delivered byte, and print each field's CRC-32
    #[arg(long)]
    checksum: bool,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

impl Load {
    fn builder(&self, shard: Shard, device: Device) -> LoaderBuilder {
        let mut builder = Loader::builder()
            .batch_size(self.batch_size.get())
            .shuffle(self.shuffle)
            .seed(self.seed)
            .drop_last(self.drop_last)
            .in_order(!self.unordered)
            .prefetch(self.prefetch.into())
            .prefetch_epochs(self.prefetch_epochs)
            .shard(shard)
            .device(device)
            .pin_memory(self.pin_memory);
        if let Some(bytes) = self.memory_limit {
            builder = builder.memory_limit(bytes);
        }
        if let Some(backing) = self.backing {
            builder = builder.backing(backing);
        }
        builder
    }

    pub(crate) fn run(&self, own_command: &[OsString], out: &mut impl Write) -> Result<()> {
        let launched = Instant::now();
        let shard = match self.distributed {
            true => Shard::from_env()?,
            false => Shard::default(),
        };
        let (device, why_none) = self.device.settle(self.distributed)?;
        let builder = self.builder(shard, device.clone());
        let (mut loader, fields) = self.data.start(builder, own_command)?;
        let mut tally = Tally::new(&fields, self.checksum);

        let started = Instant::now();
        self.consume(&mut loader, &mut tally)?;
        let seconds = started.elapsed().as_secs_f64().max(1e-9);

        let stats = loader.stats();
        // Of equal counts the last wins, so a run with no batch reports the first route.
        let routes = Route::ALL.iter().rev().copied();
        let route = routes.max_by_key(|&route| stats.batches_by(route));
        let report = Report {
            route: route.unwrap_or(Route::Shared).name(),
            reason: why_none.unwrap_or_else(|| loader.route_reason()),
            device: device.to_string(),
            workers: self.data.workers(),
            rank: shard.rank(),
            world_size: shard.world_size(),
            fields,
            batches: stats.batches,
            samples: tally.samples,
            bytes: stats.bytes,
            seconds,
            batches_per_s: stats.batches as f64 / seconds,
            gb_per_s: stats.bytes as f64 / 1e9 / seconds,
            start_seconds: (started - launched).as_secs_f64(),
            wait_seconds: stats.wait.as_secs_f64(),
            bottleneck: stats.bottleneck().map(|side| side.to_string()),
            peak_arena_bytes: stats.transport.peak_arena_bytes as u64,
            crc32: tally.checksums(),
        };
        Ok(report.print(self.json, out)?)
    }

    fn consume(&self, loader: &mut Loader, tally: &mut Tally) -> Result<()> {
        let per_epoch = loader.batches_per_epoch().unwrap_or(0);
        let progress = progress_bar(per_epoch.saturating_mul(self.epochs.get()));
        for epoch in 0..self.epochs.get() {
            for batch in loader.epoch(epoch) {
                tally.add(&batch?)?;
                progress.inc(1);
            }
        }
        Ok(())
    }
}

/// It draws on standard error, and only if that is a terminal.
fn progress_bar(batches: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} batches, {eta} left");
    ProgressBar::new(batches)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_finish(ProgressFinish::AndClear)
}
