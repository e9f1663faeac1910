//! The simulator's ABI, checked by clients that were written against the real driver.

use std::env;
use std::process::Command;

use cudarc::driver::{CudaContext, sys};
use sim_harness::{Profile, Simulator, current_profile, run};

#[test]
fn cudarc_moves_values_on_every_profile_that_it_supports() {
    // cudarc needs CUDA 11.4.
    run(Profile::usable().filter(|&it| it != Profile::Nano), || {
        let facts = current_profile().unwrap().facts();
        let context = CudaContext::new(0).unwrap();
        assert_eq!(
            context.name().unwrap(),
            format!("Simulated GPU ({})", facts.name)
        );
        assert_eq!(context.compute_capability().unwrap(), facts.capability);

        let (first, second) = (context.new_stream().unwrap(), context.default_stream());
        let values: Vec<f32> = (0..1000).map(|index| index as f32 / 3.0).collect();
        let uploaded = first.clone_htod(&values).unwrap();
        let mut padded = second.alloc_zeros::<f32>(1002).unwrap();
        second
            .memcpy_dtod(&uploaded, &mut padded.slice_mut(1..1001))
            .unwrap();
        assert_eq!(
            first.clone_dtoh(&padded).unwrap(),
            [&[0.0], &values[..], &[0.0]].concat()
        );

        // SAFETY: the copy fills the buffer before it is read.
        let mut pinned = unsafe { context.alloc_pinned::<f32>(1000) }.unwrap();
        second.memcpy_dtoh(&uploaded, &mut pinned).unwrap();
        assert_eq!(pinned.as_slice().unwrap(), values);
        context.synchronize().unwrap();
    });
}

#[test]
fn cudarc_copies_between_two_devices() {
    run([Profile::TwoGpus], || {
        let [first, second] =
            [0, 1].map(|ordinal| CudaContext::new(ordinal).unwrap().new_stream().unwrap());
        let source = first.clone_htod(&[1_u64, 2, 3]).unwrap();
        let copy = second.clone_dtod(&source).unwrap();
        assert_eq!(second.clone_dtoh(&copy).unwrap(), [1, 2, 3]);
    });
}

#[test]
fn cudarc_reports_a_missing_device_by_name() {
    run([Profile::NoDevice], || {
        let error = CudaContext::new(0).unwrap_err();
        assert_eq!(error.0, sys::CUresult::CUDA_ERROR_NO_DEVICE);
        assert_eq!(error.error_name().unwrap(), c"CUDA_ERROR_NO_DEVICE");
    });
}

#[test]
fn the_official_python_bindings_move_values() {
    let python = env::var_os("PYTHON").unwrap_or_else(|| "python3".into());
    let found = Command::new(&python)
        .args(["-c", "import cuda.bindings.driver"])
        .output();
    if !found.is_ok_and(|output| output.status.success()) {
        return eprintln!("skipped: set PYTHON to an interpreter that has cuda-bindings");
    }
    let machine = Simulator::new(Profile::Discrete);
    let mut command = Command::new(python);
    assert!(
        machine
            .apply(command.args(["-c", include_str!("bindings.py")]))
            .status()
            .unwrap()
            .success()
    );
    assert_eq!(machine.report().calls("cuCtxRecordEvent"), 1);
    machine.report().assert_clean();
}
