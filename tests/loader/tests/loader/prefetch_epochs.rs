//! Workers that start on the next epoch as this one runs out.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use loader_tests::{Mishap, Spec};
use pinlane::ErrorKind;
use pinlane_loader::{Loader, LoaderBuilder, Rng};

use crate::resume::Curriculum;
use crate::support::*;

fn early() -> LoaderBuilder {
    builder().prefetch_epochs(true)
}

fn guesses(loader: &Loader) -> [u64; 2] {
    [loader.stats().right_guesses, loader.stats().wrong_guesses]
}

/// Epoch `n` has the 16 samples from `16 * n` on.
fn by_epoch(_: usize, epoch: u64, _: &mut Rng) -> Vec<usize> {
    (16 * epoch as usize..).take(16).collect()
}

#[test]
fn a_right_guess_is_made_early_and_only_once() {
    for (workers, in_order) in [(Workers::Threads(2), false), (Workers::Processes(2), true)] {
        let log = tempfile::tempdir().unwrap();
        let spec = Spec::numbers(32).logged(log.path());
        let mut loader = start(early().sampler(by_epoch).in_order(in_order), workers, &spec);
        assert_eq!(sorted(indices(&rest_of_epoch(&mut loader))), all(16));
        eventually(|| read_log(log.path()).len() == 32);
        // The sampler fails for the epoch after this one, which nobody asks for.
        let second = sorted(indices(&rest_of_epoch(&mut loader)));
        assert_eq!((second, guesses(&loader)), (all(32)[16..].into(), [1, 0]));
        assert_eq!(sorted(read_log(log.path())), all(32));
    }
}

#[test]
fn whatever_the_consumer_does_the_batches_are_the_same() {
    let mut totals = [0; 2];
    for seed in 0..120 {
        let mut rng = Rng::new(seed);
        let spec = Spec::numbers(1 + rng.below(60) as usize);
        let (kind, in_order) = (rng.below(3), rng.below(3) > 0);
        // Changes the sampler's answer from outside, as a curriculum by loss does.
        let skipped = Arc::new(AtomicUsize::new(0));
        let sampled = |builder: LoaderBuilder| {
            let skipped = Arc::clone(&skipped);
            let varying = move |len: usize, _, _: &mut Rng| {
                let skipped = skipped.load(SeqCst);
                (skipped % 2..len.saturating_sub(skipped)).collect()
            };
            match kind {
                0 => builder.sampler(varying),
                _ => builder.shuffle(kind == 1),
            }
        };
        let options = sampled(early()).prefetch(1 + rng.below(3) as usize);
        let workers = Workers::Threads(1 + rng.below(3) as usize);
        let mut loader = start(options.in_order(in_order), workers, &spec);
        let mut plain = start(sampled(builder()), Workers::None, &spec);
        let mut saved = plain.state().unwrap();
        for _ in 0..8 {
            let (mut got, mut want) = (Vec::new(), rest_of_epoch(&mut plain));
            if !in_order || rng.below(3) > 0 {
                got = rest_of_epoch(&mut loader);
            } else {
                want.truncate(want.len().saturating_sub(rng.below(4) as usize));
                got.extend(want.iter().filter_map(|_| next(&mut loader)));
            }
            if !in_order {
                (got, want) = (sorted(got), sorted(want));
            }
            assert_eq!(got, want, "seed {seed}");
            match rng.below(8) {
                0 => drop(plain.epoch(plain.current_epoch() + 1 + rng.below(9))),
                1 => saved = plain.state().unwrap(),
                2 => [&mut plain, &mut loader].map(|it| it.load_state(&saved).unwrap())[0],
                3 | 4 => skipped.store(rng.below(50) as usize, SeqCst),
                _ => {}
            }
            let _ = loader.epoch(plain.current_epoch());
        }
        totals = [0, 1].map(|it| totals[it] + guesses(&loader)[it]);
    }
    assert!(totals[0] > 200 && totals[1] > 50, "{totals:?}");
}

#[test]
fn a_sampler_with_a_state_is_put_back() {
    let spec = Spec::numbers(30);
    let mut loader = start(early().sampler(Curriculum(5)), Workers::Threads(2), &spec);
    let mut plain = start(builder().sampler(Curriculum(5)), Workers::None, &spec);
    for _ in 0..4 {
        assert_eq!(rest_of_epoch(&mut loader), rest_of_epoch(&mut plain));
        assert_eq!(
            loader.state().unwrap().to_json(),
            plain.state().unwrap().to_json()
        );
    }
    assert_eq!(guesses(&loader), [3, 0]);
}

#[test]
fn a_sampler_may_panic_for_the_epoch_after_the_last() {
    let only_one = |_, epoch: u64, _: &mut Rng| [all(8)][epoch as usize].clone();
    let mut loader = start(
        early().sampler(only_one),
        Workers::Threads(1),
        &Spec::numbers(8),
    );
    assert_eq!(indices(&rest_of_epoch(&mut loader)), all(8));
}

#[test]
fn a_failure_or_a_death_counts_only_when_its_batch_is_due() {
    for (mishap, kind) in [
        (Mishap::Fail, ErrorKind::Worker),
        (Mishap::Kill, ErrorKind::PeerDied),
    ] {
        for (next_epoch, is_once) in [(2, false), (1, true), (1, false)] {
            let directory = tempfile::tempdir().unwrap();
            let log = directory.path().join("log");
            let mut spec = Spec::numbers(48).with(16, mishap.clone()).logged(&log);
            spec.once = is_once.then(|| directory.path().into());
            let mut loader = start(early().sampler(by_epoch), Workers::Processes(2), &spec);
            assert_eq!(indices(&rest_of_epoch(&mut loader)), all(16));
            eventually(|| read_log(&log).contains(&16));
            let _ = loader.epoch(next_epoch);
            if next_epoch == 1 && !is_once {
                assert_eq!(loader.next_batch().unwrap_err().kind(), kind);
            } else {
                let want = by_epoch(0, next_epoch, &mut Rng::new(0));
                assert_eq!(indices(&rest_of_epoch(&mut loader)), want);
            }
        }
    }
}

#[test]
fn discarded_batches_are_read_again() {
    let log = tempfile::tempdir().unwrap();
    let spec = Spec::numbers(32).logged(log.path());
    let mut loader = start(early().sampler(by_epoch), Workers::Threads(2), &spec);
    rest_of_epoch(&mut loader);
    eventually(|| read_log(log.path()).len() == 32);
    loader.discard_prefetched();
    assert_eq!(indices(&rest_of_epoch(&mut loader)), all(32)[16..]);
    assert_eq!((read_log(log.path()).len(), guesses(&loader)), (48, [0, 1]));
}

#[test]
fn early_batches_do_not_starve_due_ones_of_memory() {
    let spec = Spec {
        width: 256 << 10,
        ..Spec::numbers(16)
    };
    let options = early().shuffle(true).memory_limit(4 << 20).prefetch(3);
    let mut loader = start(options, Workers::Threads(2), &spec);
    for epoch in [0, 1, 5, 6, 2] {
        assert_eq!(loader.epoch(epoch).map(Result::unwrap).count(), 4);
    }
}

#[test]
fn what_cannot_be_exact_is_refused() {
    let mut calls = 0;
    let counting = move |_, _, _: &mut Rng| {
        calls += 1;
        vec![calls]
    };
    let (plain, threads) = (Spec::numbers(8), Workers::Threads(1));
    for (options, workers, spec, cause) in [
        (early(), threads, Spec::stream(8), "with a stream"),
        (
            early(),
            threads,
            plain.clone().stateful(),
            "a stateful dataset",
        ),
        (early(), Workers::None, plain.clone(), "at least 1 worker"),
        (
            early().sampler(counting),
            threads,
            plain,
            "gave different indices",
        ),
    ] {
        let error = try_start(options, workers, &spec).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(cause), "{error}");
    }
}
