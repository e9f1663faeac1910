//! Round trips and one-way rates, beside iceoryx2 doing the same.
//!
//! A message is a buffer of the given size, of which the sender writes and the receiver checks the
//! first eight bytes, so that the figure is the transport's own cost.

use crate::child::Children;
use crate::report::{Samples, interleave, short, start_table};
use crate::{Result, iceoryx};
use pinlane::{Layout, Receiver, ReceiverOptions, Sender, SenderOptions, Value, Wait};
use std::time::{Duration, Instant};

pub const SMALL_LEN: usize = 64;
/// Messages that each sender may have queued.
pub const QUEUE: usize = 256;
/// Tells an echo to stop.
pub const LAST: u64 = u64::MAX;

/// One end of a round trip.
pub trait Endpoint {
    fn send(&mut self, number: u64) -> Result;
    fn receive(&mut self) -> Result<u64>;
}

/// The mean time of a round trip, in microseconds.
pub fn time_round_trips(end: &mut impl Endpoint) -> Result<f64> {
    let mut number = 0;
    let mut run_for = |time| -> Result<f64> {
        let (first, started) = (number, Instant::now());
        while started.elapsed() < time {
            for _ in 0..200 {
                number += 1;
                end.send(number)?;
                if end.receive()? != number {
                    return Err(format!("the echo of {number} is wrong").into());
                }
            }
        }
        Ok(started.elapsed().as_secs_f64() * 1e6 / (number - first) as f64)
    };
    run_for(Duration::from_millis(150))?;
    let time = run_for(Duration::from_millis(300))?;
    end.send(LAST)?;
    Ok(time)
}

pub fn answer_round_trips(end: &mut impl Endpoint) -> Result {
    loop {
        match end.receive()? {
            LAST => return Ok(()),
            number => end.send(number)?,
        }
    }
}

/// Millions of messages a second, over the middle of the run, when all senders are under way.
pub fn time_flood(
    senders: usize,
    each: u64,
    mut receive: impl FnMut() -> Result<u64>,
) -> Result<f64> {
    let (total, mut sum, mut marks) = (senders as u64 * each, 0, Vec::new());
    for count in 0..total {
        if count == total / 4 || count == total / 4 * 3 {
            marks.push(Instant::now());
        }
        sum += receive()?;
    }
    if sum != total * (each - 1) / 2 {
        return Err("messages were lost or repeated".into());
    }
    Ok((total / 2) as f64 / (marks[1] - marks[0]).as_secs_f64() / 1e6)
}

#[inline]
fn send_number(sender: &mut Sender, len: usize, number: u64) -> Result {
    let mut tensor = sender.reserve(Layout::of::<u8>([len])?, Wait::Forever)?;
    tensor.as_bytes_mut()?[..8].copy_from_slice(&number.to_ne_bytes());
    Ok(sender.send(tensor)?)
}

#[inline]
fn receive_number(receiver: &mut Receiver) -> Result<u64> {
    let batch = receiver.recv()?;
    let Value::Tensor(tensor) = batch.value() else {
        return Err("not a tensor".into());
    };
    Ok(u64::from_ne_bytes(tensor.as_bytes()?[..8].try_into()?))
}

struct Pinlane {
    sender: Sender,
    receiver: Receiver,
    len: usize,
}

impl Pinlane {
    fn open(own: &str, other: &str, len: usize, mode: &str) -> Result<Self> {
        let spin = Duration::from_secs(if mode == "spinning" { 60 } else { 0 });
        Ok(Self {
            receiver: ReceiverOptions::new().spin(spin).bind(own)?,
            sender: SenderOptions::new().connect(other)?,
            len,
        })
    }
}

impl Endpoint for Pinlane {
    fn send(&mut self, number: u64) -> Result {
        send_number(&mut self.sender, self.len, number)
    }

    fn receive(&mut self) -> Result<u64> {
        receive_number(&mut self.receiver)
    }
}

pub fn echo(name: &str, len: usize, mode: &str) -> Result {
    answer_round_trips(&mut Pinlane::open(
        &format!("{name}-echo"),
        name,
        len,
        mode,
    )?)
}

fn round_trip(len: usize, mode: &str) -> Result<f64> {
    let name = pinlane::unique_name();
    let echo = Children::start(1, "echo", &[&name, &len.to_string(), mode])?;
    let mut end = Pinlane::open(&name, &format!("{name}-echo"), len, mode)?;
    let time = time_round_trips(&mut end)?;
    echo.finish().map(|()| time)
}

pub fn flood(name: &str, count: u64) -> Result {
    let mut sender = Sender::connect(name)?;
    (0..count).try_for_each(|number| send_number(&mut sender, SMALL_LEN, number))
}

fn rate(senders: usize, each: u64) -> Result<f64> {
    let mut receiver = ReceiverOptions::new()
        .in_flight(QUEUE)
        .bind(&pinlane::unique_name())?;
    let children = Children::start(senders, "flood", &[receiver.name(), &each.to_string()])?;
    let rate = time_flood(senders, each, || receive_number(&mut receiver))?;
    children.finish().map(|()| rate)
}

fn print_pair(case: &str, runs: Vec<Vec<f64>>) {
    let [ours, theirs] = [0, 1].map(|index| Samples::from_iter(runs[index].iter().copied()));
    println!(
        "| {case} | {ours} | {theirs} | {}x |",
        short(ours.median() / theirs.median())
    );
}

pub fn compare_round_trips(rounds: usize) -> Result {
    start_table(
        "Round trip between two processes",
        &["", "pinlane, us", "iceoryx2, us", "ratio"],
    );
    for mode in ["spinning", "sleeping"] {
        for (size, len) in [
            ("4 KiB", 4096),
            ("1 MiB", 1 << 20),
            ("38.5 MB", crate::images::BATCH_LEN),
        ] {
            let contenders = [round_trip, iceoryx::round_trip];
            print_pair(
                &format!("{size}, {mode}"),
                interleave(rounds, &contenders, |run| run(len, mode))?,
            );
        }
    }
    Ok(())
}

pub fn compare_rates(rounds: usize) -> Result {
    start_table(
        "64-byte batches one way",
        &[
            "senders",
            "pinlane, million/s",
            "iceoryx2, million/s",
            "ratio",
        ],
    );
    for senders in [1, 8] {
        let each = 2_000_000 / senders as u64;
        let runs = interleave(rounds, &[rate, iceoryx::rate], |run| run(senders, each))?;
        print_pair(&senders.to_string(), runs);
    }
    Ok(())
}
