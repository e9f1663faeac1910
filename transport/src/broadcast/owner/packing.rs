//! Turning a value into a manifest and the holds that go with it.

use crate::arena::{Hold, SMALL_ALIGN, Tensor, TensorMut};
use crate::batch::manifest::{self, BlockRef, Header, Place};
use crate::batch::{Layout, Value};
use crate::broadcast::lane::Trailer;
use crate::channel::lane::protocol::MAX_FRAME;
use crate::channel::{Receiver, ReceiverOptions, Sender, SenderOptions, Stats, Wait, unique_name};
use crate::delivery::Arrival;
use crate::device::Route;
use crate::error::{ErrorKind, Result, error};
use crate::lock;
use crate::os::Segment;
use smallvec::SmallVec;
use std::sync::{Arc, Mutex, PoisonError, Weak};

/// The longest manifest that fits a frame.
const MAX_BODY: usize = MAX_FRAME - size_of::<Trailer>();

/// A block, and what a reader needs to map it.
pub struct SharedBlock {
    hold: Arc<Hold>,
    pub segment: Arc<Segment>,
    pub slot: u32,
}

/// A batch that can be offered to any number of readers.
pub struct Packed {
    /// Counts the owner's batches from 1.
    pub number: u64,
    /// A frame without its trailer.
    pub body: SmallVec<[u8; 128]>,
    /// The size of its blocks.
    pub byte_len: usize,
    pub is_spill: bool,
    pub blocks: SmallVec<[Arc<SharedBlock>; 2]>,
}

/// Memory that the owner writes itself: a channel whose two ends it holds.
pub struct OwnPool {
    pub sender: Sender,
    /// Locked only to make this type `Sync`, as a `BatchMut` that borrows it must be.
    receiver: Mutex<Receiver>,
}

impl OwnPool {
    pub fn new(receiving: &ReceiverOptions, sending: &SenderOptions) -> Result<Self> {
        let name = unique_name();
        let receiver = receiving.clone().route(Route::Shared).bind(&name)?;
        let sender = sending.connect(&name)?;
        let receiver = Mutex::new(receiver);
        Ok(Self { sender, receiver })
    }

    fn receiver(&mut self) -> &mut Receiver {
        (self.receiver.get_mut()).unwrap_or_else(PoisonError::into_inner)
    }

    /// Packs filled tensors, and leaves [`Value::None`] in their place. After a timeout or an
    /// interrupt `value` is still there.
    pub fn pack(
        &mut self,
        value: &mut Value<TensorMut>,
        packer: &mut Packer,
        wait: Wait,
    ) -> Result<Packed> {
        let mut byte_len = 0;
        value.for_each_tensor(|tensor| byte_len += tensor.layout().byte_len());
        self.sender.send_within(value, wait)?;
        match self.receiver().relay(byte_len, |it| packer.relay(it)) {
            Some(packed) => Ok(packed),
            None => self.pack_received(packer),
        }
    }

    #[cold]
    fn pack_received(&mut self, packer: &mut Packer) -> Result<Packed> {
        let value = self.receiver().recv()?.into_value();
        // The caller no longer has the value, so an interrupt is kept for the next wait.
        let mut was_interrupted = false;
        let outcome = loop {
            match packer.pack(&value, &mut |it| it.copy_into(self, Wait::Forever)) {
                Err(error) if error.kind() == ErrorKind::Interrupted => was_interrupted = true,
                outcome => break outcome,
            }
        };
        if was_interrupted {
            self.sender.interrupter().interrupt();
        }
        outcome
    }

    /// Turns a filled tensor into one that readers can share.
    pub fn freeze(&mut self, tensor: TensorMut, wait: Wait) -> Result<Tensor> {
        self.sender.send_within(&mut tensor.into(), wait)?;
        match self.receiver().recv()?.into_value() {
            Value::Tensor(tensor) => Ok(tensor),
            other => Err(error!(Protocol, "a tensor became a {}", other.kind_name())),
        }
    }

    pub fn stats(&self) -> Stats {
        lock(&self.receiver).stats()
    }
}

/// Numbers an owner's batches and arenas.
#[derive(Default)]
pub struct Packer {
    batches: u64,
    /// The weak references keep each address from being used again.
    slots: Vec<(Weak<Segment>, u32)>,
    last_slot: u32,
    /// Where a relayed manifest is put together.
    scratch: (Vec<u8>, Header),
}

impl Packer {
    /// Packs a value. Tensors that lie in no pool's arena are copied into the one that `pool` gives,
    /// and so is a manifest that is too long for a frame.
    pub fn pack(
        &mut self,
        value: &Value<Tensor>,
        pool: &mut dyn FnMut(&dyn Fill) -> Result<Tensor>,
    ) -> Result<Packed> {
        let (mut body, mut header) = (Vec::with_capacity(128), Header::default());
        let mut blocks = SmallVec::<[Arc<SharedBlock>; 2]>::new();
        manifest::encode_tree(value, &mut body, |tensor| {
            if tensor.layout().is_empty() {
                return Ok(Place::Empty { origin: 0 });
            }
            let (block, range) = match self.locate(tensor) {
                Some(found) => found,
                None => self.locate_copy(&pool(tensor)?)?,
            };
            // Neighbours that arrived as one block go on as one.
            if let (Some(last), Some(open)) = (blocks.last(), header.blocks.last_mut())
                && Arc::ptr_eq(&last.hold, &block.hold)
                && open.offset + open.len == range.offset
            {
                let (index, offset) = (blocks.len() as u32 - 1, open.len);
                open.len += range.len;
                return Ok(Place::Block { index, offset });
            }
            header.blocks.push(range);
            blocks.push(Arc::new(block));
            let index = blocks.len() as u32 - 1;
            Ok(Place::Block { index, offset: 0 })
        })?;
        manifest::finish(&header, &mut body)?;
        let is_spill = body.len() > MAX_BODY;
        if is_spill {
            let (block, range) = self.locate_copy(&pool(&body)?)?;
            let len = body.len() as u64;
            body = bytemuck::bytes_of(&BlockRef { len, ..range }).to_vec();
            blocks.insert(0, Arc::new(block));
        }
        self.batches += 1;
        Ok(Packed {
            number: self.batches,
            body: body.into(),
            byte_len: byte_len(&header),
            is_spill,
            blocks,
        })
    }

    /// Packs a batch by copying its encoded tree. None if it needs the work of [`pack`](Self::pack).
    fn relay(&mut self, arrival: &mut Arrival) -> Option<Packed> {
        if !arrival.header.devices.is_empty() || arrival.manifest.len() > MAX_BODY {
            return None;
        }
        let mut arenas = SmallVec::<[(Arc<Segment>, u32); 2]>::new();
        self.scratch.1.blocks.clear();
        for (block, named) in arrival.blocks.iter().zip(&arrival.header.blocks) {
            let segment = block.owner().segment()?;
            let slot = self.slot_of(&segment);
            self.scratch.1.blocks.push(BlockRef { slot, ..*named });
            arenas.push((segment, slot));
        }
        let (body, header) = &mut self.scratch;
        body.clear();
        body.extend_from_slice(&arrival.manifest[..arrival.tree_len]);
        if manifest::finish(header, body).is_err() || body.len() > MAX_BODY {
            return None;
        }
        let mut blocks = SmallVec::new();
        for (block, (segment, slot)) in arrival.blocks.drain(..).zip(arenas) {
            let hold = Hold::internal(block);
            blocks.push(Arc::new(SharedBlock {
                hold,
                segment,
                slot,
            }));
        }
        self.batches += 1;
        Some(Packed {
            number: self.batches,
            body: SmallVec::from_slice(body),
            byte_len: byte_len(header),
            is_spill: false,
            blocks,
        })
    }

    fn locate(&mut self, tensor: &Tensor) -> Option<(SharedBlock, BlockRef)> {
        let (hold, offset) = tensor.host_block()?;
        let block = Some(hold.block()).filter(|block| block.origin().is_here())?;
        let segment = block.owner().segment()?;
        let slot = self.slot_of(&segment);
        let range = BlockRef {
            slot,
            origin: 0,
            offset: (block.span().offset + offset) as u64,
            len: tensor.layout().byte_len().next_multiple_of(SMALL_ALIGN) as u64,
        };
        let hold = hold.clone();
        let block = SharedBlock {
            hold,
            segment,
            slot,
        };
        Some((block, range))
    }

    fn locate_copy(&mut self, copy: &Tensor) -> Result<(SharedBlock, BlockRef)> {
        let lost = || error!(OutOfMemory, "a new block's arena has left the pool already");
        self.locate(copy).ok_or_else(lost)
    }

    fn slot_of(&mut self, segment: &Arc<Segment>) -> u32 {
        let is_it = |(known, _): &&(Weak<Segment>, u32)| known.as_ptr() == Arc::as_ptr(segment);
        if let Some(&(_, slot)) = self.slots.iter().find(is_it) {
            return slot;
        }
        self.slots.retain(|(known, _)| known.strong_count() > 0);
        self.last_slot = self.last_slot.wrapping_add(1);
        self.slots.push((Arc::downgrade(segment), self.last_slot));
        self.last_slot
    }
}

fn byte_len(header: &Header) -> usize {
    header.blocks.iter().map(|block| block.len as usize).sum()
}

/// Something that packing has to copy into shared memory.
pub trait Fill {
    fn copy_into(&self, pool: &mut OwnPool, wait: Wait) -> Result<Tensor>;
}

impl Fill for Tensor {
    fn copy_into(&self, pool: &mut OwnPool, wait: Wait) -> Result<Tensor> {
        let copy = pool.sender.copy_of(self, wait)?;
        pool.freeze(copy, wait)
    }
}

impl Fill for Vec<u8> {
    fn copy_into(&self, pool: &mut OwnPool, wait: Wait) -> Result<Tensor> {
        let mut copy = pool.sender.reserve(Layout::of::<u8>([self.len()])?, wait)?;
        copy.write_at(0, self)?;
        pool.freeze(copy, wait)
    }
}
