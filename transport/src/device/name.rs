//! Device strings.

use std::{fmt, str::FromStr};

use crate::error::{Error, Result, bail};

const MAX_KIND_LEN: usize = 20;

/// Where a tensor lies: `cpu`, `cuda:N`, or `<backend>:N` for a [`Backend`](crate::Backend).
///
/// ```
/// use pinlane::Device;
///
/// assert_eq!("cuda".parse::<Device>()?, Device::cuda(0));
/// assert_eq!("hpu:2".parse::<Device>()?.kind(), "hpu");
/// # Ok::<(), pinlane::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Device {
    /// ASCII, padded with zeros.
    kind: [u8; MAX_KIND_LEN],
    index: u32,
}

impl Device {
    /// The host.
    pub const CPU: Self = Self::of_kind("cpu", 0);

    /// The CUDA device that this process knows by that number.
    pub const fn cuda(index: u32) -> Self {
        Self::of_kind("cuda", index)
    }

    const fn of_kind(name: &str, index: u32) -> Self {
        let mut kind = [0; MAX_KIND_LEN];
        let (used, _) = kind.split_at_mut(name.len());
        used.copy_from_slice(name.as_bytes());
        Self { kind, index }
    }

    /// The part before the colon, which chooses the back end.
    pub fn kind(&self) -> &str {
        let name = str::from_utf8(&self.kind).unwrap_or_default();
        name.trim_end_matches('\0')
    }

    /// The number after the colon, or 0.
    pub fn index(&self) -> u32 {
        self.index
    }

    /// Whether this is the host.
    pub fn is_cpu(&self) -> bool {
        self.kind == Self::CPU.kind
    }

    /// Whether this is a CUDA device.
    pub fn is_cuda(&self) -> bool {
        self.kind == const { Self::cuda(0).kind }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let (kind, digits) = text.split_once(':').unwrap_or((text, "0"));
        let is_word = kind.len() <= MAX_KIND_LEN
            && kind.starts_with(|c: char| c.is_ascii_lowercase())
            && kind
                .chars()
                .all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_'));
        match digits.parse() {
            Ok(index) if is_word && !digits.starts_with('+') && (kind != "cpu" || index == 0) => {
                Ok(Self::of_kind(kind, index))
            }
            _ => bail!(
                InvalidInput,
                "{text:?} is not a device: write cpu, cuda, cuda:N or <backend>:N, \
                 where <backend> is a lower-case word of at most {MAX_KIND_LEN} characters"
            ),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_cpu() {
            f.pad("cpu")
        } else {
            f.pad(&format!("{}:{}", self.kind(), self.index))
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl serde::Serialize for Device {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_prints_as_it_parses() {
        for text in [
            "cpu",
            "cuda:0",
            "cuda:17",
            "my_npu2:3",
            "a2345678901234567890:1",
        ] {
            assert_eq!(text.parse::<Device>().unwrap().to_string(), text);
        }
        assert!("cpu:0".parse::<Device>().unwrap().is_cpu());
        assert!(!"cudax:0".parse::<Device>().unwrap().is_cuda());
    }

    #[test]
    fn a_malformed_device_is_named_in_the_error() {
        let long = "a23456789012345678901";
        for text in [
            "", "cuda:", ":0", "cuda:-1", "cuda:+1", "CUDA", "cpu:1", "0", "é:1", long,
        ] {
            let error = text.parse::<Device>().unwrap_err().to_string();
            assert!(error.starts_with(&format!("{text:?}")), "{error}");
        }
    }
}
