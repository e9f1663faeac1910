//! The descriptors of both ends.

use crate::*;
use pinlane::{Backing, DType, ErrorKind, Layout, Wait};
use std::time::Duration;
use test_support::eventually;
use test_support::process::is_readable;

const BRIEF: Duration = Duration::from_millis(20);

#[test]
fn an_event_loop_misses_no_batch_and_no_end() {
    let mut receiver = bind(ReceiverOptions::new().expected_lanes(2));
    let fd = receiver.raw_descriptor();
    let children = [10, 40_000].map(|len| sending(&receiver, 1000, len).spawn());
    let mut batches = 0;
    loop {
        assert!(is_readable(fd, PATIENCE));
        // One at a time: the descriptor must stay readable while more is there.
        match receiver.try_recv() {
            Ok(batch) => batches += batch.iter().map(pattern::check).count(),
            Err(error) => break assert_eq!(error.kind(), ErrorKind::Closed),
        }
    }
    assert_eq!(batches, 2000);
    children.into_iter().for_each(Child::finish);
}

#[test]
fn an_event_loop_on_one_lane_gets_on_at_a_limit() {
    let mut receiver = bind(ReceiverOptions::new().memory_limit(5 * MIB));
    let child = sending(&receiver, 10, 3 * MIB).spawn();
    let (lane, fd) = (joined(&mut receiver), receiver.raw_descriptor());
    let mut batches = 0;
    while batches < 10 {
        assert!(is_readable(fd, PATIENCE));
        if let Ok(Event::Batch(batch)) = receiver.next_event_from(lane, Wait::Never) {
            assert_eq!(pattern::check(&batch), batches);
            batches += 1;
        }
    }
    child.finish();
}

#[test]
fn descriptors_are_quiet_until_there_is_something_to_do() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new().in_flight(1));
    joined(&mut receiver);
    assert!(is_readable(receiver.raw_descriptor(), PATIENCE));
    eventually(|| {
        receiver.try_recv().unwrap().is_none() && !is_readable(receiver.raw_descriptor(), BRIEF)
    });

    pattern::send(&mut sender, 1, 10).unwrap();
    assert!(is_readable(receiver.raw_descriptor(), PATIENCE));
    is_readable(sender.raw_descriptor(), Duration::ZERO);
    eventually(|| {
        sender.try_batch().unwrap().is_none() && !is_readable(sender.raw_descriptor(), BRIEF)
    });
    let _held = receiver.try_recv().unwrap().unwrap();
    assert!(is_readable(sender.raw_descriptor(), PATIENCE));
    assert!(sender.try_batch().unwrap().is_some());
}

#[test]
fn the_platforms_own_trait_gives_the_same_descriptor() {
    let (receiver, sender) = pair(ReceiverOptions::new());
    #[cfg(unix)]
    let raw = |end: &dyn std::os::fd::AsRawFd| i64::from(end.as_raw_fd());
    #[cfg(windows)]
    let raw = |end: &dyn std::os::windows::io::AsRawHandle| end.as_raw_handle() as i64;
    assert_eq!(raw(&receiver), receiver.raw_descriptor());
    assert_eq!(raw(&sender), sender.raw_descriptor());
}

fn try_reserve(sender: &mut Sender, len: usize) -> bool {
    let reserved = sender.reserve(Layout::new(DType::U8, [len]).unwrap(), Wait::Never);
    let reserved = reserved.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Timeout));
    reserved.is_ok()
}

/// Makes a call that finds nothing to do, which takes the wake-ups off the descriptor.
fn stays_readable_after(fd: i64, mut finds_nothing: impl FnMut() -> bool) {
    for _ in 0..50 {
        assert!(is_readable(fd, PATIENCE));
        assert!(finds_nothing());
    }
    assert!(is_readable(fd, PATIENCE));
}

#[test]
fn a_call_for_room_does_not_hide_a_message() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new().in_flight(1));
    let (lane, fd) = (joined(&mut receiver), sender.raw_descriptor());
    pattern::send(&mut sender, 1, 10).unwrap();
    assert_eq!(sender.try_recv_message().unwrap(), None);
    receiver.send_message(lane, b"order").unwrap();
    receiver.send_message(lane, b"another").unwrap();
    for message in ["order", "another"] {
        stays_readable_after(fd, || sender.try_batch().unwrap().is_none());
        assert_eq!(
            sender.try_recv_message().unwrap().unwrap(),
            message.as_bytes()
        );
    }
    eventually(|| sender.try_batch().unwrap().is_none() && !is_readable(fd, BRIEF));
}

#[test]
fn a_call_for_a_message_does_not_hide_room() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new().in_flight(1));
    let fd = sender.raw_descriptor();
    pattern::send(&mut sender, 1, 10).unwrap();
    assert!(sender.try_batch().unwrap().is_none());
    let _held = receiver.recv_within(PATIENCE).unwrap();
    stays_readable_after(fd, || sender.try_recv_message().unwrap().is_none());
    assert!(sender.try_batch().unwrap().is_some());
    eventually(|| sender.try_recv_message().unwrap().is_none() && !is_readable(fd, BRIEF));
}

#[test]
fn a_cancelled_call_does_not_keep_the_loop_spinning() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new().in_flight(1));
    let fd = sender.raw_descriptor();
    pattern::send(&mut sender, 1, 10).unwrap();
    assert!(sender.try_batch().unwrap().is_none());
    let _held = recv(&mut receiver);
    stays_readable_after(fd, || sender.try_recv_message().unwrap().is_none());
    sender.cancel();
    assert!(!is_readable(fd, BRIEF));
}

#[test]
fn a_call_that_gave_up_before_the_descriptor_was_taken_is_reported() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new().in_flight(1));
    pattern::send(&mut sender, 1, 10).unwrap();
    assert!(sender.try_batch().unwrap().is_none());
    let _held = recv(&mut receiver);
    assert!(is_readable(sender.raw_descriptor(), PATIENCE));
}

#[test]
fn a_senders_descriptor_reports_the_close() {
    let (receiver, mut sender) = pair(ReceiverOptions::new());
    let fd = sender.raw_descriptor();
    assert_eq!(sender.try_recv_message().unwrap(), None);
    assert!(!is_readable(fd, BRIEF));
    drop(receiver);
    assert!(is_readable(fd, PATIENCE));
    test_support::assert_error(sender.try_recv_message(), ErrorKind::Closed, &[]);
}

#[test]
fn a_refusal_that_no_longer_holds_is_not_reported() {
    let options = ReceiverOptions::new().stall_timeout(BRIEF);
    let (mut receiver, mut sender) = pair(options.memory_limit(5 * MIB));
    sender.raw_descriptor();
    let held = pass(&mut receiver, &mut sender, 1, 3 * MIB);
    let layout = Layout::new(DType::U8, [4 * MIB]).unwrap();
    assert!(sender.reserve(layout.clone(), Wait::Never).is_err());
    std::thread::sleep(10 * BRIEF);
    drop(held);
    eventually(|| receiver.stats().peak_arena_bytes >= 4 * MIB);
    // The pool has answered once it has admitted another lane.
    drop(Sender::connect(receiver.name()).unwrap());
    sender.reserve(layout, PATIENCE).unwrap();
}

#[test]
fn a_refusal_reaches_a_loop_that_slept_until_it_came() {
    let options = ReceiverOptions::new().stall_timeout(Duration::from_millis(200));
    let (mut receiver, mut sender) = pair(options.memory_limit(5 * MIB));
    let fd = sender.raw_descriptor();
    let _held = pass(&mut receiver, &mut sender, 1, 3 * MIB);
    let layout = Layout::new(DType::U8, [3 * MIB]).unwrap();
    let refusal = (0..10).find_map(|_| {
        let error = sender.reserve(layout.clone(), Wait::Never).unwrap_err();
        let is_refused = error.kind() != ErrorKind::Timeout;
        assert!(is_refused || is_readable(fd, PATIENCE));
        is_refused.then_some(error.kind())
    });
    assert_eq!(refusal, Some(ErrorKind::OutOfMemory));
}

/// A receiver that holds so much that its sender has had to give up on `len` bytes.
fn short_of_memory(len: usize) -> (Receiver, Sender, pinlane::Batch) {
    let options = ReceiverOptions::new().backing(Backing::Memfd);
    let (mut receiver, mut sender) = pair(options.memory_limit(5 * MIB).stall_timeout(PATIENCE));
    sender.raw_descriptor();
    pattern::send(&mut sender, 1, 3 * MIB).unwrap();
    let held = receiver.recv_within(PATIENCE).unwrap();
    assert!(!try_reserve(&mut sender, len));
    (receiver, sender, held)
}

#[test]
fn a_call_for_a_message_does_not_hide_memory() {
    let (_receiver, mut sender, held) = short_of_memory(3 * MIB);
    let fd = sender.raw_descriptor();
    // Nor does a smaller tensor, for which there is room.
    eventually(|| try_reserve(&mut sender, 64));
    assert!(!try_reserve(&mut sender, 3 * MIB));
    assert!(try_reserve(&mut sender, 64));
    drop(held);
    stays_readable_after(fd, || sender.try_recv_message().unwrap().is_none());
    eventually(|| try_reserve(&mut sender, 3 * MIB));
    eventually(|| sender.try_recv_message().unwrap().is_none() && !is_readable(fd, BRIEF));
}

#[test]
fn taking_up_an_arena_does_not_cost_a_later_wake_up() {
    let (mut receiver, mut sender, held) = short_of_memory(4 * MIB);
    let (lane, fd) = (held.lane(), sender.raw_descriptor());
    assert_eq!(sender.try_recv_message().unwrap(), None);
    // The release wakes the sender, and the new arena's descriptor follows on the same link.
    drop(held);
    eventually(|| receiver.stats().peak_arena_bytes >= 4 * MIB);
    std::thread::sleep(BRIEF);
    eventually(|| try_reserve(&mut sender, 4 * MIB));
    receiver.send_message(lane, b"order").unwrap();
    assert!(is_readable(fd, PATIENCE));
}
