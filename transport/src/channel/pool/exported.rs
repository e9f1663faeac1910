//! Device arenas that senders open, and that may be freed only when none has them open.

use super::Lane;
use crate::arena::Accelerator;
use crate::channel::lane::SharedPage;
use crate::channel::lane::protocol::{NONCE_ROOM, Source};
use crate::delivery::{IpcPolicy, Resources};
use crate::device::{DeviceMemory, Gpu};
use crate::error::{ErrorKind, Result, bail, error};
use crate::lock;
use crate::os::{self, Peer, names};
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

/// The arenas lent inside this process, where a handle cannot be opened.
static IN_PROCESS: Mutex<Vec<(u64, Weak<DeviceMemory>)>> = Mutex::new(Vec::new());

pub(super) struct Exported {
    memory: Arc<DeviceMemory>,
    pub accelerator: Arc<Accelerator>,
    /// Absent for an arena made for a lane inside this process, if the driver will not export it.
    export: Option<([u8; 64], u64)>,
    importers: Mutex<Vec<Importer>>,
}

impl Exported {
    /// Allocates and exports an arena. `Unsupported` tells the sender to use host transfer.
    pub(super) fn create(
        resources: &Resources,
        uuid: [u8; 16],
        len: usize,
        same_process: bool,
    ) -> Result<Self> {
        match lock(&resources.ipc_policy).clone() {
            IpcPolicy::Refused(reason) => bail!(Unsupported, "{reason}"),
            IpcPolicy::Only(only, reason) if only != uuid => bail!(Unsupported, "{reason}"),
            _ => {}
        }
        let unsupported = |error: crate::Error| error.with_kind(ErrorKind::Unsupported);
        let gpu = resources
            .gpu(|gpu| gpu.uuid() == uuid, || Gpu::open_uuid(&uuid))
            .map_err(|error| {
                unsupported(error.context("the receiver cannot use the sender's device"))
            })?;
        gpu.ipc_support()
            .map_err(|reason| error!(Unsupported, "{reason}"))?;
        let memory = gpu.alloc(len)?;
        let export = || -> Result<_> {
            let nonce = names::random()? | 1;
            gpu.write(
                memory.address() + (len - NONCE_ROOM) as u64,
                &nonce.to_ne_bytes(),
            )?;
            Ok((memory.export()?, nonce))
        };
        let export = match export() {
            Err(error) if !same_process => return Err(unsupported(error)),
            export => export.ok(),
        };
        Ok(Self {
            memory: Arc::new(memory),
            accelerator: Accelerator::of(&gpu),
            export,
            importers: Mutex::default(),
        })
    }

    pub(super) fn address(&self) -> usize {
        self.memory.address() as usize
    }

    pub(super) fn len(&self) -> usize {
        self.memory.len()
    }

    pub(super) fn usable_len(&self) -> usize {
        self.len() - NONCE_ROOM
    }

    /// How `lane` opens this arena in `slot`.
    pub(super) fn source_for(&self, arena: u64, lane: &Lane, slot: usize) -> Result<Source> {
        if lane.is_same_process {
            let mut known = lock(&IN_PROCESS);
            known.retain(|(id, memory)| *id != arena && memory.strong_count() > 0);
            known.push((arena, Arc::downgrade(&self.memory)));
            return Ok(Source::SameProcess);
        }
        let Some((handle, nonce)) = self.export else {
            bail!(Unsupported, "the driver does not export device memory");
        };
        let mut importers = lock(&self.importers);
        importers.retain(|importer| !importer.is_done());
        importers.push(Importer {
            arena,
            page: lane.page.clone(),
            slot,
            peer: lane.peer.clone(),
        });
        let handle = bytemuck::cast(handle);
        Ok(Source::Ipc { handle, nonce })
    }
}

impl Drop for Exported {
    /// Memory that an importer still has open may outlast the channel, so a thread waits to free it.
    fn drop(&mut self) {
        let importers = std::mem::take(&mut *lock(&self.importers));
        let is_open = move || importers.iter().any(Importer::has_it_open);
        if !is_open() {
            return;
        }
        // With no thread to be had, the memory stays until this process exits.
        let memory = ManuallyDrop::new(self.memory.clone());
        _ = os::spawn_quiet("pinlane-imports", move || {
            // A close wakes nobody.
            let mut pause = Duration::from_millis(1);
            while is_open() {
                std::thread::sleep(pause);
                pause = Duration::from_millis(500).min(2 * pause);
            }
            drop(ManuallyDrop::into_inner(memory));
        });
    }
}

/// A sender that was given an arena's handle.
struct Importer {
    arena: u64,
    page: Arc<SharedPage>,
    slot: usize,
    peer: Peer,
}

impl Importer {
    fn has_it_open(&self) -> bool {
        self.page.imports[self.slot].load(SeqCst) == self.arena && !self.peer.is_gone()
    }

    /// Whether it has closed the arena or never opened it, and cannot open it any more.
    fn is_done(&self) -> bool {
        let status = &self.page.status;
        let has_left = status.sender_done.is_set() || status.handed_back.is_set();
        self.peer.is_gone() || (has_left && !self.has_it_open())
    }
}

/// The memory of a device arena that a receiver in this process has lent.
pub fn find_in_process(arena: u64) -> Option<Arc<DeviceMemory>> {
    let known = lock(&IN_PROCESS);
    known.iter().find(|(id, _)| *id == arena)?.1.upgrade()
}
