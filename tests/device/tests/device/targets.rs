//! The machines that the fallback to host transfer exists for. `scripts/test-cross` runs these on
//! their own platforms.

use pinlane::{Platform, Probe, Route};
use sim_harness::{Profile, current_profile};

use crate::support::worker::{Job, Made};
use crate::support::{Channel, PATIENCE, simulate_and_check, uploading};

/// Elsewhere nothing gives the Windows profile away, and it is the lane's proof that refuses IPC.
const MACHINES: &[Profile] = match cfg!(windows) {
    true => &[Profile::Windows],
    false => &[Profile::Orin, Profile::Nano],
};

#[test]
fn the_probe_names_the_platform_and_batches_arrive_intact_with_no_ipc_call() {
    let body = || {
        let (platform, route) = match current_profile().unwrap() {
            Profile::Windows => (Platform::Windows, Route::Pinned),
            Profile::Orin => (Platform::Jetson, Route::Pinned),
            _ => (Platform::Jetson, Route::Staged),
        };
        let probe = Probe::with_driver();
        assert_eq!((probe.platform, probe.device_route), (platform, route));

        let mut channel = Channel::bind(uploading());
        let doomed = Job::new(Made::InPlace, 1, 300_001).lingering();
        let mut worker = channel.start(&doomed);
        let held = channel.expect(doomed.sample(0));
        worker.wait_until_lingering();
        worker.kill();
        assert!(channel.receiver.recv_within(PATIENCE).is_err());
        for made in [Made::OnHost, Made::InPlace, Made::Elsewhere, Made::OnBoth] {
            channel.run(&Job::new(made, 10, 300_001), |batch| {
                let was_on_device = made != Made::OnHost;
                assert_eq!(
                    (batch.route(), batch.was_downloaded()),
                    (route, was_on_device)
                );
            });
        }
        doomed.sample(0).check(&held);
    };
    simulate_and_check(MACHINES.iter().copied(), body, |outcome| {
        outcome.assert_passed();
        outcome.report.assert_clean();
        assert!(outcome.report.calls("cuMemcpyDtoHAsync") >= 30);
        for call in [
            "GetMemHandle",
            "OpenMemHandle",
            "GetEventHandle",
            "OpenEventHandle",
        ] {
            assert_eq!(outcome.report.calls(&format!("cuIpc{call}")), 0);
        }
    });
}
