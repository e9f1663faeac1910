//! At a memory limit: wait, pass it for the awaited batch, or fail with the figures. Never hang.

use crate::*;
use pinlane::{ErrorKind, Layout, TensorMut, Value, Wait};
use std::time::Duration;
use test_support::{assert_error, eventually};

fn limited(mib: usize) -> ReceiverOptions {
    ReceiverOptions::new().memory_limit(mib * MIB)
}

fn reserve(sender: &mut Sender, mib: usize, wait: impl Into<Wait>) -> pinlane::Result<TensorMut> {
    sender.reserve(Layout::of::<u8>([mib * MIB]).unwrap(), wait)
}

#[test]
fn a_batch_above_the_limit_is_refused_at_once_with_the_figures() {
    let (mut receiver, mut sender) = pair(limited(4).stall_timeout(Duration::MAX));
    let figures = [
        "5242880 bytes are wanted, ",
        "would not fit",
        "holds 0",
        "memory_limit of 4194304",
        "4194304 available",
    ];
    assert_error(
        reserve(&mut sender, 5, PATIENCE),
        ErrorKind::OutOfMemory,
        &figures,
    );
    let half = reserve(&mut sender, 3, PATIENCE).unwrap();
    assert_error(
        reserve(&mut sender, 2, PATIENCE),
        ErrorKind::OutOfMemory,
        &["has 3145728 already"],
    );
    drop(half);
    pass(&mut receiver, &mut sender, 1, 4 * MIB);
}

#[test]
fn a_batch_above_the_machine_is_refused_at_once() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new().stall_timeout(Duration::MAX));
    for bytes in [1 << 50, isize::MAX as usize] {
        let huge = sender.reserve(Layout::of::<u8>([bytes]).unwrap(), PATIENCE);
        assert_error(
            huge,
            ErrorKind::OutOfMemory,
            &["bytes are wanted", "available"],
        );
    }
    pass(&mut receiver, &mut sender, 1, 10);
}

#[test]
fn senders_take_turns_with_room_for_one_batch() {
    let mut receiver = bind(limited(4));
    let children = [(); 3].map(|()| sending(&receiver, 40, 3 * MIB).spawn());
    for _ in 0..120 {
        pattern::check(&recv(&mut receiver));
    }
    children.into_iter().for_each(Child::finish);
    assert!(
        receiver.stats().peak_arena_bytes <= 4 * MIB,
        "{:?}",
        receiver.stats()
    );
}

#[test]
fn a_consumer_that_keeps_too_much_causes_an_error_and_loses_nothing() {
    let (mut receiver, mut sender) = pair(limited(4).stall_timeout(Duration::from_millis(100)));
    let kept = [1, 2].map(|seed| pass(&mut receiver, &mut sender, seed, 2 * MIB));
    let figures = [
        "2097152 bytes are wanted",
        "holds 4194304",
        "0 available",
        "100ms",
    ];
    assert_error(
        pattern::send(&mut sender, 3, 2 * MIB),
        ErrorKind::OutOfMemory,
        &figures,
    );
    assert_eq!(kept.map(|batch| pattern::check(&batch)), [1, 2]);
    pass(&mut receiver, &mut sender, 3, 2 * MIB);
}

#[test]
fn a_tensor_that_is_being_written_does_not_turn_that_error_into_a_hang() {
    let (mut receiver, mut sender) = pair(limited(5).stall_timeout(Duration::from_millis(100)));
    let mut idle = Sender::connect(receiver.name()).unwrap();
    let _label = idle
        .reserve(Layout::of::<u8>([64]).unwrap(), PATIENCE)
        .unwrap();
    let _kept = pass(&mut receiver, &mut sender, 1, 3 * MIB);
    let figures = ["3145728 bytes are wanted", "holds 3145728"];
    assert_error(
        reserve(&mut sender, 3, PATIENCE),
        ErrorKind::OutOfMemory,
        &figures,
    );
}

#[test]
fn a_caller_that_seldom_tries_again_hears_of_a_refusal() {
    for patience in [Duration::ZERO, Duration::from_millis(1)] {
        let (mut receiver, mut sender) = pair(limited(4).stall_timeout(Duration::from_millis(100)));
        let _kept = pass(&mut receiver, &mut sender, 1, 3 * MIB);
        let is_refused = (0..10).any(|attempt| {
            // Longer than `stall_timeout`, so the refusal comes while the caller is away.
            std::thread::sleep(Duration::from_millis(300 * attempt.min(1)));
            reserve(&mut sender, 3, patience).unwrap_err().kind() == ErrorKind::OutOfMemory
        });
        assert!(is_refused, "{patience:?}");
    }
}

#[test]
fn batches_in_flight_make_a_sender_wait_without_an_error() {
    let (mut receiver, mut sender) = pair(limited(4).stall_timeout(Duration::ZERO));
    pattern::send(&mut sender, 1, 4 * MIB).unwrap();
    assert_error(
        reserve(&mut sender, 4, Duration::from_millis(100)),
        ErrorKind::Timeout,
        &["4194304 bytes"],
    );
    assert_eq!(pattern::check(&recv(&mut receiver)), 1);
}

#[test]
fn arenas_of_the_wrong_size_make_way() {
    let (mut receiver, mut sender) = pair(limited(8));
    for (seed, len) in [100, 2 * MIB, 8 * MIB, 100, 5 * MIB, 40_000, 7 * MIB]
        .into_iter()
        .enumerate()
    {
        drop(pass(&mut receiver, &mut sender, seed as u64, len));
    }
    assert!(receiver.stats().peak_arena_bytes <= 8 * MIB);
}

#[test]
fn two_half_made_batches_do_not_deadlock() {
    let receiver = bind(limited(6));
    let [mut one, mut two] = [(); 2].map(|()| Sender::connect(receiver.name()).unwrap());
    let halves = [
        reserve(&mut one, 3, PATIENCE).unwrap(),
        reserve(&mut two, 3, PATIENCE).unwrap(),
    ];
    let mut receiver = receiver;
    std::thread::scope(|scope| {
        for (mut sender, half) in [one, two].into_iter().zip(halves) {
            scope.spawn(move || {
                let rest = reserve(&mut sender, 3, PATIENCE).unwrap();
                sender
                    .send(Value::List(vec![half.into(), rest.into()]))
                    .unwrap();
            });
        }
        (0..2).for_each(|_| assert_eq!(recv(&mut receiver).byte_len(), 6 * MIB));
    });
    assert!(receiver.stats().peak_arena_bytes <= 9 * MIB);
    eventually(|| receiver.stats().arena_bytes <= 6 * MIB);
}

#[test]
fn a_sender_that_never_finishes_its_batch_holds_up_no_other_lane() {
    let mut receiver = bind(limited(4).stall_timeout(Duration::from_secs(2)));
    let _stuck = caught_writing(&receiver, 2 * MIB);
    assert_eq!(pattern::check(&recv(&mut receiver)), 7);
    let other = sending(&receiver, 20, 3 * MIB).spawn();
    for seed in 0..20 {
        assert_eq!(pattern::check(&recv(&mut receiver)), seed);
    }
    other.finish();
    assert_eq!(receiver.stats().peak_arena_bytes, 5 * MIB);
}

#[test]
fn a_batch_of_several_tensors_passes_senders_that_are_stuck() {
    let mut receiver = bind(limited(8).stall_timeout(Duration::from_millis(100)));
    let [mut first, mut second, mut third] =
        [(); 3].map(|()| Sender::connect(receiver.name()).unwrap());
    let _stuck = reserve(&mut first, 7, PATIENCE).unwrap();
    let _stuck_past_the_limit = reserve(&mut second, 7, PATIENCE).unwrap();
    let tensors = [(); 2].map(|()| Value::from(reserve(&mut third, 3, PATIENCE).unwrap()));
    third.send(Vec::from(tensors)).unwrap();
    assert_eq!(recv(&mut receiver).byte_len(), 6 * MIB);
    assert_eq!(receiver.stats().peak_arena_bytes, 20 * MIB);
}

#[test]
fn later_batches_cannot_starve_the_awaited_one() {
    let (mut receiver, mut fast) = pair(limited(4));
    joined(&mut receiver);
    (0..2).for_each(|seed| pattern::send(&mut fast, seed, 2 * MIB).unwrap());
    let slow = sending(&receiver, 5, 2 * MIB).spawn();
    let awaited = joined(&mut receiver);
    for seed in 0..5 {
        let Event::Batch(batch) = receiver.next_event_from(awaited, PATIENCE).unwrap() else {
            panic!("no batch")
        };
        assert_eq!(pattern::check(&batch), seed);
    }
    slow.finish();
    assert_eq!(receiver.stats().peak_arena_bytes, 6 * MIB);
    (0..2).for_each(|seed| assert_eq!(pattern::check(&recv(&mut receiver)), seed));
}

#[test]
fn an_empty_arena_is_recalled_from_a_stopped_sender() {
    let mut receiver = bind(limited(4));
    let mut child = Role::new(&[receiver.name()], |args| {
        let mut sender = Sender::connect(args[0]).unwrap();
        pattern::send(&mut sender, 1, 4 * MIB).unwrap();
        test_support::tell_parent("sent");
        test_support::hear_parent();
        pattern::send(&mut sender, 3, 4 * MIB).unwrap();
    })
    .spawn();
    child.hear();
    test_support::process::pause(child.id());
    assert_eq!(pattern::check(&recv(&mut receiver)), 1);

    let mut sender = Sender::connect(receiver.name()).unwrap();
    let batch = pass(&mut receiver, &mut sender, 2, 4 * MIB);
    test_support::process::resume(child.id());
    child.tell("go on");
    std::thread::sleep(Duration::from_millis(100));
    assert_eq!(pattern::check(&batch), 2);
    drop(batch);
    assert_eq!(pattern::check(&recv(&mut receiver)), 3);
    child.finish();
    assert_eq!(receiver.stats().peak_arena_bytes, 4 * MIB);
}

/// Batches of three tensors whose sizes vary, and which rise to 1 MiB at the very end.
fn send_varied(mut sender: Sender, lane: usize) {
    for index in 0..40 {
        let tenths = if index == 39 {
            10
        } else {
            1 + (index * 7 + lane) % 5
        };
        let mut batch = sender.batch().unwrap();
        for (name, len) in [("mask", MIB / 10), ("label", 400), ("image", 9 * MIB / 10)] {
            batch.tensor::<u8>(name, [len * tenths / 10]).unwrap()[0] = index as u8;
        }
        batch.send().unwrap();
    }
}

#[test]
fn a_limit_with_room_for_three_of_the_largest_batches_holds() {
    // Each tensor may take up to a page more, and pages may have 64 KiB.
    let limit = 3 * (MIB + (192 << 10));
    for in_order in [true, false] {
        let mut receiver = bind(ReceiverOptions::new().memory_limit(limit));
        let senders = [(); 6].map(|()| Sender::connect(receiver.name()).unwrap());
        let lanes = [(); 6].map(|()| joined(&mut receiver));
        if in_order {
            receiver.expect_next(None);
        }
        std::thread::scope(|scope| {
            for (lane, sender) in senders.into_iter().enumerate() {
                scope.spawn(move || send_varied(sender, lane));
            }
            let (mut _held, mut taken) = (None, 0);
            while taken < 6 * 40 {
                let event = match in_order {
                    true => receiver.next_event_from(lanes[taken % 6], PATIENCE),
                    false => receiver.next_event(PATIENCE),
                };
                if let Event::Batch(batch) = event.unwrap() {
                    (_held, taken) = (Some(batch), taken + 1);
                }
            }
        });
        let peak = receiver.stats().peak_arena_bytes;
        // Only Linux can free the pages between held blocks.
        assert!(peak <= limit || !cfg!(target_os = "linux"), "{peak}");
    }
}

#[test]
fn the_expected_lane_gets_room_while_the_consumer_is_busy() {
    let (mut receiver, mut sender) = pair(limited(6));
    let lane = joined(&mut receiver);
    receiver.expect_next(None);
    eventually(|| {
        let error = reserve(&mut sender, 3, Duration::from_millis(20)).unwrap_err();
        error.to_string().contains("no room")
    });
    receiver.expect_next(Some(lane));
    reserve(&mut sender, 3, PATIENCE).unwrap();
}
