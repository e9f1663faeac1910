//! How cost grows with ten times the tensors, bytes, held batches or senders.

use crate::Result;
use crate::child::Children;
use crate::report::{Samples, interleave, short, start_table};
use pinlane::{Batch, ReceiverOptions, Sender};
use std::collections::VecDeque;
use std::time::Instant;

#[derive(Clone, Copy)]
struct Shape {
    tensors: usize,
    len: usize,
    held: usize,
    senders: usize,
    /// From each sender.
    batches: usize,
}

const BASE: Shape = Shape {
    tensors: 1,
    len: 64,
    held: 0,
    senders: 1,
    batches: 200_000,
};

/// Writes every byte of each tensor.
pub fn send(name: &str, tensors: usize, len: usize, count: usize) -> Result {
    let names: Vec<String> = (0..tensors).map(|index| index.to_string()).collect();
    let mut sender = Sender::connect(name)?;
    for _ in 0..count {
        let mut batch = sender.batch()?;
        for name in &names {
            batch.tensor::<u8>(name, [len])?.fill(len as u8 | 1);
        }
        batch.send()?;
    }
    Ok(())
}

/// The microseconds in which every sender delivers one batch, in the second half of the run.
fn time(shape: &Shape) -> Result<f64> {
    let mut receiver = ReceiverOptions::new()
        .in_flight(16)
        .bind(&pinlane::unique_name())?;
    let [tensors, len, count] = [shape.tensors, shape.len, shape.batches].map(|n| n.to_string());
    let children = Children::start(
        shape.senders,
        "shaped",
        &[receiver.name(), &tensors, &len, &count],
    )?;
    let mut held = VecDeque::<Batch>::new();
    let mut take_half = || -> Result<f64> {
        let started = Instant::now();
        for _ in 0..shape.senders * shape.batches / 2 {
            let batch = receiver.recv()?;
            if batch.tensor("0")?.as_bytes()?.last() != Some(&(shape.len as u8 | 1)) {
                return Err("a batch is wrong".into());
            }
            held.push_back(batch);
            if held.len() > shape.held {
                held.pop_front();
            }
        }
        Ok(started.elapsed().as_secs_f64() * 2e6 / shape.batches as f64)
    };
    take_half()?;
    let time = take_half()?;
    children.finish().map(|()| time)
}

pub fn measure(rounds: usize) -> Result {
    let with_tensors = |tensors| Shape {
        tensors,
        batches: 400_000 / tensors,
        ..BASE
    };
    let with_len = |len| Shape {
        len,
        batches: (8000 << 20) / len,
        ..BASE
    };
    let with_held = |held| Shape { held, ..BASE };
    let with_senders = |senders| Shape {
        senders,
        batches: 20_000,
        ..BASE
    };
    start_table(
        "Ten times the work",
        &["", "before, us", "after, us", "ratio"],
    );
    for (name, shapes) in [
        (
            "100 to 1,000 tensors a batch",
            [100, 1000].map(with_tensors),
        ),
        // Both are larger than the cache.
        ("40 to 400 MiB a batch", [40 << 20, 400 << 20].map(with_len)),
        (
            "5,000 to 50,000 batches held",
            [5000, 50_000].map(with_held),
        ),
        (
            "4 to 40 senders, one batch from each",
            [4, 40].map(with_senders),
        ),
    ] {
        let runs = interleave(rounds, &shapes, time)?;
        let [before, after] = [0, 1].map(|index| Samples::from_iter(runs[index].iter().copied()));
        println!(
            "| {name} | {before} | {after} | {}x |",
            short(after.median() / before.median())
        );
    }
    Ok(())
}
