//! Injected errors, delays and missing symbols.

use std::sync::mpsc;
use std::time::{Duration, Instant};

use sim_harness::cuda::{self, Gate, MISSING};
use sim_harness::{Process, Profile, Simulator, run_and_check};

use crate::{driver_call, expect_on, out, start};

fn discrete() -> Simulator {
    Simulator::new(Profile::Discrete)
}

#[test]
fn any_code_can_be_injected_at_any_call() {
    let machine = discrete()
        .fault_at("cuMemAlloc_v2", 2, 2)
        .fault_from("cuMemAlloc", 12345, 4)
        .fault("cuEventCreate", 4);
    expect_on(machine, &[], || {
        cuda::start(0).unwrap();
        assert_eq!(
            [(); 5].map(|()| cuda::alloc(1).err()),
            [None, Some(2), None, Some(12345), Some(12345)]
        );
        assert_eq!(cuda::create_event(0), Err(4));
        assert_eq!(Process::current().live("allocation"), 2);
        let mut name = 1_usize;
        assert_eq!(
            (driver_call("cuGetErrorName", [12345, out(&mut name)]), name),
            (1, 0)
        );
    });
}

#[test]
fn a_star_counts_all_calls_together() {
    expect_on(discrete().fault_at("*", 999, 3), &[], || {
        assert_eq!((cuda::init(0), cuda::device_count()), (Ok(()), Ok(1)));
        assert_eq!(
            (cuda::driver_version(), cuda::driver_version()),
            (Err(999), Ok(13000))
        );
    });
}

#[test]
fn a_call_can_be_made_slow() {
    let time = Duration::from_millis(30);
    expect_on(discrete().delay("cuInit", time), &[], || {
        let start = Instant::now();
        cuda::init(0).unwrap();
        assert!(start.elapsed() >= time);
    });
}

#[test]
fn a_permanent_error_repeats_and_skips_host_functions() {
    expect_on(discrete().fault_at("cuMemsetD8Async", 700, 1), &[], || {
        let (device, stream) = start();
        let (gate, (sender, receiver)) = (Gate::close(stream).unwrap(), mpsc::channel());
        cuda::launch(stream, move || sender.send(()).unwrap()).unwrap();
        assert_eq!(cuda::fill(device, 0, 1, stream), Err(700));
        drop(gate);
        assert_eq!(
            [
                cuda::synchronize(stream),
                cuda::synchronize_context(),
                cuda::free(device)
            ],
            [Err(700); 3]
        );
        assert!(receiver.recv_timeout(Duration::from_millis(100)).is_err());
    });
}

#[test]
fn calls_from_a_late_exit_handler_give_4() {
    extern "C" fn late() {
        println!("at exit: {:?}", cuda::device_count());
    }
    let body = || {
        // SAFETY: the handler is an ordinary function. It is registered first, so it runs last.
        unsafe { libc::atexit(late) };
        cuda::init(0).unwrap();
    };
    run_and_check([Profile::Discrete], body, |outcome| {
        assert!(outcome.output.contains("at exit: Err(4)"), "{outcome:?}")
    });
}

#[test]
fn any_symbol_can_be_missing() {
    expect_on(
        discrete()
            .without_symbol("cuMemHostRegister")
            .without_symbol("cuDeviceGetUuid_v2"),
        &[],
        || {
            assert_eq!(
                ["cuMemHostRegister_v2", "cuDeviceGetUuid_v2"].map(cuda::symbol),
                [Err(MISSING); 2]
            );
            assert_eq!(
                cuda::find(c"cuMemHostRegister", 13000),
                Ok(std::ptr::null())
            );
            assert_eq!(
                cuda::find(c"cuDeviceGetUuid", 13000).unwrap(),
                cuda::symbol("cuDeviceGetUuid").unwrap()
            );
        },
    );
}

#[test]
fn a_mistyped_setting_ends_the_process() {
    let machines = [
        discrete().fault("cuMemAloc", 2),
        discrete().env("CUDA_SIM_PROFILE", "orion"),
    ];
    run_and_check(
        machines,
        || _ = cuda::init(0),
        |outcome| {
            assert!(
                !outcome.status.success() && outcome.output.contains("cannot understand CUDA_SIM_"),
                "{outcome:?}"
            );
        },
    );
}
