//! Publishers, subscribers and replies.

use crate::{MIB, pair, pass, recv};
use pinlane::{
    Batch, ErrorKind, Layout, Publisher, PublisherOptions, Receiver, ReceiverOptions, Replier,
    Sender, SenderOptions, Subscriber, SubscriberOptions, Value, Wait, unique_name,
};
use std::time::Duration;
use test_support::{Child, PATIENCE, Role, assert_error, eventually, pattern, process};

fn publisher() -> Publisher {
    Publisher::bind(&unique_name()).unwrap()
}

fn subscribe(publisher: &Publisher) -> Subscriber {
    Subscriber::connect(publisher.name()).unwrap()
}

fn viewer(publisher: &Publisher) -> Subscriber {
    let options = SubscriberOptions::new().latest(true);
    options.connect(publisher.name()).unwrap()
}

#[track_caller]
fn publish(publisher: &mut Publisher, seed: u64, len: usize) {
    let mut batch = publisher.batch_within(PATIENCE).unwrap();
    pattern::write(&mut batch, seed, len).unwrap();
    batch.send().unwrap();
}

#[track_caller]
fn expect(subscriber: &mut Subscriber, seed: u64) -> Batch {
    let batch = subscriber.recv_within(PATIENCE).unwrap();
    assert_eq!(pattern::check(&batch), seed);
    batch
}

/// A process that holds the first batch, and then takes no more.
fn holder(publisher: &mut Publisher) -> Child {
    let before = publisher.subscribers();
    let mut child = Role::new(&[publisher.name()], |args| {
        let mut subscriber = Subscriber::connect(args[0]).unwrap();
        let _held = expect(&mut subscriber, 0);
        test_support::tell_parent("holding");
        test_support::hang();
    })
    .spawn();
    publisher
        .wait_for_subscribers(before + 1, PATIENCE)
        .unwrap();
    publish(publisher, 0, MIB);
    assert_eq!(child.hear(), "holding");
    child
}

#[test]
fn every_subscriber_gets_every_batch_in_order_and_then_the_end() {
    let name = unique_name();
    let read = |args: &[&str]| {
        let mut subscriber = Subscriber::connect(args[0]).unwrap();
        let kept = expect(&mut subscriber, 0);
        (1..200).for_each(|seed| drop(expect(&mut subscriber, seed)));
        assert_error(subscriber.recv(), ErrorKind::Closed, &["publisher"]);
        assert_eq!(pattern::check(&kept), 0);
    };
    let children = [(); 3].map(|()| Role::new(&[&name], read).spawn());
    let mut publisher = Publisher::bind(&name).unwrap();
    publisher.wait_for_subscribers(3, PATIENCE).unwrap();
    for seed in 0..200 {
        publish(
            &mut publisher,
            seed,
            [0, 1, 4096, 70_000, MIB][seed as usize % 5],
        );
    }
    drop(publisher);
    children.into_iter().for_each(Child::finish);
}

#[test]
fn a_batch_is_written_once_and_comes_back_with_its_last_reader() {
    let options = PublisherOptions::new().keep_latest(false);
    let mut publisher = options.bind(&unique_name()).unwrap();
    let mut subscribers = [(); 4].map(|()| subscribe(&publisher));
    publish(&mut publisher, 1, MIB);
    let mut batches = Vec::from_iter(subscribers.iter_mut().map(|it| expect(it, 1)));
    assert_eq!(publisher.stats().held_bytes, MIB);
    assert!(batches[0].tensor("data").unwrap().is_read_only());

    batches.truncate(1);
    drop(subscribers);
    eventually(|| publisher.subscribers() == 0);
    (2..20).for_each(|seed| publish(&mut publisher, seed, MIB));
    assert_eq!(pattern::check(&batches[0]), 1);
    drop(batches);
    eventually(|| publisher.stats().held_bytes == 0);

    let mut alone = subscribe(&publisher);
    publish(&mut publisher, 20, MIB);
    let batch = expect(&mut alone, 20);
    assert!(!batch.tensor("data").unwrap().is_read_only());
    // SAFETY: the tensor is this reader's alone, and no slice of it is borrowed.
    unsafe { batch.tensor("data").unwrap().as_ptr().write(1) };
}

#[test]
fn the_slowest_sets_the_pace_until_it_is_killed() {
    let options = PublisherOptions::new().in_flight(2).keep_latest(false);
    let mut publisher = options.bind(&unique_name()).unwrap();
    let mut child = holder(&mut publisher);
    (1..3).for_each(|seed| publish(&mut publisher, seed, MIB));
    let descriptor = publisher.raw_descriptor();
    assert_error(
        publisher.batch_within(Wait::Never),
        ErrorKind::Timeout,
        &["limit is 2"],
    );
    assert!(!process::is_readable(descriptor, Duration::ZERO));
    publisher.interrupter().interrupt();
    assert_error(publisher.batch(), ErrorKind::Interrupted, &[]);
    assert_error(publisher.batch_within(Wait::Never), ErrorKind::Timeout, &[]);
    child.kill();
    assert!(process::is_readable(descriptor, PATIENCE));
    publish(&mut publisher, 3, MIB);
    eventually(|| publisher.stats().held_bytes == 0);
    assert_error(
        publisher.wait_for_subscribers(2, Wait::Never),
        ErrorKind::Timeout,
        &["0 of 2"],
    );
}

#[test]
fn a_viewer_gets_the_newest_and_holds_nobody_up() {
    let mut publisher = publisher();
    publish(&mut publisher, 0, MIB);
    let mut viewer = viewer(&publisher);
    assert_eq!(pattern::check(&viewer.try_recv().unwrap().unwrap()), 0);
    assert!(viewer.try_recv().unwrap().is_none());
    (1..=3000).for_each(|seed| publish(&mut publisher, seed, 4096));
    eventually(|| publisher.stats().held_bytes == 4096);
    drop(publisher);
    expect(&mut viewer, 3000);
    assert_error(viewer.recv(), ErrorKind::Closed, &[]);
}

#[test]
fn a_viewer_that_races_the_publisher_sees_only_whole_newer_batches() {
    let mut publisher = publisher();
    let mut viewer = viewer(&publisher);
    let thread = std::thread::spawn(move || {
        let mut last = 0;
        while let Ok(batch) = viewer.recv() {
            assert!(pattern::check(&batch) > std::mem::replace(&mut last, pattern::check(&batch)));
        }
        last
    });
    (1..=3000).for_each(|seed| publish(&mut publisher, seed, 500));
    drop(publisher);
    assert_eq!(thread.join().unwrap(), 3000);
}

#[test]
fn batches_outlive_a_killed_publisher_and_a_subscriber_can_go_on_with_the_next() {
    let name = unique_name();
    let start = |seed: &str| {
        let mut child = Role::new(&[&name, seed], |args| {
            let mut publisher = Publisher::bind(args[0]).unwrap();
            test_support::tell_parent("bound");
            let count = test_support::hear_parent().parse().unwrap();
            publisher.wait_for_subscribers(count, PATIENCE).unwrap();
            publish(&mut publisher, args[1].parse().unwrap(), MIB);
            test_support::tell_parent("sent");
            test_support::hang();
        })
        .spawn();
        assert_eq!(child.hear(), "bound");
        child
    };
    let mut first = start("1");
    first.tell("2");
    let mut plain = Subscriber::connect(&name).unwrap();
    let mut patient = SubscriberOptions::new()
        .reconnect(true)
        .connect(&name)
        .unwrap();
    assert_eq!(first.hear(), "sent");
    first.kill();
    expect(&mut plain, 1);
    assert_error(plain.recv(), ErrorKind::PeerDied, &["publisher"]);
    let held = expect(&mut patient, 1);
    assert!(patient.try_recv().unwrap().is_none());
    let mut second = start("2");
    second.tell("1");
    expect(&mut patient, 2);
    assert_eq!(pattern::check(&held), 1);
}

#[test]
fn a_sender_can_go_on_with_the_next_receiver() {
    let name = unique_name();
    let mut receiver = Receiver::bind(&name).unwrap();
    let mut sender = SenderOptions::new().reconnect(true).connect(&name).unwrap();
    pass(&mut receiver, &mut sender, 1, MIB);
    let mut early = sender
        .reserve(Layout::of::<u8>([MIB]).unwrap(), PATIENCE)
        .unwrap();
    pattern::fill(early.as_bytes_mut().unwrap(), 2);
    drop(receiver);
    assert!(sender.try_batch().unwrap().is_none());
    let mut receiver = Receiver::bind(&name).unwrap();
    sender.send(early).unwrap();
    let batch = recv(&mut receiver);
    assert!(pattern::matches(
        batch.value().as_tensor().unwrap().as_bytes().unwrap(),
        2
    ));
    pass(&mut receiver, &mut sender, 3, MIB);
}

#[test]
fn a_received_batch_or_a_part_is_published_with_no_copy_and_outlives_its_owner() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    let mut publisher = publisher();
    let mut subscriber = subscribe(&publisher);
    let mut batch = sender.batch().unwrap();
    pattern::write(&mut batch, 5, MIB).unwrap();
    for (name, number) in [("a", 1), ("b", 2), ("c", 3)] {
        batch.copy(name, [1], &[number as u8]).unwrap();
    }
    batch.send().unwrap();
    let received = recv(&mut receiver);
    let part = ["c", "a", "c"].map(|name| Value::Tensor(received.tensor(name).unwrap().clone()));
    publisher.forward(received.value(), PATIENCE).unwrap();
    publisher
        .forward(&Value::List(part.into()), PATIENCE)
        .unwrap();
    assert_eq!(publisher.stats().arena_bytes, 0);
    drop((received, publisher));
    (0..10).for_each(|seed| drop(pass(&mut receiver, &mut sender, seed, MIB)));
    drop((receiver, sender));

    let whole = expect(&mut subscriber, 5);
    assert_eq!(whole.tensor("b").unwrap().as_bytes().unwrap(), [2]);
    let mut numbers = Vec::new();
    let part = subscriber.recv().unwrap();
    part.value()
        .for_each_tensor(|it| numbers.extend(it.to_bytes().unwrap()));
    assert_eq!(numbers, [3, 1, 3]);

    // What a subscriber has is copied on, through a publisher or a sender.
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    let mut next = self::publisher();
    let mut last = subscribe(&next);
    next.forward(whole.value(), PATIENCE).unwrap();
    sender.forward(whole.value(), PATIENCE).unwrap();
    drop(whole);
    expect(&mut last, 5);
    assert_eq!(pattern::check(&recv(&mut receiver)), 5);
}

#[test]
fn long_manifests_and_more_releases_than_the_ring_takes() {
    let options = PublisherOptions::new().keep_latest(false);
    let mut publisher = options.bind(&unique_name()).unwrap();
    let mut subscribers = [subscribe(&publisher), viewer(&publisher)];
    let mut one = publisher
        .reserve(Layout::of::<u8>([3]).unwrap(), PATIENCE)
        .unwrap();
    one.write_at(0, &[1, 2, 3]).unwrap();
    let one = Value::Tensor(publisher.freeze(one, PATIENCE).unwrap());
    publisher
        .forward(&Value::List(vec![one; 10_000]), PATIENCE)
        .unwrap();
    for subscriber in &mut subscribers {
        let (batch, mut count) = (subscriber.recv().unwrap(), 0);
        let is_right = |it: &pinlane::Tensor| it.as_bytes().unwrap() == [1, 2, 3];
        batch
            .value()
            .for_each_tensor(|it| count += usize::from(is_right(it)));
        assert_eq!(count, 10_000);
    }
    eventually(|| publisher.stats().held_bytes == 0);
}

#[test]
fn a_subscribers_descriptor_is_readable_while_it_has_a_batch() {
    let mut publisher = publisher();
    let mut subscriber = subscribe(&publisher);
    let descriptor = subscriber.raw_descriptor();
    for seed in 0..3 {
        assert!(subscriber.try_recv().unwrap().is_none());
        assert!(!process::is_readable(descriptor, Duration::ZERO));
        (0..2).for_each(|_| publish(&mut publisher, seed, 100));
        for _ in 0..2 {
            assert!(process::is_readable(descriptor, PATIENCE));
            assert_eq!(
                pattern::check(&subscriber.try_recv().unwrap().unwrap()),
                seed
            );
        }
    }
    drop(publisher);
    assert!(process::is_readable(descriptor, PATIENCE));
    assert_error(subscriber.try_recv(), ErrorKind::Closed, &[]);
}

#[test]
fn replies_reach_the_lane_that_asked_and_each_lane_has_its_own_back_pressure() {
    let (mut receiver, mut silent) = pair(ReceiverOptions::new());
    let options = PublisherOptions::new().in_flight(1);
    let mut replier: Replier = options.bind_replier(receiver.name()).unwrap();
    let mut clients = [0, 1].map(|seed| {
        let mut sender = Sender::connect(receiver.name()).unwrap();
        let replies = sender.replies().unwrap();
        let lane = pass(&mut receiver, &mut sender, seed, 100).lane();
        (lane, replies, sender)
    });
    let reply = |replier: &mut Replier, lane, seed| {
        let mut batch = replier.batch_within(lane, PATIENCE).unwrap();
        pattern::write(&mut batch, seed, MIB).unwrap();
        batch.send().unwrap();
    };
    reply(&mut replier, clients[0].0, 10);
    assert_error(
        replier.batch_within(clients[0].0, Wait::Never),
        ErrorKind::Timeout,
        &[],
    );
    reply(&mut replier, clients[1].0, 11);
    for ((_, replies, _), seed) in clients.iter_mut().zip(10..) {
        assert!(!expect(replies, seed).tensor("data").unwrap().is_read_only());
        assert!(replies.try_recv().unwrap().is_none());
    }
    let lane = pass(&mut receiver, &mut silent, 2, 100).lane();
    assert_error(
        replier.batch(lane),
        ErrorKind::NotFound,
        &["takes no replies", "replies()"],
    );
}

#[test]
fn the_wrong_kind_of_peer_is_refused() {
    let (publisher, (receiver, _sender)) = (publisher(), pair(ReceiverOptions::new()));
    assert_error(
        Sender::connect(publisher.name()),
        ErrorKind::Protocol,
        &["a sender needs a receiver"],
    );
    assert_error(
        Subscriber::connect(receiver.name()),
        ErrorKind::Protocol,
        &["a subscriber needs a publisher"],
    );
    assert_error(
        Publisher::bind(publisher.name()),
        ErrorKind::AlreadyExists,
        &[],
    );
    let absent = SubscriberOptions::new()
        .timeout(Wait::Never)
        .connect(&unique_name());
    assert_error(absent, ErrorKind::Timeout, &["no publisher"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_publisher_at_its_descriptor_limit_says_so_and_recovers() {
    use test_support::{hear_parent, linux, tell_parent};
    let name = unique_name();
    let mut child = Role::new(&[&name], |args| {
        let mut publisher = Publisher::bind(args[0]).unwrap();
        publish(&mut publisher, 1, 10);
        linux::limit_descriptors(64);
        let open = || std::fs::File::open("/dev/null").ok();
        let hoard = Vec::from_iter(std::iter::from_fn(open));
        tell_parent("full");
        hear_parent();
        drop(hoard);
        tell_parent("freed");
        publisher.wait_for_subscribers(1, PATIENCE).unwrap();
        publish(&mut publisher, 2, 10);
    })
    .spawn();
    child.hear();
    let words = ["too many open descriptors"];
    assert_error(Subscriber::connect(&name), ErrorKind::ResourceLimit, &words);
    child.tell("free them");
    child.hear();
    expect(&mut Subscriber::connect(&name).unwrap(), 2);
    child.finish();
}

#[cfg(target_os = "linux")]
#[test]
fn a_forked_child_keeps_its_batch_and_in_the_end_nothing_is_left() {
    use test_support::linux::{Forked, descriptors, mappings, threads};
    Role::new(&[], |_| {
        let census = || (descriptors(), mappings().len(), threads());
        let before = census();
        let mut publisher = publisher();
        let mut subscriber = subscribe(&publisher);
        publish(&mut publisher, 1, MIB);
        let held = expect(&mut subscriber, 1);
        let child = Forked::new(move || {
            assert_error(subscriber.recv(), ErrorKind::Forked, &[]);
            assert_eq!(pattern::check(&held), 1);
        });
        (2..30).for_each(|seed| publish(&mut publisher, seed, MIB));
        drop(publisher);
        child.finish();
        eventually(|| census() == before);
    })
    .run();
}

#[cfg(target_os = "linux")]
#[test]
fn a_killed_subscribers_forked_child_keeps_its_batch_until_it_ends() {
    let options = PublisherOptions::new().keep_latest(false);
    let mut publisher = options.bind(&unique_name()).unwrap();
    let mut parent = Role::new(&[publisher.name()], |args| {
        let mut subscriber = Subscriber::connect(args[0]).unwrap();
        let held = expect(&mut subscriber, 0);
        // The body runs when this process has died, and waits for the test's word.
        let _child = test_support::linux::Forked::new(|| {
            test_support::hear_parent();
            test_support::tell_parent(&pattern::check(&held).to_string());
        });
        test_support::tell_parent("forked");
        std::thread::sleep(PATIENCE);
    })
    .spawn();
    publisher.wait_for_subscribers(1, PATIENCE).unwrap();
    publish(&mut publisher, 0, MIB);
    assert_eq!(parent.hear(), "forked");
    parent.signal(libc::SIGKILL);
    eventually(|| publisher.subscribers() == 0);
    (1..20).for_each(|seed| publish(&mut publisher, seed, MIB));
    parent.tell("check");
    assert_eq!(parent.hear(), "0");
    eventually(|| publisher.stats().held_bytes == 0);
}
