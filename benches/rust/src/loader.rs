//! The loader beside a fresh segment per batch, and beside threads that need no transport.

use crate::images::{self, BATCH_LEN, BATCH_SIZE, Source};
use crate::report::{Samples, interleave, short, start_table};
use crate::usage::{self, Usage};
use crate::{Result, child};
use pinlane_loader::Loader;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

const WORKERS: usize = 2;
const PREFETCH: usize = 2;
const WARM_UP: Duration = Duration::from_secs(1);
const MEASURED: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
enum Contender {
    Loader(&'static str),
    Threads { streaming: bool },
}

const CONTENDERS: [(&str, Contender); 4] = [
    ("pinlane", Contender::Loader("arena")),
    (
        "same loader, fresh `shared_memory` segment per batch",
        Contender::Loader("segment"),
    ),
    (
        "2 threads, private reused buffers, streaming stores",
        Contender::Threads { streaming: true },
    ),
    (
        "2 threads, private reused buffers, `memcpy`",
        Contender::Threads { streaming: false },
    ),
];

#[derive(Default)]
struct Run {
    batches_per_second: f64,
    tree_cpu_ms: f64,
    consumer_cpu_ms: f64,
    faults_per_batch: f64,
    new_descriptors: f64,
    shared_mb: f64,
    first_batch_ms: f64,
}

/// Measures the steady state of `advance`, which returns the batches done so far.
fn measure(mut advance: impl FnMut() -> Result<usize>) -> Result<Run> {
    let mut run_for = |time| -> Result<(usize, Instant)> {
        let started = Instant::now();
        loop {
            let batches = advance()?;
            if started.elapsed() >= time {
                return Ok((batches, Instant::now()));
            }
        }
    };
    let tree = usage::tree()?;
    run_for(WARM_UP)?;
    let before = Usage::of(&tree)?;
    let (counted_from, _) = run_for(Duration::ZERO)?;
    // Reading the counters let the workers run ahead, and that must not count in the rate.
    let (timed_from, started) = run_for(WARM_UP / 5)?;
    let (last, ended) = run_for(MEASURED)?;
    let after = Usage::of(&tree)?;
    let per_batch = |amount: f64| amount / (last - counted_from) as f64;
    Ok(Run {
        batches_per_second: (last - timed_from) as f64 / (ended - started).as_secs_f64(),
        tree_cpu_ms: per_batch(1e3 * (after.tree_cpu_seconds - before.tree_cpu_seconds)),
        consumer_cpu_ms: per_batch(1e3 * (after.own_cpu_seconds - before.own_cpu_seconds)),
        faults_per_batch: per_batch((after.page_faults - before.page_faults) as f64),
        new_descriptors: after.descriptors as f64 - before.descriptors as f64,
        ..Run::default()
    })
}

/// A loader over the images, and its count of batches.
pub struct Feed<'a> {
    loader: Option<Loader>,
    source: &'a Source,
    batches: usize,
}

impl<'a> Feed<'a> {
    pub fn start(source: &'a Source, target: &str) -> Result<Self> {
        let builder = Loader::builder().batch_size(BATCH_SIZE).prefetch(PREFETCH);
        let loader = Some(builder.command(WORKERS, child::command("images", &[target])?)?);
        Ok(Self {
            loader,
            source,
            batches: 0,
        })
    }

    /// Lets the workers get as far ahead as they may, so that the pool has all that it will need.
    fn warm_up(&mut self) -> Result {
        for _ in 0..2 * WORKERS * PREFETCH {
            std::thread::sleep(Duration::from_millis(50));
            self.advance()?;
        }
        Ok(())
    }

    fn arenas(&self) -> usize {
        (self.loader.as_ref()).map_or(0, |loader| loader.stats().transport.arenas)
    }

    pub fn advance(&mut self) -> Result<usize> {
        let batch = self.loader.as_mut().ok_or("closed")?.next_batch()?;
        self.source
            .consume(self.batches, batch.ok_or("the epoch ended")?)?;
        self.batches += 1;
        Ok(self.batches)
    }
}

impl Drop for Feed<'_> {
    fn drop(&mut self) {
        self.loader = None;
        // The segments that were in flight have no owner.
        for batch in self.batches..self.batches + 64 {
            let name = images::segment_name(std::process::id(), batch);
            let _ = std::fs::remove_file(format!("/dev/shm/{name}"));
        }
    }
}

fn run_loader(source: &Source, target: &str) -> Result<Run> {
    let at_rest = usage::shared_memory()?;
    let mut feed = Feed::start(source, target)?;
    let started = Instant::now();
    feed.advance()?;
    let first_batch_ms = started.elapsed().as_secs_f64() * 1e3;
    feed.warm_up()?;
    let mut peak = 0;
    let run = measure(|| {
        if feed.batches % 8 == 0 {
            peak = peak.max(usage::shared_memory()?);
        }
        feed.advance()
    })?;
    let shared_mb = peak.saturating_sub(at_rest) as f64 / 1e6;
    Ok(Run {
        shared_mb,
        first_batch_ms,
        ..run
    })
}

fn run_threads(streaming: bool) -> Result<Run> {
    let (next, done, stop) = (
        AtomicUsize::new(0),
        AtomicUsize::new(0),
        AtomicBool::new(false),
    );
    let collate = |source: Source| -> Result {
        let mut buffer = vec![0; BATCH_LEN + 4096];
        let start = buffer.as_ptr().align_offset(4096);
        let buffer = &mut buffer[start..][..BATCH_LEN];
        while !stop.load(Relaxed) {
            let number = next.fetch_add(1, Relaxed);
            source.collate(number * BATCH_SIZE, buffer, streaming);
            source.check(number, buffer)?;
            done.fetch_add(1, Relaxed);
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let threads = [(); WORKERS]
            .map(|()| Source::new())
            .map(|source| scope.spawn(|| collate(source)));
        let run = measure(|| {
            std::thread::sleep(Duration::from_millis(50));
            Ok(done.load(Relaxed))
        });
        stop.store(true, Relaxed);
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().map_err(|_| "a thread panicked")?)?;
        run
    })
}

pub fn compare(rounds: usize) -> Result {
    let source = Source::new();
    let runs = interleave(rounds, &CONTENDERS, |&(_, contender)| match contender {
        Contender::Loader(target) => run_loader(&source, target),
        Contender::Threads { streaming } => run_threads(streaming),
    })?;
    let column = |index: usize, of: fn(&Run) -> f64| Samples::from_iter(runs[index].iter().map(of));
    let rate = |index| column(index, |run| run.batches_per_second);
    start_table(
        "Rust loader, 2 workers, 38.5 MB batches",
        &[
            "",
            "batches/s",
            "GB/s",
            "CPU ms a batch",
            "of it, consumer",
            "page faults a batch",
            "peak shared MB",
            "first batch ms",
        ],
    );
    for (index, (name, contender)) in CONTENDERS.iter().enumerate() {
        let median = |of| short(column(index, of).median());
        let of_loader = |of| {
            matches!(contender, Contender::Loader(_))
                .then(|| median(of))
                .unwrap_or_default()
        };
        println!(
            "| {name} | {} | {} | {} | {} | {} | {} | {} |",
            rate(index),
            short(rate(index).median() * BATCH_LEN as f64 / 1e9),
            median(|run| run.tree_cpu_ms),
            of_loader(|run| run.consumer_cpu_ms),
            median(|run| run.faults_per_batch),
            of_loader(|run| run.shared_mb),
            of_loader(|run| run.first_batch_ms),
        );
    }
    let needed_mb = ((WORKERS * PREFETCH + 1) * BATCH_LEN) as f64 / 1e6;
    println!(
        "\npinlane runs at {}x the fresh segments and at {}% of the faster threads. Its shared memory is {}% of \
         the {} batches in flight and held, and its descriptors grew by {}.",
        short(rate(0).median() / rate(1).median()),
        short(100.0 * rate(0).median() / rate(2).median().max(rate(3).median())),
        short(100.0 * column(0, |run| run.shared_mb).median() / needed_mb),
        WORKERS * PREFETCH + 1,
        column(0, |run| run.new_descriptors).median(),
    );
    count_mapping_calls(&source)
}

fn count_mapping_calls(source: &Source) -> Result {
    for (name, target, batches) in [("pinlane", "arena", 500), ("fresh segments", "segment", 50)] {
        let mut feed = Feed::start(source, target)?;
        feed.warm_up()?;
        let advance = |feed: &mut Feed<'_>| (0..batches).try_for_each(|_| feed.advance().map(drop));
        advance(&mut feed)?;
        let arenas = feed.arenas();
        match usage::mapping_calls(&usage::tree()?, || advance(&mut feed))? {
            Some(calls) => println!(
                "{name}: {calls} calls that map memory or open a descriptor in {batches} warm batches, \
                 in which the pool went from {arenas} arenas to {}.",
                feed.arenas()
            ),
            None => {
                println!("{name}: the count of system calls is skipped, since strace cannot run.")
            }
        }
    }
    Ok(())
}
