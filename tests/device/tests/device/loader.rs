//! The loader with a device.

use std::fs::File;
use std::path::Path;

use pinlane::{Layout, Route, Stream};
use pinlane_loader::{
    BatchMut, Context, Dataset, DatasetResult, Loader, LoaderBuilder, OnWorkerDeath,
};
use sim_harness::{Profile, Report};

use crate::support::sample::Sample;
use crate::support::{GPU, MIB, PATIENCE, record, simulate};

const SAMPLES: u64 = 24;

/// Each index is one whole batch.
#[derive(Clone)]
struct Samples {
    device: pinlane::Device,
    bytes: usize,
}

impl Dataset for Samples {
    fn len(&self) -> usize {
        SAMPLES as usize
    }

    fn fill(&mut self, indices: &[usize], batch: &mut BatchMut, _: &mut Context) -> DatasetResult {
        let sample = Sample {
            number: indices[0] as u64,
            bytes: self.bytes,
        };
        let value = sample.build(|layout: Layout, bytes| {
            let mut tensor = batch.reserve_on(&self.device, layout, Stream::default())?;
            tensor.write_at(0, bytes).map(|()| tensor)
        })?;
        batch.set(value);
        Ok(())
    }
}

impl Samples {
    fn on_host(bytes: usize) -> Self {
        Self {
            device: pinlane::Device::CPU,
            bytes,
        }
    }

    /// Serves if this process is a worker, and otherwise starts three that are.
    fn load_in_processes(&self, builder: LoaderBuilder) -> Loader {
        if pinlane_loader::is_worker() {
            pinlane_loader::serve(self.clone()).unwrap();
        }
        builder.command(3, test_support::this_test()).unwrap()
    }

    fn check_epoch(&self, loader: &mut Loader, epoch: u64, count: u64) {
        let mut batches = loader.epoch(epoch);
        for number in 0..count {
            let batch = batches.next().unwrap().unwrap();
            assert_eq!(batch.tensor("image").unwrap().device(), GPU);
            Sample {
                number,
                bytes: self.bytes,
            }
            .check(&batch);
        }
        assert!(count < SAMPLES || batches.next().is_none());
    }
}

fn builder() -> LoaderBuilder {
    Loader::builder()
        .batch_size(1)
        .device(GPU)
        .timeout(PATIENCE)
}

fn a_loader_uploads_in_order_and_can_be_left_in_mid_epoch() {
    let samples = Samples::on_host(MIB);
    let mut loader = samples.load_in_processes(builder());
    for (epoch, count) in (0..).zip([SAMPLES, 1, SAMPLES, 2]) {
        samples.check_epoch(&mut loader, epoch, count);
    }
    let route = pinlane::Probe::with_driver().route;
    assert_eq!(loader.stats().batches_by(route), 2 * SAMPLES + 3);
    assert!(record().is_none() || Report::current().processes().count() == 1);
}
everywhere!(
    a_loader_uploads_in_order_and_can_be_left_in_mid_epoch,
    Profile::usable()
);

fn a_loaders_workers_may_make_batches_on_the_device() {
    let samples = Samples {
        device: GPU,
        bytes: MIB,
    };
    let in_processes = samples.load_in_processes(builder());
    for mut loader in [in_processes, builder().threads(2, samples.clone()).unwrap()] {
        for (epoch, count) in (0..).zip([SAMPLES, 1, SAMPLES]) {
            samples.check_epoch(&mut loader, epoch, count);
        }
        let stats = loader.stats();
        assert_eq!(stats.batches_by(Route::Shared), 0);
    }
}
everywhere!(
    a_loaders_workers_may_make_batches_on_the_device,
    Profile::usable()
);

/// Later batches must not take the memory that the awaited one needs.
fn keeps_its_order_under_a_limit_of_two_batches(device: pinlane::Device) {
    let samples = Samples {
        device,
        bytes: 5 * MIB,
    };
    let limited = builder()
        .prefetch(4)
        .receiver_options(|options| options.device_memory_limit(14 * MIB));
    let mut loader = samples.load_in_processes(limited);
    samples.check_epoch(&mut loader, 0, SAMPLES);
}

fn uploads_keep_their_order_under_a_device_limit() {
    keeps_its_order_under_a_limit_of_two_batches(pinlane::Device::CPU);
}
everywhere!(
    uploads_keep_their_order_under_a_device_limit,
    [Profile::Discrete, Profile::Nano]
);

fn device_made_batches_keep_their_order_under_a_device_limit() {
    keeps_its_order_under_a_limit_of_two_batches(GPU);
}
everywhere!(
    device_made_batches_keep_their_order_under_a_device_limit,
    [Profile::Discrete, Profile::Orin]
);

/// Ends the first worker that reaches the middle of the epoch, with its batch still unsent.
struct Fragile(Samples);

impl Dataset for Fragile {
    fn len(&self) -> usize {
        self.0.len()
    }

    fn fill(
        &mut self,
        indices: &[usize],
        batch: &mut BatchMut,
        context: &mut Context,
    ) -> DatasetResult {
        self.0.fill(indices, batch, context)?;
        let marker = Path::new(&std::env::var("CUDA_SIM_REPORTS")?).join("a worker has died");
        if indices == [self.len() / 2] && File::create_new(marker).is_ok() {
            pinlane::internal::process::exit_now(1);
        }
        Ok(())
    }
}

#[test]
fn a_replacement_redoes_the_device_batch_of_a_worker_that_died() {
    simulate([Profile::Discrete, Profile::Orin], || {
        let samples = Samples {
            device: GPU,
            bytes: MIB,
        };
        if pinlane_loader::is_worker() {
            pinlane_loader::serve(Fragile(samples.clone())).unwrap();
        }
        let mut loader =
            samples.load_in_processes(builder().on_worker_death(OnWorkerDeath::Respawn));
        samples.check_epoch(&mut loader, 0, SAMPLES);
        assert_eq!(loader.stats().respawns, 1);
    });
}
