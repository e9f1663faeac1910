//! What waiting costs.

use crate::Result;
use crate::images::Source;
use crate::loader::Feed;
use crate::report::{short, start_table};
use crate::usage::{self, Usage};
use pinlane::{Receiver, Sender, Value};
use std::time::{Duration, Instant};

const TIME: Duration = Duration::from_secs(3);

fn report(case: &str, work: impl FnOnce() -> Result) -> Result {
    let tree = usage::tree()?;
    let (before, started) = (Usage::of(&tree)?, Instant::now());
    work()?;
    let cpu = Usage::of(&tree)?.tree_cpu_seconds - before.tree_cpu_seconds;
    println!(
        "| {case} | {} |",
        short(100.0 * cpu / started.elapsed().as_secs_f64())
    );
    Ok(())
}

pub fn measure(_rounds: usize) -> Result {
    start_table("Waiting", &["", "% of a core, all processes"]);
    let source = Source::new();
    let mut feed = Feed::start(&source, "arena")?;
    (0..20).try_for_each(|_| feed.advance().map(drop))?;
    std::thread::sleep(Duration::from_secs(1));
    report("a loader whose consumer is busy elsewhere", || {
        std::thread::sleep(TIME);
        Ok(())
    })?;
    drop(feed);

    let mut receiver = Receiver::bind(&pinlane::unique_name())?;
    let mut sender = Sender::connect(receiver.name())?;
    report("a receive with nothing to receive", || {
        match receiver.recv_within(TIME) {
            Ok(_) => Err("a batch came from nowhere".into()),
            Err(_) => Ok(()),
        }
    })?;
    // The thread lives until the figure is taken, since its time goes with it.
    let sending = std::thread::spawn(move || {
        while sender.send(Value::None).is_ok() {
            std::thread::sleep(Duration::from_millis(5));
        }
    });
    report("one batch every 5 ms, sender included", || {
        Ok((0..600).try_for_each(|_| receiver.recv().map(drop))?)
    })?;
    drop(receiver);
    sending.join().map_err(|_| "the sender panicked".into())
}
