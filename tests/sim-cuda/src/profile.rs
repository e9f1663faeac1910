//! The machines that can be simulated. The harness compiles this file too.

/// A simulated machine, chosen by `CUDA_SIM_PROFILE`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Profile {
    /// One discrete GPU on Linux, where everything works.
    Discrete,
    /// Two discrete GPUs on Linux.
    TwoGpus,
    /// A discrete GPU under driver 11.4, which has no `cuCtxRecordEvent`.
    OldDriver,
    /// Jetson Xavier under JetPack 5: driver 11.4, and no IPC.
    Xavier,
    /// Jetson Orin: shares events, but not memory.
    Orin,
    /// Jetson Thor: integrated, with IPC.
    Thor,
    /// The first Jetson Nano: driver 10.2, no registration and no IPC.
    Nano,
    /// WSL2: a small pin budget, and opening a handle fails.
    Wsl,
    /// WSL2 where opening a handle succeeds and gives zeros.
    WslZeros,
    /// Windows under WDDM, where opening a handle succeeds and gives zeros.
    Windows,
    /// One GPU split into two MIG instances, of which a process sees one.
    Mig,
    /// A discrete GPU that admits one process.
    Exclusive,
    /// A discrete GPU that admits no process.
    Prohibited,
    /// The toolkit's stub library.
    Stub,
    /// A driver with no device.
    NoDevice,
}

/// What `cuIpcOpenMemHandle` does in another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MemoryIpc {
    /// It maps the exporter's memory.
    Works,
    /// It returns this code.
    Fails(i32),
    /// It succeeds, and maps unrelated zeroed memory.
    Zeros,
}

/// What a profile's driver reports and permits.
#[derive(Clone, Copy, Debug)]
pub struct Facts {
    /// The value of `CUDA_SIM_PROFILE`.
    pub name: &'static str,
    /// The result of `cuInit`.
    pub init_code: i32,
    /// The result of `cuDriverGetVersion`.
    pub driver_version: i32,
    /// GPUs, or MIG instances.
    pub devices: usize,
    /// Major and minor compute capability.
    pub capability: (i32, i32),
    /// Whether the GPU shares the host's memory.
    pub integrated: bool,
    /// Whether the devices are MIG instances of one GPU.
    pub mig: bool,
    /// 0 default, 2 prohibited, 3 exclusive process.
    pub compute_mode: i32,
    /// Whether `cuMemHostRegister` is supported.
    pub can_register: bool,
    /// Whether kernels see registered memory at another address than the host does.
    pub moves_mapped: bool,
    /// Bytes that one process may have registered.
    pub pin_budget: usize,
    /// What opening a memory handle does.
    pub memory_ipc: MemoryIpc,
    /// Whether events can be shared between processes.
    pub event_ipc: bool,
    /// Whether NVML is installed.
    pub nvml: bool,
    /// Whether `libdxcore.so` is installed, which gives WSL away.
    pub dxcore: bool,
}

const DISCRETE: Facts = Facts {
    name: "discrete",
    init_code: 0,
    driver_version: 13000,
    devices: 1,
    capability: (9, 0),
    integrated: false,
    mig: false,
    compute_mode: 0,
    can_register: true,
    moves_mapped: false,
    pin_budget: usize::MAX,
    memory_ipc: MemoryIpc::Works,
    event_ipc: true,
    nvml: true,
    dxcore: false,
};

const TEGRA: Facts = Facts {
    integrated: true,
    nvml: false,
    ..DISCRETE
};
const WSL: Facts = Facts {
    driver_version: 12080,
    pin_budget: 32 << 20,
    dxcore: true,
    ..DISCRETE
};

impl Profile {
    /// Every profile.
    pub const ALL: [Self; 15] = [
        Self::Discrete,
        Self::TwoGpus,
        Self::OldDriver,
        Self::Xavier,
        Self::Orin,
        Self::Thor,
        Self::Nano,
        Self::Wsl,
        Self::WslZeros,
        Self::Windows,
        Self::Mig,
        Self::Exclusive,
        Self::Prohibited,
        Self::Stub,
        Self::NoDevice,
    ];

    /// The profiles on which any number of processes can use a device.
    pub fn usable() -> impl Iterator<Item = Self> {
        Self::ALL
            .into_iter()
            .filter(|profile| profile.facts().init_code == 0 && profile.facts().compute_mode == 0)
    }

    /// The profile with this value of `CUDA_SIM_PROFILE`.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|profile| profile.facts().name == name)
    }

    /// The exports that this profile's driver is too old to have. `exports` is the library's own
    /// list, made of `NAME@VERSION,` items.
    pub fn missing_symbols(self, exports: &str) -> impl Iterator<Item = &str> {
        let is_newer = move |since: &str| {
            since
                .parse()
                .is_ok_and(|it: i32| it > self.facts().driver_version)
        };
        let items = exports.split(',').filter_map(|item| item.split_once('@'));
        items.filter_map(move |(name, since)| is_newer(since).then_some(name))
    }

    /// What the driver reports and permits.
    #[rustfmt::skip]
    pub const fn facts(self) -> Facts {
        use MemoryIpc::{Fails, Zeros};
        match self {
            Self::Discrete => DISCRETE,
            Self::TwoGpus => Facts { name: "two-gpus", devices: 2, ..DISCRETE },
            Self::OldDriver => Facts { name: "driver-11.4", driver_version: 11040, capability: (8, 0), ..DISCRETE },
            Self::Xavier => Facts {
                name: "xavier", driver_version: 11040, capability: (7, 2),
                moves_mapped: true, memory_ipc: Fails(801), event_ipc: false, ..TEGRA
            },
            Self::Orin => Facts { name: "orin", driver_version: 12060, capability: (8, 7), memory_ipc: Fails(1), ..TEGRA },
            Self::Thor => Facts { name: "thor", capability: (11, 0), nvml: true, ..TEGRA },
            Self::Nano => Facts {
                name: "nano", driver_version: 10020, capability: (5, 3),
                can_register: false, memory_ipc: Fails(801), event_ipc: false, ..TEGRA
            },
            Self::Wsl => Facts { name: "wsl", memory_ipc: Fails(400), ..WSL },
            Self::WslZeros => Facts { name: "wsl-zeros", memory_ipc: Zeros, ..WSL },
            Self::Windows => Facts { name: "windows", driver_version: 12080, memory_ipc: Zeros, ..DISCRETE },
            Self::Mig => Facts { name: "mig", devices: 2, mig: true, ..DISCRETE },
            Self::Exclusive => Facts { name: "exclusive", compute_mode: 3, ..DISCRETE },
            Self::Prohibited => Facts { name: "prohibited", compute_mode: 2, ..DISCRETE },
            Self::Stub => Facts { name: "stub", init_code: 34, devices: 0, nvml: false, ..DISCRETE },
            Self::NoDevice => Facts { name: "no-device", init_code: 100, devices: 0, ..DISCRETE },
        }
    }
}

impl Facts {
    /// Physical GPUs, which is what NVML counts.
    pub fn gpus(&self) -> usize {
        if self.mig { 1 } else { self.devices }
    }

    /// The UUID of a GPU or MIG instance, by its place in the machine.
    pub fn uuid(&self, device: usize) -> [u8; 16] {
        let mut uuid = *b"\0simulated-gpu\0\0";
        uuid[0] = if self.mig { 0xb0 } else { 0xa0 } + device as u8;
        uuid
    }

    /// The same UUID as `CUDA_VISIBLE_DEVICES` spells it: `GPU-...` or `MIG-...`.
    pub fn uuid_text(&self, device: usize) -> String {
        let mut text = String::from(if self.mig { "MIG" } else { "GPU" });
        for (index, byte) in self.uuid(device).into_iter().enumerate() {
            let dash = if matches!(index, 0 | 4 | 6 | 8 | 10) {
                "-"
            } else {
                ""
            };
            text += &format!("{dash}{byte:02x}");
        }
        text
    }
}

/// An entry point's name without its version suffix.
pub fn base_name(symbol: &str) -> &str {
    symbol.strip_suffix("_v2").unwrap_or(symbol)
}
