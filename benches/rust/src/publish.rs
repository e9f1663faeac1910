//! Publishing to one and to four subscribers, beside iceoryx2 doing the same.
//!
//! The publisher writes every byte of each batch, and each subscriber checks its first and last.
//! Nothing is dropped: the slowest subscriber sets the pace.

use crate::child::Children;
use crate::report::{Samples, interleave, short, start_table};
use crate::{Result, iceoryx, usage};
use pinlane::{Layout, PublisherOptions, Subscriber, Wait};
use std::time::Instant;

#[derive(Clone, Copy)]
pub struct Case {
    pub len: usize,
    pub count: u64,
    pub in_flight: usize,
    pub subscribers: usize,
}

/// Microseconds for each batch, and the megabytes of shared memory that the run has added.
pub type Figures = (f64, f64);

impl Case {
    /// Starts the subscribers.
    pub fn start(self, role: &str, name: &str) -> Result<Children> {
        let numbers = [self.count, self.in_flight as u64, self.subscribers as u64];
        let [count, in_flight, subscribers] = numbers.map(|it| it.to_string());
        Children::start(
            self.subscribers,
            role,
            &[name, &count, &in_flight, &subscribers],
        )
    }

    /// Times the last three quarters of the batches. `before` is the machine's shared memory.
    pub fn time(self, before: u64, mut publish: impl FnMut(u8) -> Result) -> Result<Figures> {
        let warm = self.count / 4;
        (0..warm).try_for_each(|number| publish(number as u8))?;
        let started = Instant::now();
        (warm..self.count).try_for_each(|number| publish(number as u8))?;
        let time = started.elapsed().as_secs_f64() * 1e6 / (self.count - warm) as f64;
        Ok((
            time,
            usage::shared_memory()?.saturating_sub(before) as f64 / 1e6,
        ))
    }
}

pub fn check(bytes: &[u8], number: u64) -> Result {
    match [bytes.first(), bytes.last()] == [Some(&(number as u8)); 2] {
        true => Ok(()),
        false => Err(format!("batch {number} is wrong").into()),
    }
}

pub fn subscribe(name: &str, count: u64) -> Result {
    let mut subscriber = Subscriber::connect(name)?;
    (0..count).try_for_each(|number| {
        let batch = subscriber.recv()?;
        check(
            batch
                .value()
                .as_tensor()
                .ok_or("not a tensor")?
                .as_bytes()?,
            number,
        )
    })
}

fn publish(case: Case) -> Result<Figures> {
    let (name, before) = (pinlane::unique_name(), usage::shared_memory()?);
    let mut publisher = PublisherOptions::new()
        .in_flight(case.in_flight)
        .bind(&name)?;
    let children = case.start("subscribe", &name)?;
    publisher.wait_for_subscribers(case.subscribers, Wait::Forever)?;
    let figures = case.time(before, |byte| {
        let mut tensor = publisher.reserve(Layout::of::<u8>([case.len])?, Wait::Forever)?;
        tensor.as_bytes_mut()?.fill(byte);
        Ok(publisher.send(tensor)?)
    })?;
    children.finish().map(|()| figures)
}

pub fn compare(rounds: usize) -> Result {
    let columns = [
        "",
        "pinlane, us",
        "iceoryx2, us",
        "pinlane, MB",
        "iceoryx2, MB",
    ];
    start_table(
        "Publishing: the time for a batch, and the shared memory",
        &columns,
    );
    // Of each row, the medians of pinlane's time, iceoryx2's time and pinlane's memory.
    let mut medians = Vec::new();
    for (size, len, count, in_flight) in [
        ("38.5 MB", crate::images::BATCH_LEN, 160, 4),
        ("4 KiB", 4096, 400_000, crate::messages::QUEUE),
    ] {
        let contenders = [1, 4].map(|subscribers| {
            let case = Case {
                len,
                count,
                in_flight,
                subscribers,
            };
            [publish, iceoryx::publish].map(|run| (run, case))
        });
        let runs = interleave(rounds, contenders.as_flattened(), |(run, case)| run(*case))?;
        for (pair, subscribers) in runs.chunks(2).zip([1, 4]) {
            let times = [0, 1].map(|who| Samples::from_iter(pair[who].iter().map(|it| it.0)));
            let bytes = [0, 1].map(|who| Samples::from_iter(pair[who].iter().map(|it| it.1)));
            println!(
                "| {size} to {subscribers} | {} | {} | {} | {} |",
                times[0], times[1], bytes[0], bytes[1]
            );
            medians.push([&times[0], &times[1], &bytes[0]].map(Samples::median));
        }
    }
    let [time, memory] = [0, 2].map(|figure| short(medians[1][figure] / medians[0][figure]));
    println!(
        "\nAt 38.5 MB, 4 subscribers take {time}x the time and {memory}x the memory of 1. The target is at most 1.2x."
    );
    let [one, four] = [2, 3].map(|row| short(medians[row][0] / medians[row][1]));
    println!(
        "At 4 KiB, 1 and 4 subscribers take {one}x and {four}x iceoryx2's time. The target is 1x."
    );
    Ok(())
}
