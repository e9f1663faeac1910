//! Back ends written outside the crate.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use pinlane::{
    Backend, Capabilities, Error, ErrorKind, Fence, HostRegion, ReceiverOptions, Result, Route,
};
use sim_harness::cuda::{self, Host};
use sim_harness::{Process, Profile};

use crate::fences::{copy_late_and_drop, user_on};
use crate::support::sample::tensors_of;
use crate::support::worker::{Job, Made};
use crate::support::{Channel, MIB, pinning, simulate, simulate_and_check};

/// An accelerator with three devices, of which the last cannot pin.
#[derive(Default)]
struct Npu {
    registered: Mutex<Vec<HostRegion>>,
    busy: Arc<AtomicBool>,
}

struct Idle(Arc<AtomicBool>);

impl Fence for Idle {
    fn has_passed(&self) -> Result<bool> {
        Ok(!self.0.load(SeqCst))
    }

    fn wait(&self) -> Result<()> {
        self.0.store(false, SeqCst);
        Ok(())
    }
}

impl Backend for Npu {
    fn name(&self) -> &str {
        "npu"
    }

    fn probe(&self, index: u32) -> Result<Capabilities> {
        match index {
            0 | 1 => Ok(Capabilities::new(true, "the npu maps host memory")),
            2 => Ok(Capabilities::new(false, "this npu has no IOMMU")),
            _ => Err(Error::new(ErrorKind::NotFound, "no such npu")),
        }
    }

    fn register(&self, index: u32, region: HostRegion) -> Result<()> {
        assert_eq!(index, 1);
        let mut registered = self.registered.lock().unwrap();
        assert!(!registered.contains(&region));
        registered.push(region);
        Ok(())
    }

    fn unregister(&self, _: u32, region: HostRegion) -> Result<()> {
        assert!(!self.busy.load(SeqCst), "the device was not drained");
        // SAFETY: the region is mapped until this call returns.
        unsafe { region.as_ptr().read_volatile() };
        self.registered
            .lock()
            .unwrap()
            .retain(|other| *other != region);
        Ok(())
    }

    fn fence(&self, _: u32) -> Result<Box<dyn Fence>> {
        Ok(Box::new(Idle(self.busy.clone())))
    }
}

fn pinning_on(device: &str, backend: Arc<dyn Backend>) -> ReceiverOptions {
    pinning()
        .backend(backend)
        .pin_device(device.parse().unwrap())
}

#[test]
fn another_accelerator_pins_and_fences_through_its_own_calls() {
    simulate([Profile::Discrete], || {
        let npu = Arc::new(Npu::default());
        npu.busy.store(true, SeqCst);
        let mut channel = Channel::bind(pinning_on("npu:1", npu.clone()));
        let mut images = Vec::new();
        channel.run(&Job::new(Made::OnHost, 12, MIB), |batch| {
            assert_eq!(batch.route(), Route::Pinned);
            for tensor in tensors_of(&batch)
                .into_iter()
                .filter(|tensor| !tensor.as_ptr().is_null())
            {
                let inside = |region: &HostRegion| {
                    (region.as_ptr()..region.as_ptr().wrapping_add(region.len()))
                        .contains(&tensor.as_ptr())
                };
                assert!(tensor.is_pinned() && npu.registered.lock().unwrap().iter().any(inside));
            }
            let image = batch.tensor("image").unwrap().as_ptr();
            assert!(
                !images.contains(&image),
                "a block was reused while the device was busy"
            );
            images.push(image);
        });
        assert!(
            channel
                .receiver
                .route_reason()
                .contains("the npu maps host memory")
        );
        drop(channel);
        assert_eq!(*npu.registered.lock().unwrap(), []);
        assert_eq!(Process::current().driver_calls(), 0);
    });
}

#[test]
fn a_back_end_that_cannot_pin_gives_its_reason() {
    simulate([Profile::Discrete], || {
        let npu = Arc::new(Npu::default());
        let mut channel = Channel::bind(pinning_on("npu:2", npu.clone()));
        channel.run(&Job::new(Made::OnHost, 2, MIB), |batch| {
            assert_eq!(batch.route(), Route::Shared)
        });
        assert!(channel.receiver.route_reason().contains("no IOMMU"));

        let upload = ReceiverOptions::new()
            .backend(npu.clone())
            .device("npu:0".parse().unwrap());
        for (options, cause) in [
            (
                pinning_on("npu:3", npu.clone()).route(Route::Pinned),
                "no such npu",
            ),
            (pinning_on("tpu:0", npu.clone()), "tpu"),
            (upload, "npu:0"),
        ] {
            let error = Channel::try_bind(options).err().unwrap();
            assert!(error.to_string().contains(cause), "{error}");
        }
    });
}

#[test]
fn a_pin_device_without_pinning_pins_nothing_and_says_so() {
    simulate([Profile::Discrete], || {
        let mut channel = Channel::bind(ReceiverOptions::new().pin_device(crate::support::GPU));
        channel.run(&Job::new(Made::OnHost, 1, MIB), |batch| {
            assert_eq!(batch.route(), Route::Shared)
        });
        assert!(channel.receiver.route_reason().contains("pinning is off"));
        assert_eq!(Process::current().driver_calls(), 0);
    });
}

/// CUDA with the release fence removed.
struct Unfenced(cuda::Context);

impl Unfenced {
    fn call(&self, region: HostRegion, call: impl FnOnce(Host) -> cuda::Result) -> Result<()> {
        cuda::push(self.0).unwrap();
        // SAFETY: the region is mapped while it is registered.
        call(unsafe { Host::from_raw(region.as_ptr(), region.len()) }).unwrap();
        cuda::pop().unwrap();
        Ok(())
    }
}

impl Backend for Unfenced {
    fn name(&self) -> &str {
        "unfenced"
    }

    fn probe(&self, _: u32) -> Result<Capabilities> {
        Ok(Capabilities::new(true, "it registers as CUDA does"))
    }

    fn register(&self, _: u32, region: HostRegion) -> Result<()> {
        self.call(region, |host| host.register(1))
    }

    fn unregister(&self, _: u32, region: HostRegion) -> Result<()> {
        self.call(region, Host::unregister)
    }

    fn fence(&self, _: u32) -> Result<Box<dyn Fence>> {
        Ok(Box::new(Idle(Arc::default())))
    }
}

#[test]
fn the_late_copy_test_fails_without_the_release_fence() {
    let body = || {
        let user = user_on(0);
        let mut channel = Channel::bind(pinning_on("unfenced", Arc::new(Unfenced(user.context))));
        copy_late_and_drop(&mut channel, &user, Made::OnHost, |_| {});
    };
    simulate_and_check([Profile::Discrete], body, |outcome| {
        assert!(
            outcome.output.contains("read wrong bytes"),
            "{}",
            outcome.output
        );
        assert!(outcome.report.has_violation("source-changed"));
    });
}
