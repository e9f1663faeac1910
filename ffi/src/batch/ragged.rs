//! A received ragged tensor.

#![allow(dead_code, reason = "some constants are only for the header")]

use std::ffi::c_void;

use pinlane::{Element, Ragged, Result, Tensor};

use super::dtype::{Elements, lend_elements, pinlane_dtype};
use super::tensor::pinlane_tensor;
use crate::boundary::{Lent, guard, lent, need, offer};
use crate::status::pinlane_status;

/// A table of rows and columns whose cells are slices of one tensor, cut by int64 offsets.
#[cfg_attr(true, repr(transparent))]
pub struct pinlane_ragged(Ragged<Tensor>);
lent!(pinlane_ragged(Ragged<Tensor>));

/// How the offsets of a ragged tensor cut its values. A later release may add kinds.
pub type pinlane_ragged_kind = i32;
/// Each cell has its own length. The values join the cells along their first axis, row by row, and
/// there are rows * cols + 1 offsets.
pub const PINLANE_RAGGED_NESTED: pinlane_ragged_kind = 0;
/// Each column has its own width. The values are [rows, width], and there are cols + 1 offsets.
pub const PINLANE_RAGGED_EMBEDDING: pinlane_ragged_kind = 1;

struct Cell<'a>(&'a Ragged<Tensor>, usize, usize);

impl Elements for Cell<'_> {
    fn slice<E: Element>(&self) -> Result<&[E]> {
        self.0.cell(self.1, self.2)
    }
}

/// The kind, and the number of rows and columns. Any output may be NULL.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_ragged_shape(
    ragged: Option<&pinlane_ragged>,
    kind: Option<&mut pinlane_ragged_kind>,
    rows: Option<&mut usize>,
    cols: Option<&mut usize>,
) -> pinlane_status {
    guard(|| {
        need!(ragged);
        offer(kind, ragged.0.kind() as pinlane_ragged_kind);
        offer(rows, ragged.0.rows());
        offer(cols, ragged.0.cols());
        Ok(())
    })
}

/// The two tensors. Either output may be NULL.
///
/// Ownership: both are borrowed from the batch. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_ragged_parts(
    ragged: Option<&pinlane_ragged>,
    values: Option<&mut *const pinlane_tensor>,
    offsets: Option<&mut *const pinlane_tensor>,
) -> pinlane_status {
    guard(|| {
        need!(ragged);
        offer(values, Lent::lend(ragged.0.values()));
        offer(offsets, Lent::lend(ragged.0.offsets()));
        Ok(())
    })
}

/// The elements of one cell and their count, with no copy. The values must be on the host, of type
/// `dtype` and in C order.
///
/// Ownership: `*data` is borrowed from the batch. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_ragged_cell(
    ragged: Option<&pinlane_ragged>,
    row: usize,
    col: usize,
    dtype: pinlane_dtype,
    data: Option<&mut *const c_void>,
    len: Option<&mut usize>,
) -> pinlane_status {
    guard(|| {
        need!(ragged);
        lend_elements(&Cell(&ragged.0, row, col), dtype, data, len)
    })
}
