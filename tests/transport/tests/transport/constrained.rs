//! Containers and limits: a small `/dev/shm`, few descriptors, namespaces, another user.

use crate::*;
use pinlane::{Arena, Backing, ErrorKind, SenderOptions};
use std::os::unix::fs::PermissionsExt;
use test_support::linux::{self, AS_PID_1, can_run, with_own_shm};
use test_support::{assert_error, eventually, hang, hear_parent, tell_parent};

#[test]
fn batches_larger_than_dev_shm_fall_back_to_memfd() {
    if !can_run(&with_own_shm("16m")) {
        return;
    }
    let body: fn(&[&str]) = |_| {
        let mut receiver = bind(ReceiverOptions::new());
        let children = [32 * MIB, 3 * MIB].map(|len| sending(&receiver, 6, len).spawn());
        let kept: Vec<Batch> = (0..12).map(|_| recv(&mut receiver)).collect();
        assert_eq!(kept.iter().map(pattern::check).sum::<u64>(), 30);
        assert!((1..=8 << 20).contains(&linux::shm_bytes()));
        children.into_iter().for_each(Child::finish);
    };
    Role::new(&[], body).under(&with_own_shm("16m")).run();
}

#[test]
fn a_full_dev_shm_is_an_error_where_there_is_no_fallback() {
    if !can_run(&with_own_shm("16m")) {
        return;
    }
    let body: fn(&[&str]) = |_| {
        let (mut receiver, mut sender) = pair(ReceiverOptions::new().backing(Backing::Shm));
        let figures = ["33554432 bytes", "16777216 are free"];
        assert_error(
            pattern::send(&mut sender, 1, 32 * MIB),
            ErrorKind::OutOfMemory,
            &figures,
        );
        eventually(|| linux::shm_bytes() == 0);
        assert_error(
            Arena::create("big", 32 * MIB),
            ErrorKind::OutOfMemory,
            &figures,
        );
        pass(&mut receiver, &mut sender, 2, MIB);
        assert_eq!(linux::shm_names(), [""; 0]);
    };
    Role::new(&[], body).under(&with_own_shm("16m")).run();
}

#[test]
fn the_backing_can_be_chosen() {
    for backing in ["shm", "memfd"] {
        Role::new(&[backing], |args| {
            let (mut receiver, mut sender) =
                pair(ReceiverOptions::new().backing(args[0].parse().unwrap()));
            let batch = pass(&mut receiver, &mut sender, 1, MIB);
            let address = format!("{:x}-", batch.tensor("data").unwrap().as_ptr().addr());
            let line = linux::mappings()
                .into_iter()
                .find(|line| line.starts_with(&address))
                .unwrap();
            assert!(line.contains(args[0]), "{line}");
        })
        .run();
    }
    assert_error(
        "disk".parse::<Backing>(),
        ErrorKind::InvalidInput,
        &["\"disk\"", "memfd"],
    );
}

#[test]
fn a_sender_with_another_dev_shm_and_another_pid_namespace_is_served() {
    if !can_run(&with_own_shm("1m")) || !can_run(&AS_PID_1) {
        return;
    }
    for backing in [Backing::Auto, Backing::Shm] {
        let mut receiver = bind(ReceiverOptions::new().backing(backing));
        let child = sending(&receiver, 10, 4 * MIB)
            .under(&with_own_shm("1m"))
            .under(&AS_PID_1)
            .spawn();
        (0..10).for_each(|seed| assert_eq!(pattern::check(&recv(&mut receiver)), seed));
        child.finish();
    }
}

#[test]
fn two_processes_that_are_both_pid_1_neither_collide_nor_sweep_each_other() {
    if !can_run(&AS_PID_1) {
        return;
    }
    let name = pinlane::unique_name();
    let sender = Role::new(&[&name], |args| {
        let mut sender = Sender::connect(args[0]).unwrap();
        pinlane::clean().unwrap();
        Arena::open(args[0]).unwrap();
        pattern::send(&mut sender, u64::from(std::process::id()), MIB).unwrap();
        pinlane::internal::process::exit_now(0);
    });
    let receiver = Role::new(&[&name], |args| {
        let _arena = Arena::create(args[0], 1).unwrap();
        let mut receiver = Receiver::bind(args[0]).unwrap();
        let batch = recv(&mut receiver);
        assert_eq!((pattern::check(&batch), std::process::id()), (1, 1));
        assert_error(receiver.recv_within(PATIENCE), ErrorKind::PeerDied, &[]);
    });
    [sender, receiver]
        .map(|role| role.under(&AS_PID_1).spawn())
        .into_iter()
        .for_each(Child::finish);
}

#[test]
fn a_hundred_thousand_batches_can_be_kept_with_256_descriptors() {
    Role::new(&[], |_| {
        linux::limit_descriptors(256);
        let mut receiver = bind(ReceiverOptions::new().in_flight(256));
        let child = sending(&receiver, 100_000, 1).spawn();
        let kept: Vec<Batch> = (0..100_000).map(|_| recv(&mut receiver)).collect();
        child.finish();
        assert!(kept.iter().map(pattern::check).eq(0..100_000));
        assert!(linux::descriptors() < 40 && linux::mappings().len() < 20);
    })
    .run();
}

#[test]
fn the_steady_state_adds_no_descriptor_and_no_mapping() {
    Role::new(&[], |_| {
        linux::limit_descriptors(128);
        let (mut receiver, mut sender) = pair(ReceiverOptions::new());
        let mut run = |batches| {
            for _ in 0..batches {
                let mut batch = sender.batch().unwrap();
                for field in 0..500 {
                    batch
                        .tensor::<u8>(&field.to_string(), [1 + field * 100])
                        .unwrap()[0] = 1;
                }
                batch.send().unwrap();
                assert_eq!(recv(&mut receiver).value().as_map().unwrap().len(), 500);
            }
            std::thread::sleep(std::time::Duration::from_millis(100));
            (linux::mappings(), receiver.stats().arenas)
        };
        let (warm_mappings, warm_arenas) = run(20);
        let descriptors = linux::descriptors();
        // On a busy machine, an arena that was outgrown may go only after the first look.
        let (mappings, arenas) = run(100);
        assert!(!mappings.is_empty() && arenas <= warm_arenas);
        for mapping in &mappings {
            assert!(warm_mappings.contains(mapping), "{mapping} is new");
        }
        assert!(linux::descriptors() <= descriptors);
    })
    .run();
}

fn use_up_descriptors() -> Vec<std::fs::File> {
    linux::limit_descriptors(64);
    std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect()
}

#[test]
fn a_receiver_at_its_descriptor_limit_says_so_and_recovers() {
    let name = pinlane::unique_name();
    let mut child = Role::new(&[&name], |args| {
        let mut receiver = Receiver::bind(args[0]).unwrap();
        hear_parent();
        let hoard = use_up_descriptors();
        tell_parent("full");
        hear_parent();
        drop(hoard);
        tell_parent("freed");
        assert_eq!(pattern::check(&recv(&mut receiver)), 2);
    })
    .spawn();
    let mut sender = Sender::connect(&name).unwrap();
    // An answer shows that the service thread has closed what the handshake opened.
    let impossible = pinlane::Layout::of::<u8>([1 << 60]).unwrap();
    assert_error(
        sender.reserve(impossible, PATIENCE),
        ErrorKind::OutOfMemory,
        &[],
    );
    child.tell("use them up");
    child.hear();
    let words = ["the receiver", "too many open descriptors", "limit is 64"];
    assert_error(
        pattern::send(&mut sender, 1, 10),
        ErrorKind::ResourceLimit,
        &words,
    );
    assert_error(Sender::connect(&name), ErrorKind::ResourceLimit, &words);
    child.tell("free them");
    child.hear();
    pattern::send(&mut sender, 2, 10).unwrap();
    child.finish();
}

#[test]
fn a_sender_at_its_descriptor_limit_says_so_and_recovers() {
    for backing in [Backing::Auto, Backing::Memfd] {
        let mut receiver = bind(ReceiverOptions::new().backing(backing));
        Role::new(&[receiver.name()], |args| {
            let mut sender = Sender::connect(args[0]).unwrap();
            let hoard = use_up_descriptors();
            assert_error(
                pattern::send(&mut sender, 1, 10),
                ErrorKind::ResourceLimit,
                &["ulimit -n"],
            );
            drop(hoard);
            pattern::send(&mut sender, 2, 10).unwrap();
        })
        .run();
        assert_eq!(pattern::check(&recv(&mut receiver)), 2);
    }
}

#[test]
fn another_user_can_neither_connect_nor_open_nor_sweep() {
    // Not even root can, in a namespace that has one user.
    if !can_run(&["setpriv", "--reuid=65534"]) {
        return;
    }
    let (name, socket) = (
        pinlane::unique_name(),
        format!("/tmp/{}", pinlane::unique_name()),
    );
    let (mut receiver, _plain) = (
        Receiver::bind(&socket).unwrap(),
        Receiver::bind(&name).unwrap(),
    );
    std::fs::set_permissions(&socket, PermissionsExt::from_mode(0o777)).unwrap();
    let arena = Arena::create(&name, 1).unwrap();
    let mode = std::fs::metadata(format!("/dev/shm/{}", arena.os_name()))
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o7777, 0o600);

    let theirs = pinlane::unique_name();
    let mut child = Role::new(&[&name, &socket, &theirs], |args| {
        // SAFETY: the call takes an integer.
        assert_eq!(unsafe { libc::setuid(65534) }, 0);
        assert_error(
            Sender::connect(args[1]),
            ErrorKind::PermissionDenied,
            &["65534"],
        );
        let at_once = SenderOptions::new().timeout(pinlane::Wait::Never);
        assert_error(
            at_once.connect(args[0]),
            ErrorKind::Timeout,
            &["no receiver"],
        );
        assert_error(
            Arena::open(args[0]),
            ErrorKind::PermissionDenied,
            &[args[0]],
        );
        std::mem::forget(Arena::create(args[2], 1).unwrap());
        tell_parent("made");
        hang();
    })
    .spawn();
    child.hear();
    child.kill();
    assert!(!pinlane::clean().unwrap().contains(&theirs));
    assert_error(
        Arena::open(&theirs),
        ErrorKind::PermissionDenied,
        &["65534"],
    );
    assert_error(
        receiver.next_event(pinlane::Wait::Never),
        ErrorKind::Timeout,
        &[],
    );
    Role::new(&[&theirs], |args| {
        // SAFETY: as above.
        assert_eq!(unsafe { libc::setuid(65534) }, 0);
        assert!(pinlane::clean().unwrap().contains(&args[0].to_owned()));
    })
    .run();
}

#[test]
fn pages_that_the_kernel_refuses_to_free_still_count() {
    let idle = std::time::Duration::from_millis(100);
    let (mut receiver, mut sender) = pair(ReceiverOptions::new().idle_timeout(idle));
    let all = (0..200).map(|seed| pass(&mut receiver, &mut sender, seed, MIB / 2));
    let mut all: Vec<Batch> = all.collect();
    let _kept = all.pop();
    // The kernel frees no range that starts with a locked page.
    for batch in all {
        // SAFETY: the address lies in a tensor that is alive, and locking changes no byte.
        if unsafe { libc::mlock(batch.tensor("data").unwrap().as_ptr().cast(), 1) } != 0 {
            return test_support::report_skipped("pages cannot be locked here");
        }
    }
    eventually(|| receiver.stats().arenas == 1);
    std::thread::sleep(3 * idle);
    assert!(receiver.stats().arena_bytes > MIB);
}
