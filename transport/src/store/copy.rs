//! A reader's own copy of a tensor, which it may write to.

use super::Store;
use crate::arena::{Block, BlockOwner, Hold, SMALL_ALIGN, Span, Tensor};
use crate::error::{Result, error};
use std::sync::Arc;

struct Buffer(Vec<u8>);

impl BlockOwner for Buffer {
    fn release(&self, _: Span) {}
}

impl Store {
    /// Copies a host tensor into ordinary memory. Unlike a batch's, that is not cleared first.
    #[doc(hidden)]
    pub fn private_copy(tensor: Tensor) -> Result<Tensor> {
        let bytes = tensor.as_bytes()?;
        let len = bytes.len();
        if len == 0 {
            return Ok(tensor);
        }
        let mut copy = Vec::<u8>::new();
        (copy.try_reserve_exact(len + SMALL_ALIGN))
            .map_err(|_| error!(OutOfMemory, "cannot allocate {len} bytes"))?;
        let offset = copy.as_ptr().addr().wrapping_neg() % SMALL_ALIGN;
        copy.resize(offset, 0);
        copy.extend_from_slice(bytes);
        let mut buffer = Buffer(copy);
        let base = buffer.0.as_mut_ptr().expose_provenance();
        let span = Span {
            offset,
            len,
            key: 0,
        };
        // SAFETY: the span lies in the buffer, which the block keeps and nothing else refers to.
        let hold = Hold::internal(unsafe { Block::new(Arc::new(buffer), base, span) });
        Ok(Tensor::in_block(tensor.layout().clone(), hold, 0))
    }
}
