//! Turning an arrival into the tensors that user code sees.

use super::Batch;
use super::arrival::Arrival;
use super::{Devices, Fallback};
use crate::arena::{Hold, SMALL_ALIGN, Tensor};
use crate::batch::manifest::{self, Place};
use crate::device::{Device, Route};
use crate::error::{Result, error};

impl Devices {
    /// Validates the tree and makes its views in `batch`, which empties the arrival. An error is the
    /// sender's fault.
    #[inline]
    pub(crate) fn open(&mut self, arrival: &mut Arrival, batch: &mut Batch) -> Result<()> {
        let holds = &mut arrival.holds;
        // For each block that is uploaded, its copy on the device.
        let (mut copies, mut addresses) = (Vec::new(), Vec::new());
        let mut route = Route::Shared;
        match arrival.transfer.take() {
            None => holds.extend(
                arrival
                    .blocks
                    .drain(..)
                    .map(|block| Some(Hold::for_user(block, None))),
            ),
            Some(mut transfer) => {
                (route, addresses) = (transfer.route, std::mem::take(&mut transfer.addresses));
                let events = std::mem::take(&mut transfer.events);
                for (block, copy) in arrival.blocks.drain(..).zip(transfer.copies.drain(..)) {
                    let event = |index| events.iter().find(|(uploader, _)| *uploader == index);
                    let Some(((_, event), target)) =
                        copy.and_then(|(index, target)| Some((event(index)?, target)))
                    else {
                        holds.push(Some(Hold::for_user(block, None)));
                        copies.push(None);
                        continue;
                    };
                    let source = Hold::internal(block);
                    self.fences.keep_until(event.clone(), source.clone());
                    holds.push(Some(source));
                    copies.push(Some(Hold::for_user(target, Some(event.clone()))));
                }
            }
        }

        let (header, mut byte_len, mut blocks_in_order) = (&arrival.header, 0_usize, Vec::new());
        let is_moved = copies.iter().any(Option::is_some) || !addresses.is_empty();
        let mut made = header.blocks.iter().zip(holds.iter().flatten());
        let downloaded =
            made.any(|(named, hold)| named.origin != 0 && !hold.block().owner().is_on_device());
        if downloaded {
            self.note_fallback(Fallback::Download, || {
                format!("a sender downloads its device tensors: {}", header.note)
            });
        }
        // The tensors view the host blocks first, where the validator can read ragged offsets.
        manifest::decode_tree(
            header,
            &arrival.manifest[..arrival.tree_len],
            &mut batch.value,
            |layout, place| {
                byte_len = byte_len.saturating_add(layout.byte_len());
                let (tensor, index) = match place {
                    Place::Block { index, offset } => {
                        // A block's tensors come in order, so the one that ends it needs no clone.
                        let end = offset + (layout.byte_len() + SMALL_ALIGN) as u64;
                        let hold = match end > header.blocks[index as usize].len {
                            true => holds[index as usize].take(),
                            false => holds[index as usize].clone(),
                        };
                        let hold = hold.ok_or_else(|| {
                            error!(Protocol, "a tensor follows the last one of block {index}")
                        })?;
                        (
                            Tensor::in_block(layout, hold, offset as usize),
                            index as usize,
                        )
                    }
                    Place::Empty { origin } => {
                        let uploader = self
                            .destination(header, origin)
                            .map(|index| &self.uploaders[index]);
                        let device = uploader.map_or(Device::CPU, |uploader| uploader.gpu.device());
                        (
                            Tensor::empty(
                                layout,
                                device,
                                uploader.is_none() && self.pinner.is_some(),
                            ),
                            usize::MAX,
                        )
                    }
                };
                if is_moved {
                    blocks_in_order.push(index);
                }
                Ok(tensor)
            },
        )?;
        if is_moved {
            let mut blocks = blocks_in_order.into_iter();
            batch.value.try_for_each_tensor_mut(|tensor| {
                let index = blocks.next().unwrap_or(usize::MAX);
                match (copies.get(index), addresses.get(index)) {
                    (Some(Some(copy)), _) => tensor.move_to(copy),
                    (_, Some(&address)) => tensor.map_at(address),
                    _ => {}
                }
                Ok(())
            })?;
        }

        holds.clear();
        (batch.route, batch.downloaded) = (route, downloaded);
        (batch.byte_len, batch.ticket) = (byte_len, header.ticket);
        Ok(())
    }
}
