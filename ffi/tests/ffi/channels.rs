//! Each language at each end of a channel.

use pinlane::{Arena, ErrorKind, ReceiverOptions, Result, unique_name};

use crate::program::{PATIENCE, program, run};
use crate::sample::{connect, pattern, render, sample};
use test_support::Child;

/// More than can be in flight, so that blocks are reused.
const BATCHES: usize = 20;

#[test]
#[ignore = "run scripts/test-ffi"]
fn c_sends_every_kind_of_value_to_rust() -> Result<()> {
    let (name, other) = (unique_name(), unique_name());
    let mut receiver = ReceiverOptions::new().expected_lanes(1).bind(&name)?;
    let c = Child::spawn(&mut program(
        "tests/c/send_sample.c",
        &[&name, &BATCHES.to_string()],
    ));
    let (_lender, mut model) = (ReceiverOptions::new().bind(&other)?, connect(&other)?);
    for seed in 0..BATCHES {
        let batch = receiver.recv_within(PATIENCE)?;
        assert_eq!(render(batch.value()), render(&sample(&mut model, seed)?));
    }
    assert_eq!(
        receiver.recv_within(PATIENCE).unwrap_err().kind(),
        ErrorKind::Closed
    );
    c.output();
    Ok(())
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn rust_sends_every_kind_of_value_to_cpp() -> Result<()> {
    let name = unique_name();
    let cpp = Child::spawn(&mut program("tests/cpp/print.cpp", &[&name]));
    let (mut sender, mut sent) = (connect(&name)?, String::new());
    for seed in 0..BATCHES {
        let mut value = sample(&mut sender, seed)?;
        sent += &(render(&value) + "\n");
        sender.send_within(&mut value, PATIENCE)?;
    }
    drop(sender);
    assert_eq!(cpp.output(), sent);
    Ok(())
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn c_and_rust_share_a_named_arena() -> Result<()> {
    let name = unique_name();
    let (arena, mut seen) = (Arena::create(&name, 5000)?, vec![0; 5000]);
    arena.write(0, &pattern(5000, 1))?;
    run(&mut program("tests/c/arena.c", &[&name]));
    arena.read(0, &mut seen)?;
    assert_eq!(seen, pattern(5000, 2));
    Ok(())
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn deadlines_lanes_and_counters_work_from_c() {
    run(&mut program(
        "tests/c/channel.c",
        &[&unique_name(), env!("CARGO_PKG_VERSION")],
    ));
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn bad_input_is_a_status_and_loses_nothing() {
    run(&mut program("tests/c/bad_input.c", &[&unique_name()]));
}

#[cfg(unix)]
#[test]
#[ignore = "run scripts/test-ffi"]
fn the_host_keeps_its_signals_threads_and_forks() {
    run(&mut program("tests/c/unix.c", &[&unique_name()]));
}
