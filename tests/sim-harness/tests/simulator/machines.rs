//! Profiles, visible devices, forks and NVML.

use std::env;
use std::ffi::CStr;

use libloading::Library;
use sim_harness::cuda::{self, MISSING};
use sim_harness::{Peer, Process, Profile, Report, Simulator, current_profile, run};
use test_support::program;

use crate::{CONTRACT, MIB, call, driver_call, expect, expect_on, out, peer, start};

/// Runs `body` in a forked child, and gives the child's id and whether `body` held.
fn in_fork(body: impl FnOnce() -> bool) -> (u32, bool) {
    let mut status = -1;
    // SAFETY: the test runs alone in its process, and the child ends without unwinding.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::exit(i32::from(!body()));
        }
        libc::waitpid(child, &raw mut status, 0);
        (child as u32, status == 0)
    }
}

fn load(name: &str) -> Option<Library> {
    // SAFETY: the libraries in question have harmless initialisers.
    unsafe { Library::new(name) }.ok()
}

fn nvml_call<const N: usize>(nvml: &Library, name: &str, arguments: [usize; N]) -> i32 {
    // SAFETY: every export has an address.
    call(*unsafe { nvml.get::<*const ()>(name) }.unwrap(), arguments)
}

#[test]
fn init_before_a_fork_spoils_the_child_and_its_children() {
    expect(&[], || {
        let (device, _) = start();
        let is_spoiled = || cuda::init(0) == Err(3) && cuda::free(device) == Err(3);
        let (child, held) = in_fork(|| is_spoiled() && in_fork(is_spoiled).1);
        assert!(held);
        let child = Report::current().process(child);
        assert_eq!(
            (
                child.calls("cuInit"),
                child.calls("cuMemAlloc"),
                child.leaks()
            ),
            (1, 0, vec![])
        );
        assert!(!Process::current().exited());
        cuda::free(device).unwrap();
    });
}

#[test]
fn nvml_does_not_spoil_a_fork_but_must_be_started_again_there() {
    expect(&[], || {
        let nvml = load("libnvidia-ml.so.1").unwrap();
        assert_eq!(nvml_call(&nvml, "nvmlInit_v2", []), 0);
        let count = || nvml_call(&nvml, "nvmlDeviceGetCount_v2", [out(&mut 0_u32)]);
        assert!(in_fork(|| count() == 1 && cuda::start(0).is_ok()).1);
        assert_eq!((count(), Process::current().driver_calls()), (0, 0));
    });
}

#[test]
fn nvml_describes_every_gpu_whatever_is_visible() {
    expect_on(
        Simulator::new(Profile::TwoGpus)
            .visible_devices("1")
            .device_bytes(MIB),
        &[],
        || {
            let nvml = load("libnvidia-ml.so.1").unwrap();
            let (mut count, mut version, mut gpu) = (0_u32, 0, 0_usize);
            assert_eq!(nvml_call(&nvml, "nvmlInit_v2", []), 0);
            assert_eq!(
                nvml_call(&nvml, "nvmlDeviceGetCount_v2", [out(&mut count)]),
                0
            );
            assert_eq!(
                nvml_call(
                    &nvml,
                    "nvmlSystemGetCudaDriverVersion_v2",
                    [out(&mut version)]
                ),
                0
            );
            assert_eq!((count, version), (2, 13000));
            assert_eq!(
                nvml_call(&nvml, "nvmlDeviceGetHandleByIndex_v2", [2, out(&mut gpu)]),
                2
            );
            assert_eq!(
                nvml_call(&nvml, "nvmlDeviceGetHandleByIndex_v2", [1, out(&mut gpu)]),
                0
            );

            let mut text = [0_u8; 96];
            let read = |text: &[u8]| {
                CStr::from_bytes_until_nul(text)
                    .unwrap()
                    .to_str()
                    .unwrap()
                    .to_owned()
            };
            assert_eq!(
                nvml_call(&nvml, "nvmlDeviceGetUUID", [gpu, out(&mut text), 40]),
                7
            );
            assert_eq!(
                nvml_call(&nvml, "nvmlDeviceGetUUID", [gpu, out(&mut text), 96]),
                0
            );
            assert_eq!(read(&text), "GPU-a173696d-756c-6174-6564-2d6770750000");
            assert_eq!(
                nvml_call(&nvml, "nvmlDeviceGetName", [gpu, out(&mut text), 96]),
                0
            );
            assert_eq!(read(&text), "Simulated GPU (two-gpus)");
            assert_eq!(
                nvml_call(&nvml, "nvmlSystemGetDriverVersion", [out(&mut text), 96]),
                0
            );
            assert_eq!(read(&text), "580.0");

            let (mut memory, mut major, mut minor, mut mode) = ([9_u64; 3], -1, -1, -1);
            assert_eq!(
                nvml_call(&nvml, "nvmlDeviceGetMemoryInfo", [gpu, out(&mut memory)]),
                0
            );
            assert_eq!(
                nvml_call(
                    &nvml,
                    "nvmlDeviceGetCudaComputeCapability",
                    [gpu, out(&mut major), out(&mut minor)]
                ),
                0
            );
            assert_eq!(
                nvml_call(&nvml, "nvmlDeviceGetComputeMode", [gpu, out(&mut mode)]),
                0
            );
            assert_eq!(
                (memory, major, minor, mode),
                ([MIB as u64, MIB as u64, 0], 9, 0, 0)
            );
            assert_eq!(
                nvml_call(
                    &nvml,
                    "nvmlDeviceGetMigMode",
                    [gpu, out(&mut major), out(&mut minor)]
                ),
                3
            );
            assert_eq!(
                [(); 2].map(|()| nvml_call(&nvml, "nvmlShutdown", [])),
                [0, 1]
            );
        },
    );
}

#[test]
fn visible_devices_choose_the_ordinals_but_not_the_uuids() {
    let cases: [(&str, &[usize]); 8] = [
        ("1,0", &[1, 0]),
        ("1gpu2", &[1]),
        ("0,7,1", &[0]),
        ("GPU-a1,GPU-a0", &[1, 0]),
        ("GPU-a", &[]),
        ("1,1", &[]),
        ("-1", &[]),
        ("", &[]),
    ];
    run(
        cases.map(|(list, _)| Simulator::new(Profile::TwoGpus).visible_devices(list)),
        || {
            let list = env::var("CUDA_VISIBLE_DEVICES").unwrap();
            let expected = cases.iter().find(|(other, _)| *other == list).unwrap().1;
            assert_eq!(cuda::init(0).err(), expected.is_empty().then_some(100));
            let uuids: Vec<_> = (0..)
                .map_while(|ordinal| cuda::device_uuid(ordinal).ok())
                .collect();
            assert_eq!(
                uuids,
                Vec::from_iter(
                    expected
                        .iter()
                        .map(|&device| Profile::TwoGpus.facts().uuid(device))
                )
            );
        },
    );
}

#[test]
fn only_the_newer_uuid_call_tells_mig_instances_apart() {
    let facts = Profile::Mig.facts();
    let both = format!("{},{}", facts.uuid_text(1), facts.uuid_text(0));
    expect_on(
        Simulator::new(Profile::Mig).visible_devices(&both),
        &[],
        || {
            cuda::init(0).unwrap();
            let mut old = [0_u8; 16];
            assert_eq!(driver_call("cuDeviceGetUuid", [out(&mut old), 0]), 0);
            assert_eq!(
                (cuda::device_count(), cuda::device_uuid(0)),
                (Ok(1), Ok(facts.uuid(1)))
            );
            assert_eq!(old, Profile::Discrete.facts().uuid(0));
        },
    );
}

#[test]
fn each_profile_has_its_own_libraries() {
    run(Profile::ALL, || {
        let facts = current_profile().unwrap().facts();
        // By path, since the real machine may have libraries of these names too.
        let directory = env::split_paths(&env::var_os("LD_LIBRARY_PATH").unwrap())
            .next()
            .unwrap();
        let names = [
            "libcuda.so",
            "libcuda.so.1",
            "libnvidia-ml.so.1",
            "libdxcore.so",
        ];
        assert_eq!(
            names.map(|name| directory.join(name).exists()),
            [true, true, facts.nvml, facts.dxcore]
        );
        assert_eq!(cuda::init(0).err().unwrap_or(0), facts.init_code);
    });
}

#[test]
fn driver_11_4_has_no_context_fence_by_any_means() {
    expect_on(Profile::OldDriver, &[], || {
        assert_eq!(
            ["cuCtxRecordEvent", "cuGetProcAddress_v2"].map(cuda::symbol),
            [Err(MISSING); 2]
        );
        let find = |name: &CStr| {
            driver_call(
                "cuGetProcAddress",
                [name.as_ptr() as usize, out(&mut 0_usize), 12050, 0],
            )
        };
        assert_eq!([c"cuCtxRecordEvent", c"cuEventRecord"].map(find), [500, 0]);
    });
}

#[test]
fn driver_10_2_has_only_the_older_symbols() {
    expect_on(Profile::Nano, &[], || {
        for name in [
            "cuDevicePrimaryCtxRelease",
            "cuIpcOpenMemHandle",
            "cuDeviceGetUuid",
        ] {
            assert!(cuda::symbol(name).is_ok(), "{name}");
            assert_eq!(cuda::symbol(&format!("{name}_v2")), Err(MISSING));
        }
        for name in ["cuMemAllocAsync", "cuGetProcAddress", "cuCtxRecordEvent"] {
            assert_eq!(cuda::symbol(name), Err(MISSING), "{name}");
        }
    });
}

#[test]
fn a_look_up_gives_the_signature_of_the_version_asked_for() {
    expect(&[], || {
        for (version, symbol) in [(12090, "cuCtxSynchronize"), (13000, "cuCtxSynchronize_v2")] {
            assert_eq!(
                cuda::find(c"cuCtxSynchronize", version).unwrap(),
                cuda::symbol(symbol).unwrap()
            );
        }
    });
}

#[test]
fn exclusive_mode_admits_one_process_at_a_time() {
    expect_on(Profile::Exclusive, &[], || {
        let holder = peer();
        assert_eq!(cuda::start(0), Err(46));
        drop(holder);
        cuda::start(0).unwrap();
        assert_eq!(
            Peer::spawn(program(CONTRACT).arg("--peer")).start(),
            Err(46)
        );
    });
}

#[test]
fn device_memory_runs_out_at_its_limit() {
    expect_on(
        Simulator::new(Profile::Discrete).device_bytes(3 * MIB),
        &[],
        || {
            let (device, _) = start();
            let (mut free, mut total) = (0_usize, 0_usize);
            assert_eq!(
                driver_call("cuMemGetInfo_v2", [out(&mut free), out(&mut total)]),
                0
            );
            assert_eq!((free, total, cuda::alloc(MIB + 1)), (MIB, 3 * MIB, Err(2)));
            cuda::free(device).unwrap();
            assert!(cuda::alloc(3 * MIB).is_ok());
        },
    );
}
