//! Turning an arrival into the tensors that user code sees.

use super::Batch;
use super::arrival::{Arrival, Transfer};
use super::{Devices, Fallback};
use crate::arena::{Hold, SMALL_ALIGN, Tensor};
use crate::batch::manifest::{self, Header, Place};
use crate::device::{Device, Route};
use crate::error::{Result, error};
use std::sync::Arc;

impl Devices {
    /// Validates the tree and makes its views in `batch`, which empties the arrival. An error is the
    /// sender's fault.
    #[inline]
    pub(crate) fn open(&mut self, arrival: &mut Arrival, batch: &mut Batch) -> Result<()> {
        if let Some(mut transfer) = arrival.transfer.take() {
            return self.open_transferred(arrival, &mut transfer, batch);
        }
        // For the usual one block, this is much cheaper than a drain.
        while let Some(block) = arrival.blocks.pop() {
            arrival.holds.push(Some(Hold::for_user(block, None)));
        }
        arrival.holds.reverse();
        batch.route = Route::Shared;
        self.make_views(arrival, batch, None)
    }

    #[inline(never)]
    fn open_transferred(
        &mut self,
        arrival: &mut Arrival,
        transfer: &mut Transfer,
        batch: &mut Batch,
    ) -> Result<()> {
        // For each block that is uploaded, its copy on the device.
        let mut copies = Vec::new();
        let events = std::mem::take(&mut transfer.events);
        for (block, copy) in arrival.blocks.drain(..).zip(transfer.copies.drain(..)) {
            let event = |index| events.iter().find(|(uploader, _)| *uploader == index);
            let Some(((_, event), target)) =
                copy.and_then(|(index, target)| Some((event(index)?, target)))
            else {
                arrival.holds.push(Some(Hold::for_user(block, None)));
                copies.push(None);
                continue;
            };
            let source = Hold::internal(block);
            self.fences.keep_until(event.clone(), source.clone());
            arrival.holds.push(Some(source));
            copies.push(Some(Hold::for_user(target, Some(event.clone()))));
        }
        batch.route = transfer.route;
        if copies.iter().all(Option::is_none) && transfer.addresses.is_empty() {
            return self.make_views(arrival, batch, None);
        }
        // The tensors view the host blocks first, where the validator can read ragged offsets.
        let mut places = Vec::new();
        self.make_views(arrival, batch, Some(&mut places))?;
        let mut places = places.into_iter();
        batch.value.try_for_each_tensor_mut(|tensor| {
            if let Some(Place::Block { index, .. }) = places.next() {
                let index = index as usize;
                match (copies.get(index), transfer.addresses.get(index)) {
                    (Some(Some(copy)), _) => tensor.move_to(copy),
                    (_, Some(&address)) => tensor.map_at(address),
                    _ => {}
                }
            }
            Ok(())
        })
    }

    /// Reads the tree over the arrival's holds, and lists where its tensors lie if asked to.
    #[inline(always)]
    fn make_views(
        &mut self,
        arrival: &mut Arrival,
        batch: &mut Batch,
        mut places: Option<&mut Vec<Place>>,
    ) -> Result<()> {
        let (header, holds, mut byte_len) = (&arrival.header, &mut arrival.holds[..], 0_usize);
        batch.downloaded = !header.devices.is_empty() && self.note_download(header, holds);
        let (tree, blocks) = (&arrival.manifest[..arrival.tree_len], &header.blocks[..]);
        manifest::decode_tree(header, tree, &mut batch.value, |layout, place| {
            byte_len = byte_len.saturating_add(layout.byte_len());
            if let Some(places) = &mut places {
                places.push(place);
            }
            let (index, offset) = match place {
                Place::Block { index, offset } => (index as usize, offset as usize),
                Place::Empty { origin } => {
                    let (device, pinned) = self.home_of_empty(header, origin);
                    return Ok(Tensor::empty(layout, device, pinned));
                }
            };
            // A block's tensors come in order, so the one that ends it needs no clone.
            let hold = match (offset + layout.byte_len() + SMALL_ALIGN) as u64 > blocks[index].len {
                true => holds[index].take(),
                false => holds[index].clone(),
            };
            let hold = hold.ok_or_else(|| {
                error!(Protocol, "a tensor follows the last one of block {index}")
            })?;
            Ok(Tensor::in_block(layout, hold, offset))
        })?;
        arrival.holds.clear();
        (batch.byte_len, batch.ticket) = (byte_len, header.ticket);
        Ok(())
    }

    /// Whether some block was made on a device and has come through the host.
    fn note_download(&mut self, header: &Header, holds: &[Option<Arc<Hold>>]) -> bool {
        let mut made = header.blocks.iter().zip(holds.iter().flatten());
        let downloaded =
            made.any(|(named, hold)| named.origin != 0 && !hold.block().owner().is_on_device());
        if downloaded {
            self.note_fallback(Fallback::Download, || {
                format!("a sender downloads its device tensors: {}", header.note)
            });
        }
        downloaded
    }

    /// The device of a tensor without bytes, and whether it counts as pinned.
    #[cold]
    fn home_of_empty(&self, header: &Header, origin: u32) -> (Device, bool) {
        match self.destination(header, origin) {
            Some(index) => (self.uploaders[index].gpu.device(), false),
            None => (Device::CPU, self.pinner.is_some()),
        }
    }
}
