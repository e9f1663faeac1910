//! Sending received tensors on.

use super::Sender;
use crate::arena::{Tensor, TensorMut};
use crate::batch::Value;
use crate::error::Result;
use crate::wait::Wait;

impl Sender {
    /// Sends received tensors on as one batch: a whole batch, a part of it, or parts of several.
    /// Each is copied once, to the host, since every channel has memory of its own.
    pub fn forward(&mut self, value: &Value<Tensor>, wait: impl Into<Wait>) -> Result<()> {
        let wait = wait.into();
        self.require_room(wait)?;
        let mut copy = value.clone().try_map(|it| self.copy_of(&it, wait))?;
        self.send_within(&mut copy, wait)
    }

    /// A copy on the host, with the same layout.
    pub(crate) fn copy_of(&mut self, tensor: &Tensor, wait: Wait) -> Result<TensorMut> {
        let mut copy = self.reserve(tensor.layout().clone(), wait)?;
        tensor.copy_raw(copy.as_bytes_mut()?)?;
        Ok(copy)
    }
}
