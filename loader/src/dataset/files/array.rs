//! An array in a file, whichever format describes it.

use std::fmt;
use std::ops::{Deref, Range};
use std::sync::Arc;

use memmap2::Mmap;
use pinlane::{DType, Layout, Result, Strided, TensorMut, Value, limits};

use crate::error::{ensure, fault};

/// The bytes that arrays lie in.
pub(super) enum Storage {
    Mapped(Mmap),
    /// A compressed member of an archive.
    Unpacked(Vec<u8>),
}

impl Deref for Storage {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Mapped(bytes) => bytes,
            Self::Unpacked(bytes) => bytes,
        }
    }
}

impl fmt::Debug for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes", self.len())
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Element {
    Number(DType),
    /// A date or a duration: a 64-bit count of the unit in this name, such as `datetime64[s]`.
    Time(String),
    /// UTF-32, padded with zeros to `width` characters.
    Text {
        width: usize,
    },
    /// Bytes, padded with zeros to `width`.
    Bytes {
        width: usize,
    },
}

impl Element {
    /// Elements of one name can be parts of one field.
    pub fn name(&self) -> &str {
        match self {
            Self::Number(dtype) => dtype.name(),
            Self::Time(name) => name,
            Self::Text { .. } => "str",
            Self::Bytes { .. } => "bytes",
        }
    }

    /// The dtype that it is stored as, and for a string how many of those.
    pub fn stored_as(&self) -> (DType, Option<usize>) {
        match *self {
            Self::Number(dtype) => (dtype, None),
            Self::Time(_) => (DType::I64, None),
            Self::Text { width } => (DType::U32, Some(width)),
            Self::Bytes { width } => (DType::U8, Some(width)),
        }
    }
}

#[derive(Debug)]
pub(super) struct Array {
    pub name: String,
    pub element: Element,
    pub shape: Vec<usize>,
    /// In bytes.
    pub strides: Vec<usize>,
    /// Where its first element lies in `storage`. The format's parser has checked that all lie inside.
    pub start: usize,
    /// Whether its byte order is not this machine's.
    pub is_swapped: bool,
    pub storage: Arc<Storage>,
}

/// Fails unless a file of `len` bytes has the `needed` ones.
pub(super) fn check_length(len: usize, needed: u128, what: &str) -> Result<()> {
    ensure!(
        needed <= len as u128,
        InvalidData,
        "the file is truncated: {what} ends at byte {needed}, but the file has {len}"
    );
    Ok(())
}

/// The byte strides of an array without gaps, whose items have `size` bytes.
pub(super) fn dense_strides(shape: &[usize], size: usize, is_fortran: bool) -> Vec<usize> {
    let stride = |axis: usize| {
        let faster_axes = match is_fortran {
            true => &shape[..axis],
            false => &shape[axis + 1..],
        };
        faster_axes
            .iter()
            .fold(size, |n, &len| n.saturating_mul(len))
    };
    (0..shape.len()).map(stride).collect()
}

impl Array {
    /// Checks that it has samples, and that a batch can hold them.
    pub fn check(&self) -> Result<()> {
        let name = &self.name;
        ensure!(
            !self.shape.is_empty(),
            InvalidData,
            "{name:?} is a scalar, so it has no first axis to count samples; leave it out with --fields"
        );
        let (dtype, width) = self.element.stored_as();
        Layout::new(dtype, [&self.shape, width.as_slice()].concat())
            .map_err(|error| fault!(InvalidData, "the shape of {name:?} is impossible: {error}"))?;
        let shape = self.sample_shape();
        let values = shape.iter().fold(1, |n, &len| len.max(1).saturating_mul(n));
        ensure!(
            width.is_none() || values < limits::MAX_NODES,
            Unsupported,
            "a sample of {name:?} has the shape {shape:?}, which is more strings than a batch holds"
        );
        Ok(())
    }

    pub fn samples(&self) -> usize {
        self.shape[0]
    }

    pub fn sample_shape(&self) -> &[usize] {
        &self.shape[1..]
    }

    /// Such as `float32[3, 2]`, for one sample. Arrays for which this is equal can be joined.
    pub fn sample_type(&self) -> String {
        format!("{}{:?}", self.element.name(), self.sample_shape())
    }

    /// Whether each sample can be copied as the bytes that it is.
    pub fn has_plain_samples(&self) -> bool {
        let size = self.element.stored_as().0.size();
        !self.is_swapped && self.strides[1..] == dense_strides(self.sample_shape(), size, false)
    }

    /// The bytes of `rows`, if they have no gaps between them. Needs [`Self::has_plain_samples`].
    pub fn plain_bytes(&self, rows: &Range<usize>, sample_bytes: usize) -> Option<&[u8]> {
        let has_no_gaps = rows.len() == 1 || self.strides[0] == sample_bytes;
        let start = self.start + rows.start * self.strides[0];
        has_no_gaps.then(|| &self.storage[start..][..rows.len() * sample_bytes])
    }

    /// A view of `rows`, in which a string's characters are a last axis.
    pub fn view(&self, rows: &Range<usize>) -> Result<Strided<'_>> {
        let (dtype, width) = self.element.stored_as();
        let shape = [&[rows.len()], self.sample_shape(), width.as_slice()].concat();
        let strides = self.strides.iter().copied();
        let strides = strides.chain(width.map(|_| dtype.size()));
        let strides: Vec<_> = strides.map(|stride| stride as isize).collect();
        let start = self.start + rows.start * self.strides[0];
        let view = Strided::new(&self.storage, dtype, shape, &strides, start)?;
        Ok(match self.is_swapped {
            true => view.byte_swapped(),
            false => view,
        })
    }

    /// One sample of an array of strings: a string, or lists of them.
    pub fn strings(&self, row: usize) -> Result<Value<TensorMut>> {
        let (dtype, width) = self.element.stored_as();
        let count: usize = self.sample_shape().iter().product();
        let len = count * width.unwrap_or(0) * dtype.size();
        let mut bytes = vec![0; len];
        if len > 0 {
            self.view(&(row..row + 1))?.copy_to(&mut bytes, len)?;
        }
        self.nested(&bytes, self.sample_shape()).ok_or_else(|| {
            let name = &self.name;
            fault!(InvalidData, "row {row} of {name:?} is not valid Unicode")
        })
    }

    fn nested(&self, bytes: &[u8], shape: &[usize]) -> Option<Value<TensorMut>> {
        if let [len, inner @ ..] = shape {
            let step = bytes.len() / len.max(&1);
            let items = (0..*len).map(|n| self.nested(&bytes[n * step..][..step], inner));
            return items.collect::<Option<_>>().map(Value::List);
        }
        if let Element::Bytes { .. } = self.element {
            let len = bytes.iter().rposition(|&b| b != 0).map_or(0, |at| at + 1);
            return Some(Value::Bytes(bytes[..len].into()));
        }
        let chars = bytes.as_chunks().0.iter();
        let chars = chars.map(|code| char::from_u32(u32::from_ne_bytes(*code)));
        let text: String = chars.collect::<Option<_>>()?;
        Some(text.trim_end_matches('\0').into())
    }
}
