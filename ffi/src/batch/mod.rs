//! Batches: reading those that were received, and writing new ones.

mod dtype;

mod received;

mod value;

mod tensor;

mod ragged;

mod draft;

mod writing;

mod fields;

mod nesting;

mod reserved;

pub(crate) use dtype::{layout, pinlane_dtype};
pub(crate) use received::pinlane_batch;
pub(crate) use reserved::{lend_reserved, pinlane_tensor_mut};
pub(crate) use value::pinlane_value;
pub(crate) use writing::pinlane_batch_mut;
