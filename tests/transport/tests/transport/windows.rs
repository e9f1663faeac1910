//! What is particular to Windows, where nothing is left to sweep.

use crate::*;
use pinlane::{Arena, ErrorKind, Layout, Wait, unique_name};
use test_support::{assert_error, eventually, hang, tell_parent, windows};

#[test]
fn a_closed_channel_leaves_no_handle_and_no_view() {
    Role::new(&[], |_| {
        let run = || {
            let (mut receiver, mut first) = pair(ReceiverOptions::new());
            drop((pass(&mut receiver, &mut first, 1, 8 * MIB), first));
            caught_writing(&receiver, MIB).kill();
            // It leaves without reading the handle of the arena that it asked for.
            let mut hasty = Sender::connect(receiver.name()).unwrap();
            let layout = Layout::of::<u8>([8 * MIB]).unwrap();
            drop(hasty.reserve(layout, Wait::Never));
            let mut last = Sender::connect(receiver.name()).unwrap();
            pattern::send(&mut last, 2, MIB).unwrap();
        };
        run();
        let (handles, bytes) = (windows::handles(), windows::mapped_bytes());
        (0..5).for_each(|_| run());
        eventually(|| windows::handles() <= handles && windows::mapped_bytes() <= bytes);
    })
    .run();
}

#[test]
fn a_kill_frees_names_at_once_while_others_still_use_what_was_behind_them() {
    let name = unique_name();
    let mut creator = Role::new(&[&name], |args| {
        let arena = Arena::create(args[0], 5000).unwrap();
        arena.write(4999, &[7]).unwrap();
        let _receiver = Receiver::bind(args[0]).unwrap();
        tell_parent("bound");
        hang();
    })
    .spawn();
    creator.hear();
    let (arena, mut sender) = (Arena::open(&name).unwrap(), Sender::connect(&name).unwrap());
    creator.kill();

    assert_error(Arena::open(&name), ErrorKind::NotFound, &[]);
    assert_eq!(Arena::create(&name, 10).unwrap().len(), 10);
    let mut last = [0];
    arena.read(4999, &mut last).unwrap();
    assert_eq!((arena.len(), last), (5000, [7]));

    let mut successor = Receiver::bind(&name).unwrap();
    pass(&mut successor, &mut Sender::connect(&name).unwrap(), 1, 100);
    assert_error(sender.recv_message(PATIENCE), ErrorKind::PeerDied, &[]);
}

#[test]
fn more_lanes_are_served_than_one_system_call_can_wait_on() {
    let mut receiver = bind(ReceiverOptions::new().expected_lanes(130));
    let connect = |_| Sender::connect(receiver.name()).unwrap();
    for (seed, mut sender) in (0..).zip(Vec::from_iter((0..130).map(connect))) {
        pass(&mut receiver, &mut sender, seed, 100);
    }
    assert_error(receiver.recv_within(PATIENCE), ErrorKind::Closed, &[]);
}
