//! Workers that are killed.

use std::fs::{self, File};

use loader_tests::{Mishap, Seen, Spec, number};
use pinlane::ErrorKind::{Interrupted, PeerDied, Timeout};
use pinlane::Wait;
use pinlane_loader::{LoaderBuilder, OnWorkerDeath, Rng};
use test_support::process::{self, CRASHED, KILLED};

use crate::support::*;

fn respawning() -> LoaderBuilder {
    builder().on_worker_death(OnWorkerDeath::Respawn)
}

#[test]
fn a_death_names_worker_signal_and_indices_and_can_be_got_over() {
    for (mishap, how) in [
        (Mishap::Kill, KILLED),
        (Mishap::Crash, CRASHED),
        (Mishap::Exit(0), "exit code 0"),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let spec = Spec::numbers(60).with(37, mishap).once(directory.path());
        let mut loader = start(builder(), Workers::Processes(2), &spec);
        let mut items: Vec<_> = loader.epoch(0).collect();
        let phrases = ["worker ", "(pid ", how, "[36, 37, 38, 39]"];
        assert_error(items.pop().unwrap(), PeerDied, &phrases);

        items.extend(loader.epoch(0));
        let batches: Vec<Seen> = items.into_iter().map(|it| Seen::of(&it.unwrap())).collect();
        assert_eq!(indices(&batches), all(60));
    }
}

#[test]
fn a_deadline_and_an_interrupt_end_the_wait_for_a_workers_exit() {
    let command = actor("linger", &Spec::numbers(8).with(0, Mishap::Exit(1)));
    let mut loader = builder().command(1, command).unwrap();
    eventually(|| {
        let error = loader.next_batch_within(Wait::Never).unwrap_err();
        assert_eq!(error.kind(), Timeout);
        error.to_string().contains("whose lane has closed")
    });
    loader.interrupter().unwrap().interrupt();
    assert_error(loader.next_batch(), Interrupted, &[]);
    assert_error(loader.next_batch(), PeerDied, &["was lost"]);
}

#[test]
fn a_replacement_makes_the_same_batches() {
    for healthy in [
        Spec::numbers(60),
        Spec::numbers(60).stateful(),
        Spec::stream(60).stateful(),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let doom = |spec: Spec, index| spec.with(index, Mishap::Kill);
        let doomed = [0, 17, 37, 59].into_iter().fold(healthy.clone(), doom);
        let mut loader = start(
            respawning(),
            Workers::Processes(3),
            &doomed.once(directory.path()),
        );
        let mut reference = start(builder(), Workers::Threads(3), &healthy);
        for _ in 0..2 {
            assert_eq!(rest_of_epoch(&mut loader), rest_of_epoch(&mut reference));
        }
        assert_eq!(loader.stats().respawns, 4);
    }
}

#[test]
fn kills_at_random_moments_lose_and_repeat_nothing() {
    for in_order in [true, false] {
        let (spec, mut rng) = (Spec::numbers(600), Rng::new(u64::from(in_order)));
        let expected = rest_of_epoch(&mut start(builder().shuffle(true), Workers::None, &spec));
        let options = respawning().shuffle(true).in_order(in_order);
        let mut loader = start(options, Workers::Processes(3), &spec);
        let (mut batches, mut killed) = (Vec::new(), Vec::new());
        for batch in loader.epoch(0).map(Result::unwrap) {
            let pid = number(&batch, "pid") as u32;
            if rng.below(8) == 0 && !killed.contains(&pid) {
                process::kill(pid);
                killed.push(pid);
            }
            batches.push(Seen::of(&batch));
        }
        assert!(loader.stats().respawns > 3);
        match in_order {
            true => assert_eq!(batches, expected),
            false => assert_eq!(sorted(batches), sorted(expected)),
        }
    }
}

#[test]
fn kills_around_guessed_epochs_lose_and_repeat_nothing() {
    for in_order in [true, false] {
        let (spec, mut rng) = (Spec::numbers(30), Rng::new(u64::from(in_order)));
        let mut plain = start(builder().shuffle(true), Workers::None, &spec);
        let options = respawning().shuffle(true).in_order(in_order);
        let mut loader = start(options.prefetch_epochs(true), Workers::Processes(3), &spec);
        let (mut epoch, mut killed) = (0, Vec::new());
        for _ in 0..20 {
            let mut batches = Vec::new();
            for batch in loader.epoch(epoch).map(Result::unwrap) {
                let pid = number(&batch, "pid") as u32;
                if rng.below(10) == 0 && !killed.contains(&pid) {
                    process::kill(pid);
                    killed.push(pid);
                }
                batches.push(Seen::of(&batch));
            }
            let expected = plain.epoch(epoch).map(|batch| Seen::of(&batch.unwrap()));
            match in_order {
                true => assert_eq!(batches, expected.collect::<Vec<_>>()),
                false => assert_eq!(sorted(batches), sorted(expected.collect())),
            }
            epoch += 1 + rng.below(4) / 3;
        }
        let stats = loader.stats();
        assert!(stats.respawns > 3 && stats.right_guesses > 0, "{stats:?}");
    }
}

#[test]
fn a_batch_that_keeps_killing_its_worker_is_given_up() {
    let directory = tempfile::tempdir().unwrap();
    let log = directory.path().join("log");
    let spec = Spec::numbers(20).with(9, Mishap::Kill).logged(&log);
    let mut loader = start(respawning().max_tries(4), Workers::Processes(2), &spec);
    let last = loader.epoch(0).last().unwrap();
    assert_error(last, PeerDied, &[KILLED, "[8, 9, 10, 11]", "4 tries"]);
    assert_eq!(
        read_log(&log).iter().filter(|&&index| index == 9).count(),
        4
    );
}

#[test]
fn the_receivers_lane_count_does_not_end_a_loader() {
    let directory = tempfile::tempdir().unwrap();
    let spec = Spec::numbers(8)
        .with(5, Mishap::Kill)
        .once(directory.path());
    let options = respawning().receiver_options(|options| options.expected_lanes(1));
    let mut loader = start(options, Workers::Processes(1), &spec);
    assert_eq!(indices(&rest_of_epoch(&mut loader)), all(8));
}

#[test]
fn a_worker_that_never_starts_is_given_up() {
    let started = respawning().command(1, actor("exit", &Spec::numbers(1)));
    assert_error(started, PeerDied, &["exit code 3", "3 tries"]);
}

#[test]
fn a_stream_without_a_state_is_not_replayed_but_its_next_epoch_runs() {
    let directory = tempfile::tempdir().unwrap();
    let spec = Spec::stream(40)
        .with(21, Mishap::Kill)
        .once(directory.path());
    let mut loader = start(respawning(), Workers::Processes(2), &spec);
    for _ in 0..2 {
        let last = loader.epoch(0).last().unwrap();
        assert_error(last, PeerDied, &["worker 1", KILLED, "cannot be replayed"]);
    }
    let _ = loader.epoch(1);
    assert_eq!(sorted(indices(&rest_of_epoch(&mut loader))), all(40));
}

#[test]
fn a_stopped_worker_is_not_a_dead_one() {
    let mut loader = start(respawning(), Workers::Processes(1), &Spec::numbers(80));
    let first = loader.next_batch().unwrap().unwrap();
    let pid = number(&first, "pid") as u32;
    process::pause(pid);
    let mut batches = vec![Seen::of(&first)];
    while let Ok(batch) = loader.next_batch_within(std::time::Duration::from_millis(100)) {
        batches.push(Seen::of(&batch.unwrap()));
    }
    process::resume(pid);
    batches.extend(rest_of_epoch(&mut loader));
    assert_eq!((indices(&batches), loader.stats().respawns), (all(80), 0));
}

#[test]
fn a_replacement_that_cannot_build_its_dataset_costs_no_batch() {
    let directory = tempfile::tempdir().unwrap();
    let spec = Spec::numbers(40)
        .with(9, Mishap::Kill)
        .once(directory.path());
    let (broken, log) = (
        directory.path().join("broken"),
        directory.path().join("log"),
    );
    File::create(&broken).unwrap();
    let mut command = actor("fail-to-rebuild", &spec);
    command
        .arg(directory.path())
        .stderr(File::create(&log).unwrap());
    let mut loader = respawning().command(1, command).unwrap();
    let mut items: Vec<_> = loader.epoch(0).collect();
    assert_error(items.pop().unwrap(), PeerDied, &["exit code 1", "3 tries"]);
    assert!(fs::read_to_string(log).unwrap().contains("not mounted"));

    fs::remove_file(broken).unwrap();
    items.extend(loader.epoch(0));
    let batches: Vec<Seen> = items.into_iter().map(|it| Seen::of(&it.unwrap())).collect();
    assert_eq!(indices(&batches), all(40));
}

#[cfg(target_os = "linux")]
#[test]
fn a_stream_without_a_state_survives_a_death_between_epochs() {
    use nix::sys::wait::{Id, WaitPidFlag, waitid};

    for (options, is_raised) in [(respawning(), false), (builder(), true)] {
        let mut loader = start(options, Workers::Processes(2), &Spec::stream(40));
        let last = loader.epoch(0).last().unwrap().unwrap();
        let pid = number(&last, "pid") as u32;
        process::kill(pid);
        waitid(
            Id::Pid(nix::unistd::Pid::from_raw(pid as i32)),
            WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT,
        )
        .unwrap();
        let mut items: Vec<_> = loader.epoch(1).collect();
        if is_raised {
            assert_error(items.pop().unwrap(), PeerDied, &[KILLED]);
            items.extend(loader.epoch(1));
        }
        let batches: Vec<Seen> = items.into_iter().map(|it| Seen::of(&it.unwrap())).collect();
        assert_eq!(sorted(indices(&batches)), all(40));
    }
}

#[test]
fn a_replacement_starts_in_the_directory_of_its_forerunner() {
    let [home, elsewhere] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let spec = Spec::numbers(8).with(5, Mishap::Kill).once(home.path());
    let mut command = actor("wander", &spec.logged("log".as_ref()));
    let batches = train(command.arg(elsewhere.path()).current_dir(home.path()));
    assert_eq!(indices(&batches), all(8));
    assert!(read_log(&home.path().join("log")).contains(&7));
}
