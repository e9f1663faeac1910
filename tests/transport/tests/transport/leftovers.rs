//! Nothing is left behind. Each test has an empty `/dev/shm` of its own, so that it sees all.

use crate::*;
use pinlane::{Arena, ErrorKind};
use test_support::linux::{self, Forked, can_run, shm_bytes, shm_names, with_own_shm};
use test_support::{assert_error, eventually, hang, tell_parent};

fn in_own_shm(body: fn(&[&str])) {
    if can_run(&with_own_shm("256m")) {
        Role::new(&[], body).under(&with_own_shm("256m")).run();
    }
}

#[test]
fn a_closed_channel_leaves_no_thread_descriptor_mapping_or_page() {
    in_own_shm(|_| {
        let counts = || {
            (
                linux::threads(),
                linux::descriptors(),
                linux::mappings(),
                shm_bytes(),
                shm_names(),
            )
        };
        let before = counts();
        let (mut receiver, mut sender) = pair(ReceiverOptions::new());
        let kept = pass(&mut receiver, &mut sender, 1, 8 * MIB);
        pattern::send(&mut sender, 2, 8 * MIB).unwrap();
        assert_eq!((shm_bytes(), shm_names()), (16 << 20, vec![]));
        drop((receiver, sender));
        assert_eq!(shm_bytes(), 8 << 20);
        drop(kept);
        eventually(|| counts() == before);
    });
}

#[test]
fn arenas_that_are_given_back_are_freed_under_a_forked_child_too() {
    in_own_shm(|_| {
        let (mut receiver, mut sender) = pair(ReceiverOptions::new());
        drop(pass(&mut receiver, &mut sender, 1, 8 * MIB));
        let child = Forked::new(|| {});
        drop((sender, receiver));
        assert_eq!(shm_bytes(), 0);
        child.finish();
    });
}

#[test]
fn killing_both_ends_at_any_moment_leaves_no_page_and_no_name_past_the_next_start() {
    in_own_shm(|_| {
        for round in 0..20 {
            let mut receiving = Role::new(&["run"], |args| {
                let mut receiver =
                    Receiver::bind(&format!("{}{}", args[0], std::process::id())).unwrap();
                tell_parent(receiver.name());
                let _kept: Vec<Batch> = (0..40).map_while(|_| receiver.recv().ok()).collect();
                hang();
            })
            .spawn();
            let mut sending = Role::new(&[&receiving.hear()], |args| {
                let mut sender = Sender::connect(args[0]).unwrap();
                tell_parent("connected");
                while pattern::send(&mut sender, 1, MIB).is_ok() {}
            })
            .spawn();
            sending.hear();
            std::thread::sleep(std::time::Duration::from_micros(round * 300));
            receiving.kill();
            sending.kill();
            assert_eq!(shm_bytes(), 0);
        }
        let _next = bind(ReceiverOptions::new());
        assert_eq!(shm_names(), [""; 0]);
    });
}

#[test]
fn clean_removes_what_a_kill_left_and_nothing_else() {
    in_own_shm(|_| {
        let socket = std::env::temp_dir().join(pinlane::unique_name());
        let mut child = Role::new(&[socket.to_str().unwrap()], |args| {
            let _made = (
                Arena::create("stale", MIB).unwrap(),
                Receiver::bind(args[0]).unwrap(),
            );
            tell_parent("made");
            hang();
        })
        .spawn();
        child.hear();
        let _live = Arena::create("live", 1).unwrap();
        std::fs::write("/dev/shm/pinlane.notes", "a stranger's").unwrap();
        assert_eq!(pinlane::clean().unwrap(), [""; 0]);

        child.kill();
        let removed = pinlane::clean().unwrap();
        assert!(
            removed.contains(&"stale".into()) && removed.contains(&socket.display().to_string())
        );
        assert!(!socket.exists());
        assert_error(Arena::open("stale"), ErrorKind::NotFound, &[]);
        let mut names = shm_names();
        names.sort();
        assert!(
            matches!(&names[..], [live, _, stranger] if live == "live" && stranger == "pinlane.notes")
        );
    });
}

#[test]
fn a_killed_creators_names_can_be_used_again_with_another_layout() {
    let (arena, socket) = (
        pinlane::unique_name(),
        std::env::temp_dir().join(pinlane::unique_name()),
    );
    let socket = socket.to_str().unwrap();
    let mut child = Role::new(&[&arena, socket], |args| {
        let _made = (
            Arena::create(args[0], 100).unwrap(),
            Receiver::bind(args[1]).unwrap(),
        );
        tell_parent("made");
        hang();
    })
    .spawn();
    child.hear();
    assert_error(Receiver::bind(socket), ErrorKind::AlreadyExists, &[socket]);
    child.kill();
    assert_eq!(Arena::create(&arena, 5000).unwrap().len(), 5000);
    let mut receiver = Receiver::bind(socket).unwrap();
    pass(&mut receiver, &mut Sender::connect(socket).unwrap(), 1, 10);
    drop(receiver);

    std::fs::write(socket, "not a socket").unwrap();
    assert_error(Receiver::bind(socket), ErrorKind::AlreadyExists, &[]);
    assert_eq!(std::fs::read(socket).unwrap(), b"not a socket");
    std::fs::remove_file(socket).unwrap();
    assert_error(
        Receiver::bind(&"/long".repeat(40)),
        ErrorKind::InvalidInput,
        &["200 bytes"],
    );
}

#[test]
fn a_failed_open_leaves_another_programs_segment_as_it_was() {
    in_own_shm(|_| {
        std::fs::write("/dev/shm/sparse", vec![7; 4 * MIB]).unwrap();
        let file = std::fs::File::options().write(true).open("/dev/shm/sparse");
        let file = file.unwrap();
        file.set_len(300 << 20).unwrap();
        let missing = (296 * MIB).to_string();
        assert_error(Arena::open("sparse"), ErrorKind::OutOfMemory, &[&missing]);
        assert_eq!(shm_bytes(), 4 << 20);

        file.set_len(8 << 20).unwrap();
        let mut bytes = vec![0; 4 * MIB];
        Arena::open("sparse").unwrap().read(0, &mut bytes).unwrap();
        assert!(bytes == vec![7; 4 * MIB]);
        assert_eq!(shm_bytes(), 8 << 20);
    });
}
