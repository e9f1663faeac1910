//! What a test can read about each process, and that the harness fails when it should.

use std::panic::catch_unwind;
use std::thread;
use std::time::Duration;

use sim_harness::cuda::{self, Host};
use sim_harness::{Peer, Process, Profile, Simulator, run, run_and_check};
use test_support::program;

use crate::{CONTRACT, MIB, PAGE, start};

#[test]
fn everything_not_released_at_exit_is_a_leak() {
    let body = || {
        start();
        Host::registered(PAGE, 0)
            .and(Host::pinned(PAGE, 0))
            .unwrap();
        cuda::create_event(0).and(cuda::create_event(0)).unwrap();
        assert_eq!(Process::current().leaks(), [""; 0]);
        // That destroys them all, and must not hide them.
        cuda::release(0).unwrap();
    };
    run_and_check([Profile::Discrete], body, |outcome| {
        outcome.assert_passed();
        let leaks = [
            "1 allocation",
            "2 event",
            "1 host-allocation",
            "1 registration",
            "1 stream",
        ];
        assert_eq!(outcome.report.leaks(), leaks);
        assert!(catch_unwind(|| outcome.report.assert_clean()).is_err());
    });
}

#[test]
fn a_parent_reads_a_report_while_its_process_runs_and_after_a_kill() {
    let machine = Simulator::new(Profile::TwoGpus).visible_devices("1");
    let spawn = || Peer::spawn(machine.apply(program(CONTRACT).arg("--peer")));
    let (mut exporter, mut importer, idle) = (spawn(), spawn(), spawn());
    exporter.start().and(importer.start()).unwrap();
    let handle = exporter.export(0).unwrap();
    assert_eq!(
        machine
            .report()
            .process(exporter.id())
            .counter("size.allocation"),
        2 * MIB as u64
    );
    importer.open(handle).unwrap();
    exporter.free().unwrap();
    let ids = [exporter.id(), importer.id(), idle.id()];
    drop((exporter, importer, idle));

    let report = machine.report();
    let [exporter, importer, idle] = ids.map(|id| report.process(id));
    assert_eq!(
        (
            report.contexts(0),
            report.contexts(1),
            report.calls("cuInit")
        ),
        (0, 2, 2)
    );
    assert_eq!(
        (
            exporter.calls("cuMemAlloc_v2"),
            exporter.counter("size.allocation")
        ),
        (1, 0)
    );
    assert_eq!(exporter.violations[0].kind, "free-before-close");
    assert_eq!(
        (importer.live("import"), importer.exited(), importer.leaks()),
        (1, false, vec![])
    );
    assert_eq!((idle.driver_calls(), report.processes().count()), (0, 2));
    assert!(catch_unwind(|| report.assert_clean()).is_err());
}

#[test]
fn a_context_that_was_released_is_still_on_record() {
    run([Profile::TwoGpus], || {
        cuda::start(1).and(cuda::retain(1)).unwrap();
        assert_eq!(Process::current().counter("active.1"), 1);
        cuda::release(1).and(cuda::release(1)).unwrap();
        let process = Process::current();
        assert_eq!(
            (
                process.contexts(0),
                process.contexts(1),
                process.counter("active.1")
            ),
            (0, 1, 0)
        );
    });
}

#[test]
fn a_body_that_does_not_reach_its_end_has_not_passed() {
    run_and_check(
        [Profile::Discrete],
        || std::process::exit(0),
        |outcome| {
            assert!(outcome.status.success());
            assert!(catch_unwind(|| outcome.assert_passed()).is_err());
        },
    );
}

#[test]
#[should_panic(expected = "hung on discrete")]
fn a_body_that_hangs_fails() {
    let machine = Simulator::new(Profile::Discrete).patience(Duration::from_millis(100));
    run([machine], || thread::sleep(Duration::from_secs(60)));
}

#[test]
fn the_install_command_prints_a_directory_that_works() {
    let output = program(env!("CARGO_BIN_EXE_sim-install"))
        .arg("orin")
        .output()
        .unwrap();
    let directory = String::from_utf8(output.stdout).unwrap();
    let mut command = program(CONTRACT);
    command
        .arg("--peer")
        .env("LD_LIBRARY_PATH", directory.trim())
        .env_remove("CUDA_VISIBLE_DEVICES");
    assert_eq!(
        Peer::spawn(&mut command).start().unwrap(),
        Profile::Orin.facts().uuid(0)
    );
}
