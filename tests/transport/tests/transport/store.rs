//! Stores, used from real processes. The stress tests kill them at every step.

use pinlane::{Store, StoreOptions, unique_name};
use test_support::store::{has, insert};
use test_support::{Child, Role, eventually, hang, tell_parent};

fn open(name: &str) -> Store {
    let options = StoreOptions::new().memory_limit(32 << 20);
    options.open(name).unwrap()
}

/// A process that has inserted `first..first + 50`, and stays.
fn writer(name: &str, first: usize) -> Child {
    let mut child = Role::new(&[name, &first.to_string()], |args| {
        let (store, first) = (open(args[0]), args[1].parse().unwrap());
        assert!((first..first + 50).all(|index| insert(&store, index)));
        tell_parent("written");
        hang();
    })
    .spawn();
    assert_eq!(child.hear(), "written");
    child
}

#[test]
fn a_store_outlives_its_creator_but_not_its_last_user() {
    let name = unique_name();
    let (mut creator, mut second) = (writer(&name, 0), writer(&name, 50));
    creator.kill();
    assert!((0..100).all(|index| has(&open(&name), index)));
    second.kill();
    eventually(|| open(&name).stats().entries == 0);
}

#[test]
fn a_reader_sees_what_is_written_after_it_joined() {
    let store = open(&unique_name());
    assert!(!has(&store, 20));
    writer(store.name(), 0).kill();
    assert!((0..50).all(|index| has(&store, index)));
    let stats = store.stats();
    assert_eq!((stats.hits, stats.misses, stats.entries), (50, 1, 50));
}
