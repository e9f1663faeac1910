//! The pool grows, is reused, and shrinks.

use crate::*;
use pinlane::{ErrorKind, Layout};
use std::time::Duration;
use test_support::{assert_error, eventually};

#[test]
fn a_new_sender_gets_the_arenas_of_one_that_closed() {
    let mut receiver = bind(ReceiverOptions::new());
    let mut addresses = Vec::new();
    for _ in 0..4 {
        sending(&receiver, 1, 8 * MIB).run();
        addresses.push(recv(&mut receiver).tensor("data").unwrap().as_ptr());
        assert!(matches!(receiver.next_event(PATIENCE), Ok(Event::Ended(_))));
    }
    assert_eq!(
        (addresses[0], receiver.stats().peak_arena_bytes),
        (addresses[3], 8 * MIB)
    );
}

#[test]
fn a_replacement_gets_a_killed_senders_arena_minus_the_held_blocks() {
    let mut receiver = bind(ReceiverOptions::new());
    let mut child = caught_writing(&receiver, 100_000);
    let held = recv(&mut receiver);
    child.kill();
    assert_error(receiver.recv_within(PATIENCE), ErrorKind::PeerDied, &[]);

    let mut sender = Sender::connect(receiver.name()).unwrap();
    let rest: Vec<Batch> = (0..9)
        .map(|seed| pass(&mut receiver, &mut sender, seed, 100_000))
        .collect();
    assert_eq!(pattern::check(&held), 7);
    drop(held);
    pass(&mut receiver, &mut sender, 9, 100_000);
    assert!(rest.iter().map(pattern::check).eq(0..9));
    assert_eq!(receiver.stats().arenas, 1);
}

#[test]
fn memory_comes_back_after_an_outlier() {
    let (mut receiver, mut sender) =
        pair(ReceiverOptions::new().idle_timeout(Duration::from_millis(200)));
    let mut sizes = [1024, 8 * MIB].into_iter().cycle();
    let mut step = |receiver: &mut Receiver, len: Option<usize>| {
        drop(pass(
            receiver,
            &mut sender,
            1,
            len.or_else(|| sizes.next()).unwrap(),
        ));
    };
    step(&mut receiver, Some(200 * MIB));
    assert!(receiver.stats().peak_arena_bytes >= 200 * MIB);
    eventually(|| {
        step(&mut receiver, None);
        receiver.stats().arena_bytes <= 10 * MIB
    });
}

#[test]
fn an_idle_sender_need_not_help_to_give_arenas_back() {
    let (mut receiver, mut sender) =
        pair(ReceiverOptions::new().idle_timeout(Duration::from_millis(20)));
    for seed in 0..3 {
        drop(pass(&mut receiver, &mut sender, seed, 2 * MIB));
        eventually(|| receiver.stats().arena_bytes == 0);
    }
}

#[test]
fn an_idle_arena_shrinks_to_the_block_that_is_held() {
    let (mut receiver, mut sender) =
        pair(ReceiverOptions::new().idle_timeout(Duration::from_millis(100)));
    let mut all: Vec<Batch> = (0..200)
        .map(|seed| pass(&mut receiver, &mut sender, seed, MIB / 2))
        .collect();
    let kept = all.pop().unwrap();
    drop(all);
    eventually(|| receiver.stats().arena_bytes < MIB || !cfg!(target_os = "linux"));
    assert_eq!(pattern::check(&kept), 199);
}

#[test]
fn rising_sizes_do_not_pile_up_arenas() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    for step in 0..200 {
        drop(pass(
            &mut receiver,
            &mut sender,
            step as u64,
            4 * MIB + step * 60_000,
        ));
    }
    eventually(|| receiver.stats().arena_bytes < 40 * MIB);
}

#[test]
fn big_arenas_move_between_lanes_before_the_pool_grows() {
    let mut receiver = bind(ReceiverOptions::new());
    let mut senders: Vec<Sender> = (0..6)
        .map(|_| Sender::connect(receiver.name()).unwrap())
        .collect();
    for seed in 0..30 {
        drop(pass(
            &mut receiver,
            &mut senders[seed % 6],
            seed as u64,
            8 * MIB,
        ));
    }
    assert!(receiver.stats().peak_arena_bytes <= 16 * MIB);
}

#[test]
fn dropped_batches_give_their_room_back() {
    let (receiver, mut sender) = pair(ReceiverOptions::new());
    for _ in 0..100 {
        sender
            .batch()
            .unwrap()
            .tensor::<u8>("data", [4 * MIB])
            .unwrap();
        let tensor = sender
            .reserve(Layout::of::<u8>([30_000]).unwrap(), PATIENCE)
            .unwrap();
        std::thread::spawn(move || drop(tensor)).join().unwrap();
    }
    assert_eq!(receiver.stats().arenas, 2);
}

#[test]
fn the_pool_grows_in_step_with_the_number_of_lanes() {
    Role::new(&[], |_| {
        for len in [100, 200_000] {
            let mut receiver = bind(ReceiverOptions::new());
            let mut senders = Vec::new();
            for seed in 0..64 {
                let mut sender = Sender::connect(receiver.name()).unwrap();
                pass(&mut receiver, &mut sender, seed, len);
                senders.push(sender);
                let (bytes, lanes) = (receiver.stats().arena_bytes, senders.len());
                assert!(bytes <= lanes * 3 * MIB, "{bytes} bytes for {lanes} lanes");
            }
        }
    })
    .run();
}

/// A receiver that has gone idle after a batch of `len` bytes.
fn idle_after(len: usize) -> Receiver {
    let mut receiver = bind(ReceiverOptions::new());
    run_once(&mut receiver, len);
    receiver
}

fn run_once(receiver: &mut Receiver, len: usize) {
    receiver.set_idle(false).unwrap();
    let mut sender = Sender::connect(receiver.name()).unwrap();
    drop((pass(receiver, &mut sender, 1, len), sender));
    receiver.set_idle(true).unwrap();
}

#[test]
fn idle_receivers_keep_one_pool_between_them() {
    Role::new(&[], |_| {
        let sizes =
            |all: &[Receiver]| Vec::from_iter(all.iter().map(|it| it.stats().arena_bytes / MIB));
        let mut all = [4, 16, 8, 16].map(|mib| idle_after(mib * MIB));
        eventually(|| sizes(&all) == [0, 16, 0, 0]);
        // Only the receiver that has kept its pool has threads left.
        #[cfg(target_os = "linux")]
        eventually(|| {
            let threads = std::fs::read_dir("/proc/self/task").unwrap().flatten();
            let names = threads.flat_map(|it| std::fs::read_to_string(it.path().join("comm")));
            names.filter(|name| name.starts_with("pinlane-")).count() <= 2
        });
        // A receiver that is in use again takes over from one that is not.
        run_once(&mut all[2], 8 * MIB);
        eventually(|| sizes(&all) == [0, 0, 8, 0]);
    })
    .run();
}

#[test]
fn a_small_pool_that_takes_turns_with_a_large_one_leaves_it_warm() {
    Role::new(&[], |_| {
        let [mut training, mut validation] = [16 * MIB, 4 * MIB].map(idle_after);
        for _ in 0..3 {
            eventually(|| validation.stats().arena_bytes == 0);
            assert_eq!(training.stats().arena_bytes, 16 * MIB);
            run_once(&mut training, 16 * MIB);
            run_once(&mut validation, 4 * MIB);
        }
    })
    .run();
}

#[test]
fn arenas_of_sizes_that_have_gone_make_way_before_the_pool_grows() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    for mib in [64, 31, 15, 7, 9, 20, 45, 21, 10, 5] {
        let held = [1, 2].map(|_| {
            let layout = Layout::of::<u8>([mib * MIB]).unwrap();
            let tensor = sender.reserve(layout, PATIENCE).unwrap();
            sender.send(tensor).unwrap();
            recv(&mut receiver)
        });
        drop(held);
        eventually(|| receiver.stats().arena_bytes <= 2 * 64 * MIB / 4 * 5);
    }
}
