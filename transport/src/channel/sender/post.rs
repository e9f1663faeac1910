//! Turning a value into a manifest on the ring.

use super::Sender;
use super::devices::Devices;
use super::loans::Loans;
use crate::arena::{Made, TensorMut};
use crate::batch::Value;
use crate::batch::manifest::{self, BlockRef, Header, Place};
use crate::channel::lane::protocol::{Class, MAX_FRAME, MAX_SHARED_BLOCK, Spill};
use crate::device::{Gpu, Stream};
use crate::error::Result;
use crate::wait::Wait;
use std::sync::Arc;

/// A manifest buffer that has grown past this is not kept for the next batch.
const KEPT_CAPACITY: usize = 1 << 20;

/// The return ring is read after this many bytes or 16 batches, since each look is a cache miss.
const READ_RETURNS_EVERY: usize = 64 << 10;

/// A map with more entries than this is not kept for the next batch.
const KEPT_ENTRIES: usize = 4096;

/// The description of a batch. Its buffers serve one batch after the other.
#[derive(Default)]
pub(super) struct Manifest {
    pub bytes: Vec<u8>,
    survey: Survey,
}

/// What a walk over a batch has found.
#[derive(Default)]
struct Survey {
    header: Header,
    /// The block to which the next small tensor may be added.
    open_block: usize,
    /// The streams that may still be writing.
    streams: Vec<(Arc<Gpu>, Stream)>,
    /// Whether some tensor lies outside the lent arenas.
    has_strays: bool,
}

impl Survey {
    #[inline]
    fn clear(&mut self) {
        if !self.header.devices.is_empty() {
            *self = Self::default();
        }
        self.header.blocks.clear();
        (self.open_block, self.has_strays) = (0, false);
    }

    #[inline]
    fn place(&mut self, tensor: &TensorMut, loans: &Loans, devices: &Devices) -> Place {
        let origin = match tensor.made() {
            Made::OnHost => 0,
            made => self.note_device(made, devices),
        };
        let Some(block) = tensor.block() else {
            return Place::Empty { origin };
        };
        let slot = loans.slot_of(block);
        self.has_strays |= slot.is_none();
        let (slot, span) = (slot.unwrap_or(0) as u32, block.span());
        let (offset, len) = (span.offset as u64, span.len as u64);
        let blocks = &mut self.header.blocks;
        // Neighbours travel as one block: one release, one fence, one copy to a device.
        if let Some(open) = blocks.get_mut(self.open_block)
            && (open.slot, open.origin, open.offset + open.len) == (slot, origin, offset)
            && open.len + len <= MAX_SHARED_BLOCK as u64
        {
            open.len += len;
            let (index, offset) = (self.open_block as u32, offset - open.offset);
            return Place::Block { index, offset };
        }
        let index = blocks.len();
        blocks.push(BlockRef {
            slot,
            origin,
            offset,
            len,
        });
        if Class::for_host(span.len) == Class::Small {
            self.open_block = index;
        }
        Place::Block {
            index: index as u32,
            offset: 0,
        }
    }

    /// Returns the number by which the manifest refers to where a tensor was made.
    #[cold]
    fn note_device(&mut self, made: &Made, devices: &Devices) -> u32 {
        let gpu = match made {
            Made::OnHost => return 0,
            Made::OnDevice(gpu, stream) => {
                let known = |(g, s): &(Arc<Gpu>, Stream)| Arc::ptr_eq(g, gpu) && s == stream;
                if !self.streams.iter().any(known) {
                    self.streams.push((gpu.clone(), *stream));
                }
                gpu
            }
            Made::Downloaded(gpu) => {
                devices.why_no_ipc(gpu).clone_into(&mut self.header.note);
                gpu
            }
        };
        let uuids = &mut self.header.devices;
        let known = uuids.iter().position(|&uuid| uuid == gpu.uuid());
        let index = known.unwrap_or_else(|| {
            uuids.push(gpu.uuid());
            uuids.len() - 1
        });
        index as u32 + 1
    }
}

impl Sender {
    /// Sends a value for which there is room in flight. It is emptied only on success.
    pub(super) fn post(
        &mut self,
        value: &mut Value<TensorMut>,
        ticket: u64,
        wait: Wait,
    ) -> Result<()> {
        self.describe(value)?;
        if self.manifest.survey.has_strays {
            self.fetch_strays(value, wait)?;
            self.describe(value)?;
        }
        let Manifest { bytes, survey } = &mut self.manifest;
        // The receiver uses device tensors at once, with no event between the processes.
        while let Some((gpu, stream)) = survey.streams.pop() {
            gpu.synchronize(stream)?;
        }
        survey.header.ticket = ticket;
        manifest::finish(&survey.header, bytes)?;
        self.connection.look_for_death();
        self.connection.check_open()?;
        if bytes.len() <= MAX_FRAME {
            self.connection.post(bytes, false)?;
        } else {
            let bytes = std::mem::take(bytes);
            self.post_in_block(&bytes, wait)?;
            if bytes.capacity() <= KEPT_CAPACITY {
                self.manifest.bytes = bytes;
            }
        }
        value.try_for_each_tensor_mut(|tensor| {
            if let Some(block) = tensor.take_block() {
                self.unread_bytes += block.span().len;
                self.loans.hand_over(block);
            }
            Ok(())
        })?;
        if let Value::Map(map) = value
            && map.len() <= KEPT_ENTRIES
        {
            map.clear();
            std::mem::swap(map, &mut self.spare_map);
        }
        *value = Value::None;
        self.unread_bytes += READ_RETURNS_EVERY / 16;
        if self.unread_bytes >= READ_RETURNS_EVERY {
            self.read_and_acknowledge();
        }
        self.descriptor.forget();
        self.update_descriptor(false);
        Ok(())
    }

    #[inline]
    fn describe(&mut self, value: &Value<TensorMut>) -> Result<()> {
        let Manifest { bytes, survey } = &mut self.manifest;
        bytes.clear();
        survey.clear();
        let place = |tensor: &_| Ok(survey.place(tensor, &self.loans, &self.devices));
        let outcome = manifest::encode_tree(value, bytes, place);
        // A value that is refused for its size may have taken much room.
        outcome.inspect_err(|_| self.manifest = Manifest::default())
    }

    /// Moves into lent host arenas the tensors that lie on a device without IPC, or that another
    /// sender reserved.
    #[cold]
    fn fetch_strays(&mut self, value: &mut Value<TensorMut>, wait: Wait) -> Result<()> {
        value.try_for_each_tensor_mut(|tensor| match tensor.block() {
            Some(block) if self.loans.slot_of(block).is_none() => {
                let bytes = tensor.layout().byte_len();
                tensor.move_into(self.allocate(Class::for_host(bytes), bytes, wait)?)
            }
            _ => Ok(()),
        })?;
        // Offsets that were on a device can be checked only now.
        value.for_each_ragged(|ragged| ragged.validate())
    }

    /// Sends a manifest that is too long for the ring.
    #[cold]
    fn post_in_block(&mut self, manifest: &[u8], wait: Wait) -> Result<()> {
        let layout = crate::Layout::of::<u8>([manifest.len()])?;
        // Not `reserve`, which could move to another lane under the manifest.
        let block = self.allocate(Class::for_host(manifest.len()), manifest.len(), wait)?;
        let mut carrier = TensorMut::new(layout, Some(block), Made::OnHost);
        carrier.as_bytes_mut()?.copy_from_slice(manifest);
        if let Some(block) = carrier.take_block() {
            let spill = Spill {
                slot: self.loans.slot_of(&block).unwrap_or(0) as u32,
                manifest_len: manifest.len() as u32,
                offset: block.span().offset as u64,
                len: block.span().len as u64,
            };
            self.connection.post(bytemuck::bytes_of(&spill), true)?;
            self.loans.hand_over(block);
        }
        Ok(())
    }
}
