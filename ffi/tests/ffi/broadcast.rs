//! Publishers, subscribers and repliers in C, and the camera example.

use pinlane::unique_name;
use test_support::Role;

use crate::program::{program, run};

#[expect(dead_code, reason = "the test has no use for its `main`")]
#[path = "../../../transport/examples/watch.rs"]
mod example;

#[test]
#[ignore = "run scripts/test-ffi"]
fn c_publishes_replies_forwards_and_reconnects() {
    run(&mut program("tests/c/broadcast.c", &[&unique_name()]));
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn the_camera_example_gives_a_consumer_every_frame_and_a_viewer_the_newest() {
    let name = unique_name();
    let mut camera = program("../examples/camera/camera.c", &[&name]);
    let watchers = ["every", "latest"]
        .map(|mode| Role::new(&[&name, mode], |args| example::watch(args).unwrap()).spawn());
    run(&mut camera);
    let [every, newest] = watchers.map(|watcher| {
        let number = |line: &str| line["brightness ".len()..].parse::<u32>().unwrap();
        Vec::from_iter(watcher.output().lines().map(number))
    });
    assert_eq!(every, Vec::from_iter(1..=100));
    assert!(newest.is_sorted_by(|a, b| a < b) && newest.last() == Some(&100));
}
