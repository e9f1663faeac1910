//! `pinlane load --device`, on the simulated driver.

use sim_harness::{Profile, Simulator};

use crate::support::{assert_fails, json, pinlane};

const LOAD: &str = "load good/dtypes.safetensors good/empty_samples.npy --batch-size 4 --checksum";

#[test]
fn auto_takes_a_gpu_if_there_is_one_and_delivers_the_same_bytes() {
    let expected = json(pinlane(LOAD).args(["--device", "cpu"]))["crc32"].take();
    for (profile, option, device, route) in [
        (Profile::Discrete, "--workers=2", "cuda:0", "pinned"),
        (Profile::Discrete, "--workers=0", "cuda:0", "pinned"),
        (Profile::Discrete, "--device=cpu", "cpu", "shared"),
        (Profile::OldDriver, "--workers=2", "cuda:0", "pinned"),
        (Profile::Xavier, "--workers=2", "cuda:0", "pinned"),
        (Profile::Orin, "--workers=2", "cuda:0", "pinned"),
        (Profile::Thor, "--workers=2", "cuda:0", "pinned"),
        (Profile::Nano, "--workers=2", "cuda:0", "staged"),
        (Profile::Stub, "--workers=2", "cpu", "shared"),
        (Profile::NoDevice, "--workers=2", "cpu", "shared"),
    ] {
        let machine = Simulator::new(profile);
        let report = json(machine.apply(pinlane(LOAD).arg(option)));
        assert_eq!(
            [&report["device"], &report["route"]],
            [device, route],
            "{report}"
        );
        assert_eq!(report["crc32"], expected);
        machine.report().assert_clean();
        if route == "pinned" {
            assert!(machine.report().calls("cuMemHostRegister") > 0);
            assert_eq!(
                machine.report().calls("cuMemHostAlloc"),
                0,
                "a batch was staged"
            );
        }
    }
}

#[test]
fn only_the_chosen_device_gets_a_context() {
    for option in ["--device=cuda:1", "--distributed"] {
        let machine = Simulator::new(Profile::TwoGpus);
        let mut command = pinlane(LOAD);
        command
            .arg(option)
            .envs([("RANK", "3"), ("WORLD_SIZE", "4"), ("LOCAL_RANK", "1")]);
        assert_eq!(json(machine.apply(&mut command))["device"], "cuda:1");
        assert_eq!(
            [0, 1].map(|device| machine.report().contexts(device)),
            [0, 1]
        );
    }
}

#[test]
fn a_forced_route_is_obeyed_or_is_an_error() {
    let machine = Simulator::new(Profile::Discrete);
    for route in ["shared", "staged", "mapped"] {
        let report = json(
            machine
                .apply(&mut pinlane(LOAD))
                .env("PINLANE_ROUTE", route),
        );
        assert_eq!(report["route"], route);
    }
    let machine = Simulator::new(Profile::NoDevice);
    for workers in ["--workers=0", "--workers=1"] {
        let mut command = pinlane(LOAD);
        machine
            .apply(&mut command)
            .arg(workers)
            .env("PINLANE_ROUTE", "pinned");
        assert_fails(&mut command, 1, &["pinned"]);

        let (mut command, with_gpu) = (pinlane(LOAD), Simulator::new(Profile::Discrete));
        (with_gpu.apply(&mut command).args([workers, "--device=cpu"]))
            .env("PINLANE_ROUTE", "mapped");
        assert_fails(
            &mut command,
            1,
            &["mapped", "cannot deliver tensors on cpu"],
        );
    }
}
