//! Arenas that stand alone.

use crate::*;
use pinlane::{Arena, ErrorKind, unique_name};
use std::sync::atomic::Ordering::SeqCst;
use test_support::assert_error;

#[test]
fn a_name_lasts_as_long_as_its_creator_and_opening_confers_no_ownership() {
    let name = unique_name();
    let arena = Arena::create(&name, 10_000).unwrap();
    assert_error(Arena::create(&name, 1), ErrorKind::AlreadyExists, &[&name]);
    for _ in 0..2 {
        Role::new(&[&name], |args| {
            let arena = Arena::open(args[0]).unwrap();
            assert_eq!(arena.len(), 10_000);
            arena.atomic_u64(8).unwrap().fetch_add(1, SeqCst);
        })
        .run();
    }
    let reader = Arena::open(&name).unwrap();
    drop(arena);
    assert_error(Arena::open(&name), ErrorKind::NotFound, &[&name]);
    assert_eq!(reader.atomic_u64(8).unwrap().load(SeqCst), 2);
}

#[test]
fn copies_work_at_any_offset_and_are_bounded() {
    let arena = Arena::create(&unique_name(), 100).unwrap();
    for (offset, len) in [(0, 100), (3, 2), (5, 40), (8, 16), (99, 1), (100, 0)] {
        let (mut written, mut read) = (vec![0; len], vec![0; len]);
        pattern::fill(&mut written, offset as u64);
        arena.write(offset, &written).unwrap();
        arena.read(offset, &mut read).unwrap();
        // SAFETY: nothing else has the arena open.
        let in_place = unsafe { &arena.as_slice()[offset..][..len] };
        assert_eq!((&read, &read[..]), (&written, in_place));
    }
    assert_error(
        arena.write(99, &[0; 2]),
        ErrorKind::InvalidInput,
        &["offset 99", "100 bytes"],
    );
    assert_error(
        arena.read(usize::MAX, &mut [0]),
        ErrorKind::InvalidInput,
        &[],
    );
    assert_error(
        arena.atomic_u32(2),
        ErrorKind::InvalidInput,
        &["multiple of 4"],
    );
    assert_error(arena.atomic_u64(96), ErrorKind::InvalidInput, &["outside"]);
}

#[test]
fn any_name_works_and_impossible_sizes_are_refused() {
    for odd in ["é".repeat(200), "a/b c".into()] {
        let name = unique_name() + &odd;
        let arena = Arena::create(&name, 1).unwrap();
        assert!(arena.os_name().len() <= 30 && arena.name() == name);
        assert_eq!(Arena::open(&name).unwrap().os_name(), arena.os_name());
    }
    assert_error(Arena::create("", 1), ErrorKind::InvalidInput, &["empty"]);
    assert_error(
        Arena::create(&unique_name(), 0),
        ErrorKind::InvalidInput,
        &["0 bytes"],
    );
    assert_error(
        Arena::create(&unique_name(), 1 << 50),
        ErrorKind::OutOfMemory,
        &["1125899906842624"],
    );
}

#[cfg(unix)]
#[test]
fn the_shared_memory_crate_opens_our_arenas_and_we_open_its() {
    use shared_memory::ShmemConf;
    let ours = Arena::create(&unique_name(), 5000).unwrap();
    ours.write(0, b"from pinlane").unwrap();
    Role::new(&[ours.os_name()], |args| {
        let theirs = ShmemConf::new().os_id(args[0]).open().unwrap();
        // SAFETY: the parent only waits.
        let start = unsafe { &theirs.as_slice()[..12] };
        assert_eq!((theirs.len(), start), (5000, &b"from pinlane"[..]));
    })
    .run();

    for conf in [
        ShmemConf::new(),
        ShmemConf::new().os_id(unique_name().repeat(3)),
    ] {
        let theirs = conf.size(6000).create().unwrap();
        Role::new(&[theirs.get_os_id()], |args| {
            Arena::open(args[0]).unwrap().write(5997, b"end").unwrap()
        })
        .run();
        pinlane::clean().unwrap();
        assert_eq!(Arena::open(theirs.get_os_id()).unwrap().len(), 6000);
        // SAFETY: the child has ended.
        assert_eq!(unsafe { &theirs.as_slice()[5997..] }, b"end");
    }
}

#[test]
fn opening_or_creating_while_another_process_sweeps_never_shows_a_half_made_arena() {
    let name = unique_name();
    let users = [(); 8].map(|()| {
        Role::new(&[&name], |args| {
            for _ in 0..40 {
                match Arena::open(args[0]).or_else(|_| Arena::create(args[0], 8192)) {
                    Ok(arena) => assert_eq!(arena.len(), 8192),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::AlreadyExists, "{error}"),
                }
                if let Err(error) = Arena::open(args[0]) {
                    assert_eq!(error.kind(), ErrorKind::NotFound, "{error}");
                }
            }
        })
        .spawn()
    });
    let live = Arena::create(&unique_name(), 1).unwrap();
    for _ in 0..300 {
        assert!(!pinlane::clean().unwrap().contains(&name));
    }
    users.into_iter().for_each(Child::finish);
    Arena::open(live.name()).unwrap();
}

#[test]
fn a_copy_changes_its_own_bytes_alone_up_to_an_end_inside_a_word() {
    let arena = Arena::create(&unique_name(), 21).unwrap();
    let (mut expected, mut seen) = ([0; 21], [0; 21]);
    for (start, end) in (0..=21).flat_map(|end| (0..=end).map(move |start| (start, end))) {
        pattern::fill(&mut expected[start..end], (start * 22 + end) as u64);
        arena.write(start, &expected[start..end]).unwrap();
        arena.read(start, &mut seen[start..end]).unwrap();
        // SAFETY: nothing else has the arena open.
        let whole = unsafe { arena.as_slice() };
        assert_eq!((whole, seen), (&expected[..], expected));
    }
}

#[test]
fn accesses_of_different_sizes_share_a_word_but_no_address() {
    let arena = Arena::create(&unique_name(), 8).unwrap();
    let (half, whole) = (arena.atomic_u32(0).unwrap(), arena.atomic_u64(0).unwrap());
    assert_ne!(half.as_ptr().addr(), whole.as_ptr().addr());
    std::thread::scope(|scope| {
        scope.spawn(|| (0..50_000).for_each(|_| _ = half.fetch_add(1, SeqCst)));
        (0..=50_000_u16).for_each(|n| arena.write(5, &n.to_ne_bytes()).unwrap());
    });
    let bytes = whole.load(SeqCst).to_ne_bytes();
    assert_eq!(bytes[..4], 50_000_u32.to_ne_bytes());
    assert_eq!(bytes[5..7], 50_000_u16.to_ne_bytes());
}
