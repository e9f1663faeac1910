//! The state of one process's driver, and the rules that it keeps.

mod capture;
mod memory;
mod span;
mod stream;
mod work;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;

pub use capture::{Capture, CaptureMode};
pub use memory::{Allocation, Memory, Pinned, Source};
pub use span::{Location, Span};
pub use stream::{Event, Stream};
pub use work::{Action, Counters, Point};

use crate::code::{self, Result, require};
use crate::report::Report;
use crate::settings::Settings;

/// What the caller holds for a context, stream, event or graph. It points nowhere.
pub type Handle = usize;

/// Set in the device address of registered memory where that differs, so that the host faults on it.
pub const MAPPED_BIT: usize = 1 << 54;

/// A device's primary context. Devices are numbered as in the machine, except at the API's edge.
#[derive(Default)]
pub struct Context {
    pub retains: u32,
    /// Held in exclusive-process mode.
    pub claim: Option<File>,
    legacy_stream: Handle,
}

#[derive(Default)]
pub struct Thread {
    /// Devices whose contexts it has pushed.
    pub contexts: Vec<usize>,
    pub capture_mode: CaptureMode,
    pub in_host_function: bool,
    /// Its own default stream on each device.
    streams: BTreeMap<usize, Handle>,
}

pub struct Driver {
    pub settings: Settings,
    pub report: Report,
    /// The thread and the entry point that hold the lock.
    pub caller: u64,
    pub symbol: &'static str,
    pub calls: u64,
    /// The device behind each ordinal. Empty until `cuInit` succeeds.
    pub visible: Vec<usize>,
    pub init_result: Option<Result>,
    pub nvml_users: u32,
    /// A permanent error.
    pub failure: Option<i32>,
    pub has_shut_down: bool,
    pub contexts: Vec<Context>,
    pub streams: BTreeMap<Handle, Stream>,
    pub events: BTreeMap<Handle, Event>,
    pub graphs: BTreeSet<Handle>,
    /// Both by their first address.
    pub allocations: BTreeMap<usize, Allocation>,
    pub pinned: BTreeMap<usize, Pinned>,
    /// Virtual memory management: physical memory by handle, and address ranges.
    pub physical: BTreeMap<u64, (usize, std::sync::Arc<Memory>)>,
    pub reserved: BTreeMap<usize, (usize, crate::os::Pages)>,
    captures: Vec<Capture>,
    threads: BTreeMap<u64, Thread>,
    /// The bytes that each pending operation touches, by its number.
    touched: BTreeMap<u64, work::Touched>,
    last_number: u64,
}

impl Driver {
    pub fn new(settings: Settings) -> Self {
        Self {
            report: Report::new(settings.reports.as_deref()),
            caller: 0,
            symbol: "",
            calls: 0,
            visible: Vec::new(),
            init_result: None,
            nvml_users: 0,
            failure: None,
            has_shut_down: false,
            contexts: (0..settings.facts.devices)
                .map(|_| Context::default())
                .collect(),
            streams: BTreeMap::new(),
            events: BTreeMap::new(),
            graphs: BTreeSet::new(),
            allocations: BTreeMap::new(),
            pinned: BTreeMap::new(),
            physical: BTreeMap::new(),
            reserved: BTreeMap::new(),
            captures: Vec::new(),
            threads: BTreeMap::new(),
            touched: BTreeMap::new(),
            last_number: 0,
            settings,
        }
    }

    pub fn thread(&mut self) -> &mut Thread {
        self.threads.entry(self.caller).or_default()
    }

    /// Handles are never reused, so that a stale one is always noticed.
    pub fn new_handle(&mut self) -> Handle {
        0x10_0000 + 16 * self.next_number() as usize
    }

    pub fn device(&self, ordinal: i32) -> Result<usize> {
        let device = usize::try_from(ordinal)
            .ok()
            .and_then(|ordinal| self.visible.get(ordinal));
        device.copied().ok_or(code::INVALID_DEVICE)
    }

    pub fn ordinal(&self, device: usize) -> i32 {
        self.visible
            .iter()
            .position(|&other| other == device)
            .map_or(-1, |ordinal| ordinal as i32)
    }

    pub fn context_handle(device: usize) -> Handle {
        0x1000 + 16 * device
    }

    /// The device of a context that is alive. A null handle means the current one.
    pub fn context_device(&mut self, handle: Handle) -> Result<usize> {
        let device = match handle {
            0 => self.thread().contexts.last().copied(),
            _ => self
                .visible
                .iter()
                .copied()
                .find(|&device| Self::context_handle(device) == handle),
        };
        let device = device.ok_or(code::INVALID_CONTEXT)?;
        require(
            self.contexts[device].retains > 0,
            code::CONTEXT_IS_DESTROYED,
        )?;
        Ok(device)
    }

    pub fn current_device(&mut self) -> Result<usize> {
        self.context_device(0)
    }

    pub fn create_context(&mut self, device: usize) {
        self.contexts[device].legacy_stream = self.create_stream(device, true);
        self.report.add("contexts", DEVICE_NAMES[device], 1);
        self.report.add("active", DEVICE_NAMES[device], 1);
    }

    /// Takes the context's resources with it. The report goes on counting them as not released.
    pub fn destroy_context(&mut self, device: usize) {
        self.streams.retain(|_, stream| stream.device != device);
        self.events.retain(|_, event| event.device != device);
        self.captures.retain(|capture| capture.device != device);
        self.threads
            .values_mut()
            .for_each(|thread| thread.streams.retain(|&other, _| other != device));
        self.drop_memory_of(device);
        self.contexts[device] = Context::default();
        self.report.add("active", DEVICE_NAMES[device], -1);
    }

    /// Remembers `code` if it is permanent, and returns it.
    pub fn fail(&mut self, code: i32) -> i32 {
        if code::is_permanent(code) && self.failure.is_none() {
            self.failure = Some(code);
            self.report.add("process", "failed", 1);
        }
        code
    }

    /// Records a violation by the call in progress.
    pub fn violation(&mut self, kind: &'static str, message: &str) {
        self.report
            .violation(kind, &format!("{}: {message}", self.symbol));
    }

    pub fn shut_down(&mut self) {
        if !std::mem::replace(&mut self.has_shut_down, true) {
            self.symbol = "exit";
            for address in self.pinned.keys().copied().collect::<Vec<_>>() {
                self.check_still_mapped(address);
            }
            self.report.add("process", "exited", 1);
        }
    }

    fn next_number(&mut self) -> u64 {
        self.last_number += 1;
        self.last_number
    }
}

const DEVICE_NAMES: [&str; 2] = ["0", "1"];
