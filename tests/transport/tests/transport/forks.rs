//! A fork changes nothing.

use crate::*;
use pinlane::{Arena, ErrorKind, Layout};
use std::cell::Cell;
use std::sync::atomic::Ordering::SeqCst;
use test_support::linux::Forked;
use test_support::{assert_error, eventually, hang, tell_parent};

#[test]
fn inherited_handles_refuse_to_act_and_their_destructors_do_nothing() {
    Role::new(&[], |_| {
        let (mut receiver, mut sender) = pair(ReceiverOptions::new());
        let held = pass(&mut receiver, &mut sender, 1, 1000);
        let unsent = sender
            .reserve(Layout::of::<u8>([10]).unwrap(), PATIENCE)
            .unwrap();
        let arena = Arena::create(&pinlane::unique_name(), 1).unwrap();
        let all = Cell::new(Some((receiver, sender, held, unsent, arena)));
        Forked::new(|| {
            let (mut receiver, mut sender, held, mut unsent, _arena) = all.take().unwrap();
            assert_error(receiver.try_recv(), ErrorKind::Forked, &["fork"]);
            assert_error(sender.batch(), ErrorKind::Forked, &[]);
            assert_error(unsent.as_bytes_mut(), ErrorKind::Forked, &[]);
            assert_eq!(pattern::check(&held), 1);
            let (mut own_receiver, mut own_sender) = pair(ReceiverOptions::new());
            pass(&mut own_receiver, &mut own_sender, 2, 1000);
        })
        .finish();

        let (mut receiver, mut sender, held, _unsent, arena) = all.take().unwrap();
        (0..1000).for_each(|seed| drop(pass(&mut receiver, &mut sender, seed, 1000)));
        assert_eq!(pattern::check(&held), 1);
        Arena::open(arena.name()).unwrap();
        Sender::connect(receiver.name()).unwrap();
    })
    .run();
}

#[test]
fn a_block_held_at_a_fork_is_kept_until_the_child_exits() {
    Role::new(&[], |_| {
        let (mut receiver, mut sender) = pair(ReceiverOptions::new());
        let held = pass(&mut receiver, &mut sender, 77, MIB);
        let child = Forked::new(move || assert_eq!(pattern::check(&held), 77));
        (0..20).for_each(|seed| drop(pass(&mut receiver, &mut sender, seed, MIB)));
        assert_eq!(receiver.stats().held_bytes, MIB);
        child.finish();
        eventually(|| receiver.stats().held_bytes == 0);
    })
    .run();
}

#[test]
fn a_block_held_at_a_fork_with_no_descriptor_to_spare_is_never_reused() {
    Role::new(&[], |_| {
        let (mut receiver, mut sender) = pair(ReceiverOptions::new());
        let held = pass(&mut receiver, &mut sender, 77, MIB);
        test_support::linux::limit_descriptors(64);
        let mut hoard: Vec<_> =
            std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect();
        // These two are for the test's own pipe.
        hoard.truncate(hoard.len() - 2);
        let child = Forked::new(move || assert_eq!(pattern::check(&held), 77));
        drop(hoard);
        (0..20).for_each(|seed| drop(pass(&mut receiver, &mut sender, seed, MIB)));
        child.finish();
        drop(pass(&mut receiver, &mut sender, 0, MIB));
        assert_eq!(receiver.stats().held_bytes, MIB);
    })
    .run();
}

#[test]
fn a_childs_tensor_survives_the_close_whichever_is_dropped_first() {
    for order in ["tensor first", "receiver first"] {
        Role::new(&[order], |args| {
            let (mut receiver, mut sender) = pair(ReceiverOptions::new());
            let held = Cell::new(Some(pass(&mut receiver, &mut sender, 5, MIB)));
            let child = Forked::new(|| assert_eq!(pattern::check(&held.take().unwrap()), 5));
            if args[0] == "tensor first" {
                held.take();
            }
            drop((receiver, sender, held));
            child.finish();
        })
        .run();
    }
}

#[test]
fn a_forked_child_keeps_neither_a_dead_senders_lane_nor_a_dead_receivers_name() {
    let (mut receiver, other) = (bind(ReceiverOptions::new()), pinlane::unique_name());
    let mut parent = Role::new(&[receiver.name(), &other], |args| {
        let _ends = (
            Sender::connect(args[0]).unwrap(),
            Receiver::bind(args[1]).unwrap(),
        );
        let arena = Arena::create(args[1], 1).unwrap();
        let _child = Forked::new(|| hang());
        tell_parent(arena.name());
        hang();
    })
    .spawn();
    parent.hear();
    parent.signal(libc::SIGKILL);
    assert_error(receiver.recv_within(PATIENCE), ErrorKind::PeerDied, &[]);
    eventually(|| Receiver::bind(&other).is_ok());
    eventually(|| Arena::create(&other, 2).is_ok());
}

#[test]
fn a_daemon_keeps_its_tensor_after_closing_every_descriptor_and_outliving_its_parent() {
    Role::new(&[], |_| {
        let (mut receiver, mut sender) = pair(ReceiverOptions::new());
        let held = pass(&mut receiver, &mut sender, 77, MIB);
        let arena = Arena::create(&pinlane::unique_name(), 8).unwrap();
        let step = arena.atomic_u64(0).unwrap();
        Forked::new(move || {
            // SAFETY: this child uses no descriptor again.
            (3..256).for_each(|fd| _ = unsafe { libc::close(fd) });
            // SAFETY: this child has one thread.
            if unsafe { libc::fork() } == 0 {
                eventually(|| step.load(SeqCst) == 1);
                step.store(pattern::check(&held), SeqCst);
            }
        })
        .finish();
        (0..20).for_each(|seed| drop(pass(&mut receiver, &mut sender, seed, MIB)));
        assert_eq!(receiver.stats().held_bytes, MIB);
        step.store(1, SeqCst);
        eventually(|| step.load(SeqCst) == 77);
        eventually(|| receiver.stats().held_bytes == 0);
    })
    .run();
}

#[test]
fn a_childs_write_to_a_batch_is_its_own_even_after_the_close_but_an_arena_is_shared() {
    Role::new(&[], |_| {
        let (mut receiver, mut sender) = pair(ReceiverOptions::new());
        let held = [100, MIB, 5 * MIB].map(|len| pass(&mut receiver, &mut sender, 9, len));
        let arena = Arena::create(&pinlane::unique_name(), 8).unwrap();
        let scribble = || {
            for batch in &held {
                assert_eq!(pattern::check(batch), 9);
                let tensor = batch.tensor("data").unwrap();
                // SAFETY: no slice of the tensor exists.
                unsafe { tensor.as_ptr().write_bytes(1, tensor.layout().byte_len()) };
                assert!(tensor.as_bytes().unwrap().ends_with(&[1; 100]));
            }
            arena.atomic_u64(0).unwrap().fetch_add(1, SeqCst);
        };
        Forked::new(scribble).finish();
        drop((receiver, sender));
        Forked::new(|| {
            Forked::new(scribble).finish();
            scribble();
        })
        .finish();
        assert_eq!(held.each_ref().map(pattern::check), [9; 3]);
        assert_eq!(arena.atomic_u64(0).unwrap().load(SeqCst), 3);
    })
    .run();
}
