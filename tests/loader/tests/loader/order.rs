//! Which batches arrive, and in which order.

use std::fs::File;

use loader_tests::{Mishap, Seen, Spec};
use pinlane::{Backing, ErrorKind, Route};
use pinlane_loader::{Bottleneck, Loader, Rng, Shard};

use crate::support::*;

#[test]
fn batches_do_not_depend_on_the_workers() {
    let run = |workers, seed| {
        let mut loader = start(
            builder().shuffle(true).seed(seed),
            workers,
            &Spec::numbers(41),
        );
        [rest_of_epoch(&mut loader), rest_of_epoch(&mut loader)]
    };
    let expected = run(Workers::None, 7);
    assert_eq!(sorted(indices(&expected[0])), all(41));
    assert_ne!(indices(&expected[0]), indices(&expected[1]));
    assert_ne!(expected[0][0].noise, expected[1][0].noise);
    assert_ne!(expected, run(Workers::None, 8));
    for count in [1, 2, 5] {
        assert_eq!(run(Workers::Threads(count), 7), expected);
        assert_eq!(run(Workers::Processes(count), 7), expected);
    }
}

#[test]
fn the_last_batch_is_short_unless_dropped() {
    for workers in EACH_KIND {
        for (len, drop_last, kept) in [(10, false, 10), (10, true, 8), (3, true, 0), (0, false, 0)]
        {
            let mut loader = start(builder().drop_last(drop_last), workers, &Spec::numbers(len));
            assert_eq!(
                loader.batches_per_epoch(),
                Some(usize::div_ceil(kept, 4) as u64)
            );
            assert_eq!(indices(&rest_of_epoch(&mut loader)), all(kept));
            assert_eq!(loader.current_epoch(), 1);
        }
    }
}

#[test]
fn an_epoch_can_be_continued_repeated_or_left() {
    for workers in EACH_KIND {
        let mut loader = start(builder().shuffle(true), workers, &Spec::numbers(40));
        let mut take = |epoch, count| -> Vec<Seen> {
            let batches = loader.epoch(epoch).take(count);
            batches.map(|batch| Seen::of(&batch.unwrap())).collect()
        };
        let (five, six) = (take(5, 99), take(6, 99));
        assert_eq!([take(5, 3), take(5, 99)].concat(), five);
        for _ in 0..20 {
            assert_eq!(take(5, 1), five[..1]);
            assert_eq!(take(6, 2), six[..2]);
        }
    }
}

#[test]
fn orders_of_an_epoch_that_was_left_are_skipped() {
    let directory = tempfile::tempdir().unwrap();
    let (gate, log) = (directory.path().join("gate"), directory.path().join("log"));
    let spec = Spec::numbers(40)
        .with(4, Mishap::WaitFor(gate.clone()))
        .logged(&log);
    let mut loader = start(builder().prefetch(8), Workers::Processes(1), &spec);
    next(&mut loader);
    eventually(|| read_log(&log).contains(&4));
    let _ = loader.epoch(1);
    assert_error(
        loader.next_batch_within(pinlane::Wait::Never),
        ErrorKind::Timeout,
        &[],
    );
    File::create(gate).unwrap();
    assert_eq!(indices(&rest_of_epoch(&mut loader)), all(40));
    assert_eq!(read_log(&log), [all(8), all(40)].concat());
}

#[test]
fn unordered_delivery_passes_a_stuck_batch() {
    let directory = tempfile::tempdir().unwrap();
    let gate = directory.path().join("gate");
    let spec = Spec::numbers(80).with(0, Mishap::WaitFor(gate.clone()));
    let mut loader = start(builder().in_order(false), Workers::Processes(2), &spec);
    let mut batches: Vec<Seen> = (0..15).map(|_| next(&mut loader).unwrap()).collect();
    assert!(!indices(&batches).contains(&0));
    File::create(gate).unwrap();
    batches.extend(rest_of_epoch(&mut loader));
    assert_eq!(sorted(indices(&batches)), all(80));
}

#[test]
fn later_batches_do_not_starve_the_awaited_one_of_memory() {
    for in_order in [true, false] {
        let spec = Spec {
            width: 256 << 10,
            ..Spec::numbers(48)
        };
        let tight = builder()
            .memory_limit(3 << 20)
            .prefetch(3)
            .in_order(in_order);
        let mut loader = start(tight, Workers::Processes(3), &spec);
        assert_eq!(sorted(indices(&rest_of_epoch(&mut loader))), all(48));
        // The awaited batch may pass the limit by its own size.
        assert!(loader.stats().transport.peak_arena_bytes <= 5 << 20);
    }
}

#[test]
fn kept_batches_outlive_the_loader_unchanged() {
    for backing in [Backing::Auto, Backing::Memfd] {
        let mut loader = start(
            builder().backing(backing),
            Workers::Processes(2),
            &Spec::numbers(400),
        );
        let kept: Vec<_> = loader.epoch(0).map(Result::unwrap).collect();
        rest_of_epoch(&mut loader);
        drop(loader);
        assert_eq!(
            indices(&kept.iter().map(Seen::of).collect::<Vec<_>>()),
            all(400)
        );
    }
}

#[test]
fn weighted_and_custom_samplers_choose_the_samples() {
    let spec = Spec::numbers(3);
    let mut loader = start(
        builder().weighted([0.0, 1.0, 1.0], 30),
        Workers::Threads(2),
        &spec,
    );
    let mut drawn = sorted(indices(&rest_of_epoch(&mut loader)));
    assert_eq!(drawn.len(), 30);
    drawn.dedup();
    assert_eq!(drawn, [1, 2]);

    let backwards = |len, epoch, _: &mut Rng| (epoch as usize..len).rev().collect();
    let mut loader = start(builder().sampler(backwards), Workers::Threads(2), &spec);
    assert_eq!(indices(&rest_of_epoch(&mut loader)), [2, 1, 0]);
    assert_eq!(indices(&rest_of_epoch(&mut loader)), [2, 1]);
}

#[test]
fn ranks_from_any_launcher_cover_an_epoch_once() {
    let spec = Spec::numbers(21);
    let launchers = [
        ["RANK", "WORLD_SIZE"],
        ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
    ];
    let (mut epoch, mut noises) = (Vec::new(), Vec::new());
    for (rank, [rank_name, size_name]) in launchers.into_iter().enumerate() {
        let mut command = actor("train", &spec);
        // Slurm often starts the other launchers, and must not overrule them.
        command.envs([("SLURM_PROCID", "0"), ("SLURM_STEP_NUM_TASKS", "1")]);
        let batches = train(command.env(rank_name, rank.to_string()).env(size_name, "3"));

        let sharded = builder().shuffle(true).shard(Shard::new(rank, 3).unwrap());
        let expected = rest_of_epoch(&mut start(sharded, Workers::None, &spec));
        assert_eq!(batches[..2], expected);
        epoch.extend(indices(&expected));
        noises.push(expected[0].noise);
    }
    assert_eq!(sorted(epoch), all(21));
    assert!(noises[0] != noises[1] && noises[1] != noises[2]);
}

#[test]
fn a_slurm_batch_script_is_the_only_rank() {
    let mut command = actor("train", &Spec::numbers(9));
    let batches = train(command.envs([("SLURM_PROCID", "0"), ("SLURM_NTASKS", "8")]));
    assert_eq!(sorted(indices(&batches[..3])), all(9));
}

#[test]
fn a_shard_from_a_file_is_checked() {
    let read = |text| serde_json::from_str::<Shard>(text).map_err(|error| error.to_string());
    let shard = read(r#"{"rank": 1, "world_size": 2}"#);
    assert_eq!(shard, Ok(Shard::new(1, 2).unwrap()));
    let error = read(r#"{"rank": 0, "world_size": 0}"#).unwrap_err();
    assert!(error.contains("rank 0 is not below"), "{error}");
}

#[test]
fn a_launcher_that_makes_no_sense_is_named() {
    for (variables, phrase) in [
        (&[("RANK", "1")][..], "RANK is set, but WORLD_SIZE is not"),
        (&[("WORLD_SIZE", "2")], "WORLD_SIZE is set, but RANK is not"),
        (&[("RANK", "2"), ("WORLD_SIZE", "2")], "rank 2 is not below"),
        (&[("RANK", "-1"), ("WORLD_SIZE", "2")], "RANK is \"-1\""),
    ] {
        let mut command = actor("train", &Spec::numbers(1));
        let output = command.envs(variables.iter().copied()).output().unwrap();
        assert!(
            String::from_utf8_lossy(&output.stderr).contains(phrase),
            "{output:?}"
        );
    }
}

#[test]
fn counters_tell_who_is_the_bottleneck() {
    let directory = tempfile::tempdir().unwrap();
    let gate = directory.path().join("gate");
    let spec = Spec::numbers(8).with(0, Mishap::WaitFor(gate.clone()));
    let mut loader: Loader = start(builder(), Workers::Processes(1), &spec);
    assert_eq!(loader.stats().bottleneck(), None);
    for _ in 0..3 {
        let slice = std::time::Duration::from_millis(20);
        assert_error(loader.next_batch_within(slice), ErrorKind::Timeout, &[]);
    }
    File::create(gate).unwrap();
    next(&mut loader);
    let stats = loader.stats();
    assert_eq!(
        (stats.batches, stats.bytes, stats.waits),
        (1, 4 * (24 + 8), 1)
    );
    assert_eq!(stats.batches_by(Route::Shared), 1);
    assert_eq!(stats.bottleneck(), Some(Bottleneck::Workers));

    // The consumer's work, which is what is being measured.
    std::thread::sleep(stats.wait * 12);
    next(&mut loader);
    assert_eq!(loader.stats().bottleneck(), Some(Bottleneck::Consumer));
}

#[test]
fn turning_the_shuffle_off_leaves_another_sampler_in_place() {
    for (options, expected) in [
        (builder().weighted([0.0, 1.0, 0.0], 2), vec![1, 1]),
        (
            builder().sampler(|_, _, _: &mut Rng| vec![2, 0]),
            vec![2, 0],
        ),
        (builder().shuffle(true), all(3)),
    ] {
        let mut loader = start(options.shuffle(false), Workers::None, &Spec::numbers(3));
        assert_eq!(indices(&rest_of_epoch(&mut loader)), expected);
    }
}
