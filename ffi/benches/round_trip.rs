//! A round trip in Rust beside the same one in C, through the shared library: `scripts/bench-ffi`.
//!
//! A trip writes a tensor whole, sends it, receives it, checks its ends and frees it. `ping` and
//! `echo` do that once each way, between two processes. `alone` sends to itself, on one thread, which
//! hides nothing behind a wait. Samples alternate between the languages, each in fresh processes.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, hint};

use pinlane::{Receiver, Sender, unique_name};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const TRIPS: &str = "20000";
const TIME_FOR_A_ROW: Duration = Duration::from_secs(15);

fn play(role: &str, name: &str, bytes: usize, trips: i64) -> Result<()> {
    let is_echo = role == "echo";
    let mut receiver = Receiver::bind(&format!("{name}-{}", u8::from(is_echo)))?;
    let mut sender = Sender::connect(&format!("{name}-{}", u8::from(role == "ping")))?;
    let mut take = |stamp: u8| {
        let batch = receiver.recv()?;
        let data: &[u8] = batch.tensor("x")?.as_slice()?;
        assert!(data[0] == stamp && data[bytes - 1] == stamp);
        pinlane::Result::<()>::Ok(())
    };
    let mut start = Instant::now();
    for trip in -trips / 4..trips {
        if trip == 0 {
            start = Instant::now();
        }
        if is_echo {
            take(trip as u8)?;
        }
        let mut batch = sender.batch()?;
        hint::black_box(batch.tensor::<u8>("x", [bytes])?).fill(trip as u8);
        batch.send()?;
        if !is_echo {
            take(trip as u8)?;
        }
    }
    println!("{}", start.elapsed().as_nanos() as f64 / trips as f64);
    Ok(())
}

/// Nanoseconds for a trip, as the first of `roles` saw it.
fn sample(program: &Path, roles: &[&str], bytes: usize) -> Result<f64> {
    let name = unique_name();
    let start = |role: &&str| {
        let mut command = Command::new(program);
        command.args([role, name.as_str(), &bytes.to_string(), TRIPS]);
        command.stdout(Stdio::piped()).spawn()
    };
    let children: std::io::Result<Vec<_>> = roles.iter().map(start).collect();
    let mut times = Vec::new();
    for child in children? {
        let printed = String::from_utf8(child.wait_with_output()?.stdout)?;
        times.push(printed.trim().parse()?);
    }
    Ok(times[0])
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut sorted: Vec<f64> = values.collect();
    sorted.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| sorted[sorted.len() * quarter / 4])
}

fn compare(c: &Path) -> Result<()> {
    let programs = [&env::current_exe()?, c];
    println!("| Trip | Bytes | Rust, ns | C, ns | Added: median (quartiles) | Pairs |");
    println!("|---|---:|---:|---:|---:|---:|");
    for (title, roles) in [
        ("there and back, two processes", &["ping", "echo"][..]),
        ("one way, one thread", &["alone"]),
    ] {
        for bytes in [64, 16384] {
            let (start, mut pairs) = (Instant::now(), Vec::new());
            while start.elapsed() < TIME_FOR_A_ROW {
                let (mut pair, first) = ([0.0; 2], pairs.len() % 2);
                for language in [first, 1 - first] {
                    pair[language] = sample(programs[language], roles, bytes)?;
                }
                pairs.push(pair);
            }
            let [rust, c] = [0, 1].map(|it| quartiles(pairs.iter().map(|pair| pair[it]))[1]);
            let [low, added, high] =
                quartiles(pairs.iter().map(|[rust, c]| (c / rust - 1.0) * 100.0));
            println!(
                "| {title} | {bytes} | {rust:.0} | {c:.0} | {added:+.1}% ({low:+.1} to {high:+.1}) | {} |",
                pairs.len()
            );
        }
    }
    Ok(())
}

fn main() -> Result<()> {
    let arguments: Vec<String> = env::args().skip(1).filter(|it| it != "--bench").collect();
    match &arguments[..] {
        [role, name, bytes, trips] => play(role, name, bytes.parse()?, trips.parse()?),
        [c] if Path::new(c).is_file() => compare(c.as_ref()),
        _ => {
            println!("skipped: this needs its C half, so run scripts/bench-ffi");
            Ok(())
        }
    }
}
