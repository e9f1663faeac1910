//! Sums batches on the GPU with a cudarc kernel, while the loader uploads the next ones.

use cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use pinlane::{Device, Stream};
use pinlane_loader::{BatchMut, Context, Dataset, DatasetResult, Loader};

const KERNEL: &str = r#"
extern "C" __global__ void add_up(const unsigned *values, unsigned count, unsigned *total) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < count) atomicAdd(total, values[i]);
}
"#;

#[derive(Clone)]
struct Numbers;

impl Dataset for Numbers {
    fn len(&self) -> usize {
        10_000
    }

    fn fill(&mut self, indices: &[usize], batch: &mut BatchMut, _: &mut Context) -> DatasetResult {
        let values = batch.tensor::<u32>("value", [indices.len()])?;
        for (value, &index) in values.iter_mut().zip(indices) {
            *value = index as u32;
        }
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = CudaContext::new(0)?;
    let stream = context.new_stream()?;
    let module = context.load_module(cudarc::nvrtc::compile_ptx(KERNEL)?)?;
    let add_up = module.load_function("add_up")?;
    let mut total = stream.alloc_zeros::<u32>(1)?;

    let mut loader = Loader::builder()
        .batch_size(256)
        .device(Device::cuda(0))
        .threads(2, Numbers)?;
    // SAFETY: the stream was made before the loader, and so is dropped after it.
    loader.set_stream(unsafe { Stream::from_cudarc(&stream) });

    for batch in loader.epoch(0) {
        let batch = batch?;
        let tensor = batch.tensor("value")?;
        let (values, count) = (
            tensor.cudarc_view::<u32>(&stream)?,
            tensor.shape()[0] as u32,
        );
        let mut launch = stream.launch_builder(&add_up);
        launch.arg(&values).arg(&count).arg(&mut total);
        // SAFETY: the arguments are those of the kernel, which stays within `count`.
        unsafe { launch.launch(LaunchConfig::for_num_elems(count)) }?;
        // The batch is dropped here. Its memory is reused only after the kernel has run.
    }
    println!("the sum is {}", stream.clone_dtoh(&total)?[0]);
    Ok(())
}
