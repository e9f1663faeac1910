//! Tables whose cells differ in length: values plus offsets.

use std::ops::Range;

use super::{DType, Element, Leaf};
use crate::error::{Result, bail, error};

/// How the offsets of a [`Ragged`] cut its values into cells.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum RaggedKind {
    /// Each cell has its own length, as in pytorch-frame's `MultiNestedTensor`.
    Nested = 0,
    /// Each column has its own width, as in pytorch-frame's `MultiEmbeddingTensor`.
    Embedding = 1,
}

/// A table of rows and columns whose cells are slices of one tensor, cut by `int64` offsets.
#[derive(Clone, Debug, PartialEq)]
pub struct Ragged<T> {
    kind: RaggedKind,
    rows: usize,
    cols: usize,
    values: T,
    offsets: T,
}

impl<T> Ragged<T> {
    /// How the offsets are meant.
    #[inline]
    pub fn kind(&self) -> RaggedKind {
        self.kind
    }

    /// The number of rows.
    #[inline]
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of columns.
    #[inline]
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The contents of all cells.
    #[inline]
    pub fn values(&self) -> &T {
        &self.values
    }

    /// The contents of all cells, to be filled.
    #[inline]
    pub fn values_mut(&mut self) -> &mut T {
        &mut self.values
    }

    /// Where the cells start and end.
    #[inline]
    pub fn offsets(&self) -> &T {
        &self.offsets
    }

    /// The values and the offsets.
    pub fn into_parts(self) -> (T, T) {
        (self.values, self.offsets)
    }

    pub(super) fn parts_mut(&mut self) -> [&mut T; 2] {
        [&mut self.values, &mut self.offsets]
    }

    pub(super) fn try_map<U, E>(
        self,
        mut replace: impl FnMut(T) -> Result<U, E>,
    ) -> Result<Ragged<U>, E> {
        let Self {
            kind,
            rows,
            cols,
            values,
            offsets,
        } = self;
        Ok(Ragged {
            kind,
            rows,
            cols,
            values: replace(values)?,
            offsets: replace(offsets)?,
        })
    }
}

impl<T: Leaf> Ragged<T> {
    /// A table in which each cell has its own length.
    ///
    /// `values` joins the cells along its first axis, row by row, and may have further axes. `offsets`
    /// has `rows * cols + 1` entries, which run from 0 to the size of that axis and never decrease.
    pub fn nested(rows: usize, cols: usize, values: T, offsets: T) -> Result<Self> {
        Self::new(RaggedKind::Nested, rows, cols, values, offsets)
    }

    /// A table in which each column has its own width.
    ///
    /// `values` has the shape `[rows, width]`; an empty tensor of another rank stands for no rows.
    /// `offsets` has `cols + 1` entries, which run from 0 to `width` and never decrease.
    pub fn embedding(values: T, offsets: T) -> Result<Self> {
        let rows = match *values.layout().shape() {
            [rows, _] => rows,
            _ => 0,
        };
        let cols = offsets.layout().len().saturating_sub(1);
        Self::new(RaggedKind::Embedding, rows, cols, values, offsets)
    }

    fn new(kind: RaggedKind, rows: usize, cols: usize, values: T, offsets: T) -> Result<Self> {
        let ragged = Self {
            kind,
            rows,
            cols,
            values,
            offsets,
        };
        ragged.validate()?;
        Ok(ragged)
    }

    /// Checks the layouts, and the offsets too if they lie on the host.
    pub fn validate(&self) -> Result<()> {
        let end = self.check_layouts()?;
        match self.offsets.host_bytes() {
            Some(bytes) => check_offsets(bytes.as_chunks().0, end),
            None => Ok(()),
        }
    }

    /// The elements of one cell, in C order. The values must lie on the host, in C order.
    pub fn cell<E: Element>(&self, row: usize, col: usize) -> Result<&[E]> {
        let (rows, cols, layout) = (self.rows, self.cols, self.values.layout());
        if row >= rows || col >= cols {
            bail!(
                InvalidInput,
                "cell ({row}, {col}) is outside {rows} rows and {cols} columns"
            );
        }
        if layout.dtype() != E::DTYPE || !layout.is_contiguous() {
            bail!(
                InvalidInput,
                "cannot see ragged values of {layout:?} as {} in C order",
                E::DTYPE
            );
        }
        let (Some(values), Some(offsets)) = (self.values.host_bytes(), self.offsets.host_bytes())
        else {
            bail!(
                InvalidInput,
                "cannot read a cell of a ragged tensor that lies on a device"
            );
        };

        // Either tensor may have been changed or replaced since it was validated.
        let end = self.check_layouts()?.unwrap_or(0);
        let (entry, start, step) = match self.kind {
            RaggedKind::Nested => (row * cols + col, 0, layout.len() / end.max(1)),
            RaggedKind::Embedding => (col, row * end, 1),
        };
        let byte = |offset: usize| (start + offset * step) * size_of::<E>();
        let bytes = span(offsets.as_chunks().0, entry, end)
            .and_then(|span| values.get(byte(span.start)..byte(span.end)))
            .ok_or_else(|| {
                error!(
                    InvalidInput,
                    "the offsets of cell ({row}, {col}) leave 0..={end} or decrease"
                )
            })?;
        if bytes.is_empty() {
            return Ok(&[]);
        }
        bytemuck::try_cast_slice(bytes).map_err(|_| {
            error!(
                InvalidInput,
                "the ragged values are not aligned for {}",
                E::DTYPE
            )
        })
    }

    /// Returns what the last offset must be. An embedding without rows leaves that open.
    fn check_layouts(&self) -> Result<Option<usize>> {
        let (rows, cols) = (self.rows, self.cols);
        let (values, offsets) = (self.values.layout(), self.offsets.layout());
        let (cells, end) = match (self.kind, values.shape()) {
            (RaggedKind::Nested, &[len, ..]) => (rows.checked_mul(cols), Some(len)),
            (RaggedKind::Nested, _) => {
                bail!(
                    InvalidInput,
                    "the values of a nested tensor need an axis, but are {values:?}"
                )
            }
            (RaggedKind::Embedding, _) if rows == 0 && values.is_empty() => (Some(cols), None),
            (RaggedKind::Embedding, &[len, width]) if len == rows => (Some(cols), Some(width)),
            (RaggedKind::Embedding, _) => {
                bail!(
                    InvalidInput,
                    "the values of an embedding must be [rows, width], but are {values:?}"
                )
            }
        };
        let Some(entries) = cells.and_then(|cells| cells.checked_add(1)) else {
            bail!(
                InvalidInput,
                "{rows} rows and {cols} columns are too many cells"
            );
        };
        if offsets.dtype() != DType::I64 || offsets.shape() != [entries] {
            bail!(
                InvalidInput,
                "{rows} rows and {cols} columns need offsets of int64[{entries}], not {offsets:?}"
            );
        }
        Ok(end)
    }
}

/// An offset as bytes, since a leaf does not promise alignment.
type Offset = [u8; 8];

/// From offset `entry` to the next, if that is a range within `0..=end`.
fn span(offsets: &[Offset], entry: usize, end: usize) -> Option<Range<usize>> {
    let read = |entry: usize| usize::try_from(i64::from_ne_bytes(*offsets.get(entry)?)).ok();
    let span = read(entry)?..read(entry + 1)?;
    (span.start <= span.end && span.end <= end).then_some(span)
}

fn check_offsets(offsets: &[Offset], end: Option<usize>) -> Result<()> {
    let read = |offset: &Offset| i64::from_ne_bytes(*offset);
    let (Some(first), Some(last)) = (offsets.first().map(read), offsets.last().map(read)) else {
        bail!(InvalidInput, "a ragged tensor has no offsets");
    };
    if first != 0 {
        bail!(InvalidInput, "the first ragged offset is {first}, not 0");
    }
    // Gathering sign bits without an early exit lets the compiler vectorise the usual case.
    let pairs = || offsets.iter().map(read).zip(offsets[1..].iter().map(read));
    let signs = pairs().fold(0, |signs, (before, after)| {
        signs | after | after.wrapping_sub(before)
    });
    if signs < 0
        && let Some((entry, (before, after))) =
            pairs().enumerate().find(|(_, pair)| pair.1 < pair.0)
    {
        bail!(
            InvalidInput,
            "ragged offsets decrease from {before} to {after} at entry {}",
            entry + 1
        );
    }
    match end {
        Some(end) if usize::try_from(last) != Ok(end) => {
            bail!(
                InvalidInput,
                "the last ragged offset is {last}, but the values end at {end}"
            )
        }
        _ => Ok(()),
    }
}
