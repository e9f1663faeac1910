//! What you hold is yours.

use crate::*;
use pinlane::{ErrorKind, Layout};
use std::time::Duration;
use test_support::{assert_error, eventually};

#[test]
fn a_tensor_outlives_its_sender_its_successor_and_the_channel() {
    let mut receiver = bind(ReceiverOptions::new());
    let mut child = caught_writing(&receiver, 100_000);
    let kept = recv(&mut receiver).tensor("data").unwrap().clone();
    child.kill();
    assert_error(receiver.recv_within(PATIENCE), ErrorKind::PeerDied, &[]);

    let successor = sending(&receiver, 200, 100_000).spawn();
    (0..200).for_each(|seed| assert_eq!(pattern::check(&recv(&mut receiver)), seed));
    successor.finish();
    drop(receiver);
    let elsewhere = std::thread::spawn(move || pattern::matches(kept.as_bytes().unwrap(), 7));
    assert!(elsewhere.join().unwrap());
}

#[test]
fn keeping_every_batch_grows_the_pool_and_overwrites_nothing() {
    let mut receiver = bind(ReceiverOptions::new().in_flight(1));
    let child = sending(&receiver, 300, 200_000).spawn();
    let kept: Vec<Batch> = (0..300).map(|_| recv(&mut receiver)).collect();
    child.finish();
    assert!(kept.iter().map(pattern::check).eq(0..300));
    let stats = receiver.stats();
    assert!(
        stats.arenas < 30 && stats.arena_bytes < stats.held_bytes / 4 * 5,
        "{stats:?}"
    );
}

#[test]
fn a_list_of_labels_does_not_hold_the_images() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    let mut labels = Vec::new();
    for index in 0..100_u64 {
        let mut batch = sender.batch().unwrap();
        batch.tensor::<u8>("image", [2 * MIB]).unwrap()[0] = 1;
        for column in 0..40 {
            batch
                .tensor::<u8>(&format!("small {column}"), [10_000])
                .unwrap()[0] = 1;
        }
        batch.copy("label", [1], &[index]).unwrap();
        batch.send().unwrap();
        labels.push(recv(&mut receiver).tensor("label").unwrap().clone());
        assert!(receiver.stats().held_bytes <= labels.len() * (8 + (64 << 10)));
    }
    assert!(
        labels
            .iter()
            .map(|label| label.as_slice::<u64>().unwrap()[0])
            .eq(0..100)
    );
    assert!(receiver.stats().arena_bytes < 16 * MIB);
}

#[test]
fn releases_wait_for_no_sender_and_none_is_lost() {
    const COUNT: u64 = 20_000;
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    for _ in 0..2 {
        let kept: Vec<Batch> = (0..COUNT)
            .map(|seed| pass(&mut receiver, &mut sender, seed, 64))
            .collect();
        let before = receiver.stats().arena_bytes;
        // Far more than the return ring holds, and the sender is not reading it.
        std::thread::spawn(move || drop(kept)).join().unwrap();
        assert_eq!(receiver.stats().held_bytes, 0);
        assert!(before <= 4 * MIB);
    }
}

#[test]
fn a_tensor_that_is_still_being_written_survives_the_close_of_both_ends() {
    let (receiver, mut sender) = pair(ReceiverOptions::new());
    let mut tensor = sender
        .reserve(Layout::of::<u8>([MIB]).unwrap(), PATIENCE)
        .unwrap();
    pattern::fill(tensor.as_bytes_mut().unwrap(), 3);
    drop((receiver, sender));
    assert!(pattern::matches(tensor.as_bytes().unwrap(), 3));
}

#[test]
fn an_arena_whose_writer_outlives_its_link_is_never_lent_again() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    let mut unsent = sender
        .reserve(Layout::of::<u8>([MIB]).unwrap(), PATIENCE)
        .unwrap();
    drop(sender);
    joined(&mut receiver);
    assert!(matches!(receiver.next_event(PATIENCE), Ok(Event::Ended(_))));

    let mut successor = Sender::connect(receiver.name()).unwrap();
    let batch = pass(&mut receiver, &mut successor, 1, MIB);
    unsent.as_bytes_mut().unwrap().fill(9);
    pattern::check(&batch);
    eventually(|| receiver.stats().arenas == 1);
    std::thread::sleep(Duration::from_millis(20));
    assert!(unsent.as_bytes().unwrap().iter().all(|&byte| byte == 9));
}
