//! Which kind of machine this is, told without the driver.

use std::{fmt, fs, path::Path};

/// The kind of machine, as far as it bears on routes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Platform {
    /// Linux, other than the two kinds below.
    Linux,
    /// Linux on an NVIDIA Tegra module.
    Jetson,
    /// Linux inside Windows.
    Wsl,
    /// Windows.
    Windows,
    /// macOS.
    MacOs,
    /// Any other system.
    Other,
}

/// The driver's own file name. Plain `libcuda.so` may be the toolkit's stub.
pub(super) const CUDA_LIBRARY: &str = if cfg!(windows) {
    "nvcuda.dll"
} else {
    "libcuda.so.1"
};
pub(super) const NVML_LIBRARY: &str = if cfg!(windows) {
    "nvml.dll"
} else {
    "libnvidia-ml.so.1"
};

impl Platform {
    /// The lower-case name.
    pub fn name(self) -> &'static str {
        match self {
            Self::Linux => "linux",
            Self::Jetson => "jetson",
            Self::Wsl => "wsl",
            Self::Windows => "windows",
            Self::MacOs => "macos",
            Self::Other => "other",
        }
    }

    pub(super) fn detect() -> Self {
        match std::env::consts::OS {
            "linux" => match Self::of_linux_at(Path::new("/")) {
                Self::Linux if has_directx_core() => Self::Wsl,
                platform => platform,
            },
            "windows" => Self::Windows,
            "macos" => Self::MacOs,
            _ => Self::Other,
        }
    }

    fn of_linux_at(root: &Path) -> Self {
        let exists = |path| root.join(path).exists();
        let text = |path| {
            let bytes = fs::read(root.join(path)).unwrap_or_default();
            String::from_utf8_lossy(&bytes).to_lowercase()
        };
        let compatible = text("proc/device-tree/compatible");
        let is_tegra = text("sys/devices/soc0/family").starts_with("tegra")
            || compatible.contains("nvidia,tegra");
        // Tegra241 is Grace, a server processor whose GPU is discrete.
        if exists("etc/nv_tegra_release") || (is_tegra && !compatible.contains("nvidia,tegra241")) {
            Self::Jetson
        } else if exists("dev/dxg")
            || exists("usr/lib/wsl/lib")
            || text("proc/sys/kernel/osrelease").contains("microsoft")
        {
            Self::Wsl
        } else {
            Self::Linux
        }
    }
}

/// WSL's driver needs this library, so a container with a GPU has it even if it hides the files.
fn has_directx_core() -> bool {
    // SAFETY: a system library, whose initialisers ask nothing of the caller; it is never unloaded.
    unsafe { libloading::Library::new("libdxcore.so") }
        .map(std::mem::forget)
        .is_ok()
}

impl fmt::Display for Platform {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_tell_jetson_and_wsl_from_plain_linux() {
        let root = std::env::temp_dir().join(format!("pinlane-platform-{}", std::process::id()));
        for (path, content, expected) in [
            ("etc/nv_tegra_release", "# R35", Platform::Jetson),
            ("sys/devices/soc0/family", "Tegra\n", Platform::Jetson),
            ("sys/devices/soc0/family", "Snapdragon\n", Platform::Linux),
            (
                "proc/device-tree/compatible",
                "nvidia,p3737\0nvidia,tegra234\0",
                Platform::Jetson,
            ),
            (
                "proc/sys/kernel/osrelease",
                "5.15.1-Microsoft-standard",
                Platform::Wsl,
            ),
            (
                "proc/sys/kernel/osrelease",
                "6.8.0-generic",
                Platform::Linux,
            ),
            (
                "proc/device-tree/compatible",
                "nvidia,tegra241\0",
                Platform::Linux,
            ),
            ("dev/dxg", "", Platform::Wsl),
        ] {
            let file = root.join(path);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, content).unwrap();
            let found = Platform::of_linux_at(&root);
            fs::remove_dir_all(&root).unwrap();
            assert_eq!(found, expected, "{path}: {content}");
        }
    }
}
