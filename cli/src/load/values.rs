//! Option values that need more than a number.

use std::str::FromStr;

use pinlane::{Device, Probe, Result, Route};
use pinlane_loader::Shard;

/// The value of `--device`.
#[derive(Clone)]
pub(super) enum DeviceChoice {
    Auto,
    Named(Device),
}

impl FromStr for DeviceChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse::<Device>() {
            _ if text == "auto" => Ok(Self::Auto),
            Ok(device) if device.is_cpu() || device.is_cuda() => Ok(Self::Named(device)),
            _ => Err("expected auto, cpu or cuda:N".into()),
        }
    }
}

impl DeviceChoice {
    /// The device, and the reason if `auto` has found none.
    pub fn settle(&self, is_distributed: bool) -> Result<(Device, Option<String>)> {
        if let Self::Named(device) = self {
            return Ok((device.clone(), None));
        }
        let probe = Probe::with_driver();
        if probe.devices.is_empty() || probe.route == Route::Shared {
            return Ok((Device::CPU, Some(probe.reason)));
        }
        let local_rank = match is_distributed {
            true => Shard::local_rank_from_env()?.unwrap_or(0),
            false => 0,
        };
        let index = local_rank % probe.devices.len();
        Ok((Device::cuda(index as u32), None))
    }
}

/// A count of bytes such as `4096`, `512M` or `2GiB`.
pub(super) fn parse_size(text: &str) -> Result<usize, String> {
    let digits = text.trim_end_matches(char::is_alphabetic);
    let unit = match text[digits.len()..].to_ascii_lowercase().as_str() {
        "" | "b" => Some(1),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        "kb" => Some(1_000),
        "mb" => Some(1_000_000),
        "gb" => Some(1_000_000_000),
        _ => None,
    };
    let bytes = unit.and_then(|unit| digits.parse::<usize>().ok()?.checked_mul(unit));
    let expected = "expected a positive whole number of bytes, or one with a unit: 512M, 2GiB, 2GB";
    bytes.filter(|&bytes| bytes > 0).ok_or(expected.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_and_decimal_units() {
        let sizes = ["7", "3k", "2MiB", "2MB", "1G"].map(|text| parse_size(text).unwrap());
        assert_eq!(sizes, [7, 3 << 10, 2 << 20, 2_000_000, 1 << 30]);
        for wrong in ["", "0", "M", "-1", "1.5G", "1X", "1é", "99999999999999G"] {
            assert!(parse_size(wrong).is_err(), "{wrong}");
        }
    }
}
