//! A lent device arena as its sender has it open.

use crate::arena::Accelerator;
use crate::channel::lane::SharedPage;
use crate::channel::lane::protocol::{Lend, Source};
use crate::channel::pool::find_in_process;
use crate::device::{DeviceMemory, Gpu};
use crate::error::{Result, bail, error};
use crate::os::Origin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

/// Tells the receiver that it must not free a device arena yet.
pub(super) struct ImportMark {
    page: Arc<SharedPage>,
    slot: usize,
    arena: u64,
    origin: Origin,
    /// If so, the receiver has to wait for this process to end.
    stays: bool,
}

impl ImportMark {
    pub(super) fn set(page: &Arc<SharedPage>, lend: &Lend) -> Self {
        let previous = page.imports[lend.slot].swap(lend.arena, SeqCst);
        Self {
            page: page.clone(),
            slot: lend.slot,
            arena: lend.arena,
            origin: Origin::here(),
            // An earlier import of this arena could not be closed.
            stays: previous == lend.arena,
        }
    }
}

impl Drop for ImportMark {
    fn drop(&mut self) {
        if self.origin.is_here() && !self.stays {
            // Never clears another arena's mark, whatever the receiver did with the slot.
            _ = self.page.imports[self.slot].compare_exchange(self.arena, 0, SeqCst, SeqCst);
        }
    }
}

pub(super) struct Import {
    memory: ImportedMemory,
    pub accelerator: Arc<Accelerator>,
    mark: ImportMark,
}

enum ImportedMemory {
    Opened(DeviceMemory),
    /// The receiver's own, in this process.
    Shared(Arc<DeviceMemory>),
}

impl Import {
    /// `Unsupported` or `Device` means that IPC does not work on this lane.
    pub(super) fn open(gpu: &Arc<Gpu>, lend: &Lend, mark: ImportMark) -> Result<Self> {
        let import = |memory| Self {
            memory,
            accelerator: Accelerator::of(gpu),
            mark,
        };
        let Source::Ipc { handle, nonce } = &lend.source else {
            let memory = find_in_process(lend.arena).filter(|memory| memory.len() >= lend.len);
            let gone = || error!(Protocol, "the receiver lent a device arena that is gone");
            return Ok(import(ImportedMemory::Shared(memory.ok_or_else(gone)?)));
        };
        let mut found = [0; size_of::<u64>()];
        let opened = gpu.import(
            &bytemuck::cast(*handle),
            lend.len.saturating_add(found.len()),
        )?;
        let import = import(ImportedMemory::Opened(opened));
        gpu.read(&mut found, import.address().wrapping_add(lend.len) as u64)?;
        if u64::from_ne_bytes(found) != *nonce {
            bail!(
                Unsupported,
                "the driver opened the IPC handle, but its memory does not hold what the receiver wrote"
            );
        }
        Ok(import)
    }

    pub(super) fn address(&self) -> usize {
        match &self.memory {
            ImportedMemory::Opened(memory) => memory.address() as usize,
            ImportedMemory::Shared(memory) => memory.address() as usize,
        }
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if let ImportedMemory::Opened(memory) = &mut self.memory {
            self.mark.stays |= !memory.close();
        }
    }
}
