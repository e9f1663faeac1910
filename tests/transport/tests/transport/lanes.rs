//! Senders that come and go.

use crate::*;
use pinlane::{ErrorKind, SenderOptions, Wait};
use std::collections::HashMap;
use std::time::Duration;
use test_support::{assert_error, eventually, hang, hear_parent, tell_parent};

#[test]
fn many_senders_deliver_everything_in_order_and_the_stream_ends() {
    let mut receiver = bind(ReceiverOptions::new().expected_lanes(6));
    let children = [0, 1, 100, 5000, 70_000, MIB].map(|len| sending(&receiver, 300, len).spawn());
    let mut counts: HashMap<LaneId, u64> = HashMap::new();
    let end = loop {
        match receiver.recv_within(PATIENCE) {
            Ok(batch) => {
                let count = counts.entry(batch.lane()).or_default();
                assert_eq!(pattern::check(&batch), *count);
                *count += 1;
            }
            Err(error) => break error,
        }
    };
    assert_eq!(end.kind(), ErrorKind::Closed);
    assert_eq!(Vec::from_iter(counts.into_values()), [300; 6]);
    assert_eq!(receiver.stats().batches_by(pinlane::Route::Shared), 1800);
    children.into_iter().for_each(Child::finish);
}

#[test]
fn a_clean_end_is_reported_once_after_the_last_batch() {
    let mut receiver = bind(ReceiverOptions::new());
    sending(&receiver, 3, 100).run();
    let lane = joined(&mut receiver);
    for seed in 0..3 {
        let Event::Batch(batch) = receiver.next_event(PATIENCE).unwrap() else {
            panic!("no batch")
        };
        assert_eq!((batch.lane(), pattern::check(&batch)), (lane, seed));
    }
    assert!(matches!(receiver.next_event(PATIENCE), Ok(Event::Ended(ended)) if ended == lane));
    assert_error(
        receiver.next_event(Wait::Never),
        ErrorKind::Timeout,
        &[receiver.name()],
    );
    assert_error(
        receiver.send_message(lane, b"late"),
        ErrorKind::NotFound,
        &["lane 1"],
    );
}

#[test]
fn a_death_comes_after_what_was_sent_and_hides_what_was_not() {
    let mut receiver = bind(ReceiverOptions::new());
    let mut child = caught_writing(&receiver, MIB);
    child.kill();
    assert_eq!(pattern::check(&recv(&mut receiver)), 7);
    assert_error(
        receiver.recv_within(PATIENCE),
        ErrorKind::PeerDied,
        &["lane 1", &child.id().to_string()],
    );
    assert!(receiver.try_recv().unwrap().is_none());

    sending(&receiver, 1, MIB).run();
    assert_eq!(pattern::check(&recv(&mut receiver)), 0);
}

#[test]
fn a_panic_or_an_abandoned_sender_is_no_clean_end() {
    let (mut receiver, sender) = pair(ReceiverOptions::new());
    sender.abandon();
    assert_error(
        receiver.recv_within(PATIENCE),
        ErrorKind::PeerDied,
        &["lane 1"],
    );
    let sender = Sender::connect(receiver.name()).unwrap();
    let panicking = std::thread::spawn(move || {
        let _sender = sender;
        std::panic::resume_unwind(Box::new(()));
    });
    assert!(panicking.join().is_err());
    assert_error(
        receiver.recv_within(PATIENCE),
        ErrorKind::PeerDied,
        &["lane 2"],
    );
}

#[test]
fn a_blocked_sender_tells_a_closed_receiver_from_a_dead_one() {
    for (ending, kind) in [("close", ErrorKind::Closed), ("die", ErrorKind::PeerDied)] {
        let name = pinlane::unique_name();
        let mut child = Role::new(&[&name], |args| {
            let receiver = Receiver::bind(args[0]).unwrap();
            match &*hear_parent() {
                "close" => drop(receiver),
                _ => pinlane::internal::process::exit_now(1),
            }
        })
        .spawn();
        let mut sender = SenderOptions::new()
            .timeout(PATIENCE)
            .connect(&name)
            .unwrap();
        (0..4).for_each(|seed| pattern::send(&mut sender, seed, 100).unwrap());
        child.tell(ending);
        assert_error(sender.batch(), kind, &["receiver"]);
        assert_error(sender.recv_message(Wait::Forever), kind, &["receiver"]);
    }
}

#[test]
fn writing_to_a_dead_peer_raises_no_sigpipe() {
    Role::new(&[], |_| {
        let mut receiver = bind(ReceiverOptions::new());
        let mut child = Role::new(&[receiver.name()], |args| {
            let _ = Sender::connect(args[0])
                .unwrap()
                .recv_message(Wait::Forever);
        })
        .spawn();
        let lane = joined(&mut receiver);
        std::thread::sleep(Duration::from_millis(50));
        child.kill();
        receiver.send_message(lane, b"anyone?").unwrap();
        assert_error(receiver.recv_within(PATIENCE), ErrorKind::PeerDied, &[]);
    })
    .run();
}

#[test]
fn connect_waits_for_bind_until_its_deadline() {
    let name = pinlane::unique_name();
    let brief = SenderOptions::new().timeout(Duration::from_millis(30));
    for _ in 0..2 {
        let started = std::time::Instant::now();
        assert_error(brief.connect(&name), ErrorKind::Timeout, &[&name]);
        assert!(started.elapsed() >= Duration::from_millis(30));
    }

    let mut child = Role::new(&[&name], |args| {
        tell_parent("connecting");
        let mut sender = SenderOptions::new()
            .label("early")
            .connect(args[0])
            .unwrap();
        pattern::send(&mut sender, 1, 10).unwrap();
        hang();
    })
    .spawn();
    child.hear();
    std::thread::sleep(Duration::from_millis(50));
    let mut receiver = Receiver::bind(&name).unwrap();
    let lane = recv(&mut receiver).lane();
    let lane = receiver.lane(lane).unwrap();
    assert_eq!(
        (lane.label(), lane.pid(), lane.is_connected()),
        ("early", Some(child.id()), true)
    );
}

#[test]
fn a_name_is_bound_once_and_is_free_after_a_close() {
    let name = format!(
        "{} with spaces, {}",
        pinlane::unique_name(),
        "größe ".repeat(60)
    );
    let receiver = Receiver::bind(&name).unwrap();
    assert_error(Receiver::bind(&name), ErrorKind::AlreadyExists, &["in use"]);
    Sender::connect(&name).unwrap();
    drop(receiver);
    // Another test's child has a copy of every descriptor until its exec.
    eventually(|| Receiver::bind(&name).is_ok());

    assert_error(Receiver::bind(""), ErrorKind::InvalidInput, &["empty"]);
    assert_error(Sender::connect("a\0b"), ErrorKind::InvalidInput, &["NUL"]);
    assert_error(
        ReceiverOptions::new().in_flight(0).bind("x"),
        ErrorKind::InvalidInput,
        &["in_flight"],
    );
}

#[test]
fn messages_of_any_length_reach_a_sender_in_order() {
    const LENGTHS: [usize; 7] = [0, 1, 8191, 8192, 70_000, 5 * MIB, 3];
    let mut receiver = bind(ReceiverOptions::new());
    let mut child = Role::new(&[receiver.name()], |args| {
        let mut sender = Sender::connect(args[0]).unwrap();
        hear_parent();
        for len in LENGTHS {
            let message = sender.recv_message(PATIENCE).unwrap();
            assert!(message.len() == len && pattern::matches(&message, len as u64));
        }
        assert_eq!(sender.try_recv_message().unwrap(), None);
    })
    .spawn();
    let lane = joined(&mut receiver);
    for len in LENGTHS {
        let mut message = vec![0; len];
        pattern::fill(&mut message, len as u64);
        receiver.send_message(lane, &message).unwrap();
    }
    child.tell("all are sent, and the receiver makes no more calls");
    child.finish();
}

#[test]
fn receiving_from_one_lane_leaves_the_others_in_flight() {
    let (mut receiver, mut first) = pair(ReceiverOptions::new());
    let mut second = Sender::connect(receiver.name()).unwrap();
    let (one, two) = (joined(&mut receiver), joined(&mut receiver));
    pattern::send(&mut first, 1, 10).unwrap();
    assert_error(
        receiver.next_event_from(two, Duration::from_millis(5)),
        ErrorKind::Timeout,
        &[],
    );
    pattern::send(&mut second, 2, 10).unwrap();
    let Event::Batch(batch) = receiver.next_event_from(two, PATIENCE).unwrap() else {
        panic!("no batch")
    };
    assert_eq!(
        (
            pattern::check(&batch),
            receiver.lane(one).unwrap().waiting()
        ),
        (2, 1)
    );

    receiver.disconnect(one);
    assert_error(first.batch(), ErrorKind::Closed, &[]);
    assert_error(receiver.next_event(Wait::Never), ErrorKind::Timeout, &[]);
    assert_eq!(receiver.stats().held_bytes, 64);
}

#[test]
fn a_stopped_sender_is_not_dead_and_holds_up_nobody() {
    let mut receiver = bind(ReceiverOptions::new());
    let stopped = sending(&receiver, 2000, 50_000).spawn();
    let slow_lane = recv(&mut receiver).lane();
    test_support::process::pause(stopped.id());
    let other = sending(&receiver, 500, 50_000).spawn();
    let mut counts = [1, 0];
    while counts != [2000, 500] {
        let batch = recv(&mut receiver);
        let count = &mut counts[usize::from(batch.lane() != slow_lane)];
        assert_eq!(pattern::check(&batch), *count);
        *count += 1;
        if batch.lane() != slow_lane && *count == 500 {
            test_support::process::resume(stopped.id());
        }
    }
    [stopped, other].into_iter().for_each(Child::finish);
}

#[cfg(unix)]
#[test]
fn a_version_mismatch_names_both_versions() {
    use std::io::{Read, Write};
    use std::os::unix::net::{UnixListener, UnixStream};
    const FROM_THE_FUTURE: &[u8] = b"pinlane\0\x63\0\0\0";
    let path = std::env::temp_dir().join(pinlane::unique_name());
    let name = path.to_str().unwrap();

    let mut receiver = Receiver::bind(name).unwrap();
    let (mut sender, mut answer) = (UnixStream::connect(&path).unwrap(), Vec::new());
    sender.write_all(FROM_THE_FUTURE).unwrap();
    sender.read_to_end(&mut answer).unwrap();
    assert!(String::from_utf8_lossy(&answer).contains("version 99, and this side version 2"));
    assert_error(receiver.next_event(Wait::Never), ErrorKind::Timeout, &[]);
    drop(receiver);

    let listener = UnixListener::bind(&path).unwrap();
    std::thread::scope(|scope| {
        let answering = scope.spawn(|| {
            let mut link = listener.accept().unwrap().0;
            link.write_all(FROM_THE_FUTURE).unwrap();
            link
        });
        assert_error(
            Sender::connect(name),
            ErrorKind::Protocol,
            &["version 99", "version 2"],
        );
        answering.join().unwrap();
    });
    std::fs::remove_file(path).unwrap();
}
