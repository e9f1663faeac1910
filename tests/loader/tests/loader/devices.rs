//! The loader's device options, on the simulated driver.

use loader_tests::{Mishap, Seen, Spec};
use pinlane::{Device, Route};
use pinlane_loader::OnWorkerDeath;
use sim_harness::{Process, Profile, Report, run};

use crate::support::*;

#[test]
fn batches_reach_the_device_unchanged_with_every_kind_of_worker() {
    run([Profile::Discrete, Profile::Nano], || {
        let spec = Spec::numbers(40);
        let expected = rest_of_epoch(&mut start(builder(), Workers::None, &spec));
        for workers in EACH_KIND {
            let mut loader = start(builder().device(Device::cuda(0)), workers, &spec);
            // An epoch that is left has uploads under way.
            assert!(loader.epoch(1).next().unwrap().is_ok());
            for (batch, expected) in loader.epoch(0).map(Result::unwrap).zip(&expected) {
                assert_eq!(batch.tensor("data").unwrap().device(), Device::cuda(0));
                assert_eq!(&Seen::of(&batch), expected);
            }
            let stats = loader.stats();
            assert_eq!(
                stats.batches_by(Route::Pinned) + stats.batches_by(Route::Staged),
                11
            );
        }
        let calls: u64 = Report::current()
            .processes()
            .map(Process::driver_calls)
            .sum();
        assert_eq!(
            calls,
            Process::current().driver_calls(),
            "a worker called the driver"
        );
    });
}

#[test]
fn guessed_batches_reach_the_device_unchanged() {
    run([Profile::Discrete], || {
        let spec = Spec::numbers(20);
        let mut plain = start(builder().shuffle(true), Workers::None, &spec);
        let options = builder().shuffle(true).prefetch_epochs(true);
        let mut loader = start(options.device(Device::cuda(0)), Workers::Threads(2), &spec);
        for epoch in [0, 1, 7, 8] {
            let _ = (loader.epoch(epoch), plain.epoch(epoch));
            assert_eq!(rest_of_epoch(&mut loader), rest_of_epoch(&mut plain));
        }
        assert_eq!(loader.stats().right_guesses, 2);
    });
}

#[test]
fn pinned_batches_survive_a_replacement() {
    run([Profile::Discrete], || {
        let directory = tempfile::tempdir().unwrap();
        let spec = Spec::numbers(40)
            .with(21, Mishap::Kill)
            .once(directory.path());
        let options = builder()
            .pin_memory(true)
            .on_worker_death(OnWorkerDeath::Respawn);
        let mut loader = start(options, Workers::Processes(2), &spec);
        let batches: Vec<_> = loader.epoch(0).map(Result::unwrap).collect();
        assert!(
            batches
                .iter()
                .all(|batch| batch.tensor("data").unwrap().is_pinned())
        );
        assert_eq!(
            indices(&batches.iter().map(Seen::of).collect::<Vec<_>>()),
            all(40)
        );
    });
}
