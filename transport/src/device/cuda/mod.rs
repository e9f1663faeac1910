//! All calls into NVIDIA's libraries, which are loaded at run time.

mod context;
mod driver;
mod event;
mod library;
mod nvml;
mod runtime;
mod visible;

use super::runtime::{Runtime, Survey, Vendor};
use super::{DeviceInfo, Platform};
use crate::error::{Result, bail};
use driver::{Driver, format_uuid};
use runtime::CudaRuntime;

pub(super) struct Cuda;

impl Vendor for Cuda {
    fn kind(&self) -> &'static str {
        "cuda"
    }

    fn version(&self) -> Option<String> {
        Driver::load().ok().map(Driver::version)
    }

    fn survey(&self, platform: Platform) -> Survey {
        if let Err(error) = Driver::load() {
            return Survey::Absent(error.to_string());
        }
        let variable = std::env::var_os("CUDA_VISIBLE_DEVICES");
        let filter = variable.as_ref().map(|value| value.to_string_lossy());
        let filter = filter.as_deref();
        let hidden = || {
            format!(
                "CUDA_VISIBLE_DEVICES={:?} selects no device",
                filter.unwrap_or("")
            )
        };
        if filter.is_some_and(visible::hides_everything) {
            return Survey::Absent(hidden());
        }
        let cards = match nvml::cards() {
            Ok(cards) => cards,
            // A Jetson has one GPU, and most have no NVML.
            Err(_) if platform == Platform::Jetson => vec![nvml::Card::default()],
            Err(reason) => return Survey::Unknown(reason),
        };
        if cards.is_empty() {
            return Survey::Absent("the CUDA driver has no device".into());
        }
        let Some(chosen) = visible::select(&cards, filter) else {
            return Survey::Unknown(
                "NVML cannot tell which devices or MIG instances are visible".into(),
            );
        };
        if chosen.is_empty() {
            return Survey::Absent(hidden());
        }
        let describe = |(index, card): (u32, usize)| DeviceInfo {
            name: cards[card].name.clone(),
            uuid: cards[card].uuid.clone(),
            ..DeviceInfo::unsettled(index, platform)
        };
        Survey::Devices((0..).zip(chosen).map(describe).collect())
    }

    fn survey_with_driver(&self, platform: &mut Platform) -> Result<Vec<DeviceInfo>> {
        let driver = Driver::initialised()?;
        // Routes are reported for the first device, so that one has the last word on the platform.
        let indices = (0..driver.device_count()?).rev();
        let described = indices.map(|index| driver.describe(index, platform));
        let mut devices = described.collect::<Result<Vec<_>>>()?;
        devices.reverse();
        Ok(devices)
    }

    fn index_of(&self, uuid: &[u8; 16]) -> Result<u32> {
        let driver = Driver::initialised()?;
        for index in 0..driver.device_count()? {
            if driver.uuid(driver.device(index)?)? == *uuid {
                return Ok(index);
            }
        }
        bail!(
            NotFound,
            "this process does not see the device {}",
            format_uuid(uuid)
        )
    }

    fn open(&self, index: u32) -> Result<Box<dyn Runtime>> {
        let driver = Driver::initialised()?;
        let count = driver.device_count()?;
        if index >= count {
            bail!(
                NotFound,
                "there is no cuda:{index}: this process sees {count} CUDA device(s)"
            );
        }
        match CudaRuntime::open(driver, index, count) {
            Ok(runtime) => Ok(Box::new(runtime)),
            Err(error) => Err(error.context(format_args!("opening cuda:{index}"))),
        }
    }
}
