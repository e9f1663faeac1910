//! What is known about one device.

use super::{Device, Platform};

/// Compute capabilities that only Tegra modules have, from the first Nano to Thor.
const TEGRA: [(i32, i32); 6] = [(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)];

/// One device in a [`Probe`](crate::Probe). `None` means that the fact is not known.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// Its name in this process.
    pub device: Device,
    /// The product name.
    pub name: Option<String>,
    /// Its name in every process, as `nvidia-smi` prints it.
    pub uuid: Option<String>,
    /// Bytes of device memory.
    pub memory: Option<u64>,
    /// Whether it shares its memory with the host.
    pub integrated: Option<bool>,
    /// Whether the driver can pin an arena.
    pub registration: Option<bool>,
    /// Whether kernels can read a pinned arena in place, as the route `mapped` needs.
    pub mapping: Option<bool>,
    /// Whether a worker may be lent device memory. Each lane still has to prove it.
    pub ipc: Option<bool>,
    /// What rules IPC out, if anything does.
    pub ipc_obstacle: Option<String>,
    /// Whether the driver has a fence that covers a whole context (12.5 and later).
    pub context_fence: Option<bool>,
}

/// The driver's answers about a device.
#[derive(Clone, Copy, Debug)]
pub(super) struct Attributes {
    pub integrated: bool,
    pub registration: bool,
    pub mapping: bool,
    pub unified_addressing: bool,
    /// Whether several processes may have a context on it.
    pub shareable: bool,
    pub capability: (i32, i32),
    pub context_fence: bool,
}

impl Attributes {
    /// The GPU decides what is a Jetson. A container can hide the files that mark one, and a Grace
    /// server may show them although its GPU is discrete.
    pub fn refine(&self, platform: Platform) -> Platform {
        let is_tegra = self.integrated && TEGRA.contains(&self.capability);
        match platform {
            Platform::Linux if is_tegra => Platform::Jetson,
            Platform::Jetson if !self.integrated => Platform::Linux,
            other => other,
        }
    }

    fn ipc_obstacle(&self) -> Option<&'static str> {
        if self.integrated {
            Some("the GPU is integrated, and shares its memory with the host")
        } else if !self.unified_addressing {
            Some("the GPU lacks unified addressing")
        } else if !self.shareable {
            Some("the GPU's compute mode does not allow a context in each process")
        } else {
            None
        }
    }
}

impl DeviceInfo {
    /// What the platform alone says about a device.
    pub(super) fn unsettled(index: u32, platform: Platform) -> Self {
        let obstacle = match platform {
            Platform::Linux => None,
            Platform::Jetson => Some("a Jetson's GPU is integrated, and most have no memory IPC"),
            Platform::Wsl => Some("CUDA IPC on WSL can report success and deliver zeros"),
            Platform::Windows => Some("CUDA IPC on Windows is slow, and can deliver zeros"),
            Platform::MacOs | Platform::Other => Some("this system has no CUDA IPC"),
        };
        Self {
            device: Device::cuda(index),
            name: None,
            uuid: None,
            memory: None,
            integrated: None,
            registration: None,
            mapping: None,
            ipc: obstacle.map(|_| false),
            ipc_obstacle: obstacle.map(String::from),
            context_fence: None,
        }
    }

    pub(super) fn settled(index: u32, platform: Platform, attributes: &Attributes) -> Self {
        let mut info = Self::unsettled(index, attributes.refine(platform));
        let own_obstacle = attributes.ipc_obstacle().map(String::from);
        info.ipc_obstacle = info.ipc_obstacle.or(own_obstacle);
        info.ipc = Some(info.ipc_obstacle.is_none());
        info.integrated = Some(attributes.integrated);
        info.registration = Some(attributes.registration);
        info.mapping = Some(attributes.registration && attributes.mapping);
        info.context_fence = Some(attributes.context_fence);
        info
    }
}
