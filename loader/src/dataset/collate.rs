//! Joins samples into a batch's tensors, with one write and no tensor in between.

use bytemuck::cast_slice;
use pinlane::{BatchMut, Element, Layout, Ragged, Result};

use crate::error::ensure;

/// The usual ways to join samples, as methods of [`BatchMut`]. Each adds one field to the batch.
///
/// They fill large tensors with streaming stores, which is faster than writing to the slice from
/// [`BatchMut::tensor`]. Use that slice when a decoder can write its output there directly.
pub trait Collate: sealed::Sealed {
    /// Stacks samples of one `shape` along a new first axis.
    fn stack<T: Element, S: AsRef<[T]>>(
        &mut self,
        name: &str,
        shape: impl AsRef<[usize]>,
        samples: impl IntoIterator<Item = S, IntoIter: ExactSizeIterator>,
    ) -> Result<()>;

    /// Makes a matrix as wide as the longest row, and completes the other rows with `padding`.
    fn pad<T: Element, S: AsRef<[T]>>(
        &mut self,
        name: &str,
        padding: T,
        rows: impl IntoIterator<Item = S>,
    ) -> Result<()>;

    /// Joins rows of any lengths into a [`Ragged`] of one column.
    fn ragged<T: Element, S: AsRef<[T]>>(
        &mut self,
        name: &str,
        rows: impl IntoIterator<Item = S>,
    ) -> Result<()>;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for pinlane::BatchMut<'_> {}
}

impl Collate for BatchMut<'_> {
    fn stack<T: Element, S: AsRef<[T]>>(
        &mut self,
        name: &str,
        shape: impl AsRef<[usize]>,
        samples: impl IntoIterator<Item = S, IntoIter: ExactSizeIterator>,
    ) -> Result<()> {
        let (shape, samples) = (shape.as_ref(), samples.into_iter());
        let (count, sample_len) = (samples.len(), Layout::of::<T>(shape)?.len());
        let mut tensor = self.reserve(Layout::of::<T>([&[count], shape].concat())?)?;
        let mut written = 0;
        for sample in samples {
            let sample = sample.as_ref();
            ensure!(
                sample.len() == sample_len,
                InvalidInput,
                "sample {written} of {name:?} has {} elements, but the shape {shape:?} has {sample_len}",
                sample.len()
            );
            tensor.write_at(written * size_of_val(sample), cast_slice(sample))?;
            written += 1;
        }
        ensure!(
            written == count,
            InvalidInput,
            "the samples of {name:?} were said to be {count}, but are {written}"
        );
        self.insert(name, tensor)
    }

    fn pad<T: Element, S: AsRef<[T]>>(
        &mut self,
        name: &str,
        padding: T,
        rows: impl IntoIterator<Item = S>,
    ) -> Result<()> {
        let rows: Vec<S> = rows.into_iter().collect();
        let width = rows.iter().map(|row| row.as_ref().len()).max().unwrap_or(0);
        let mut tensor = self.reserve(Layout::of::<T>([rows.len(), width])?)?;
        for (at, row) in rows.iter().enumerate() {
            let (row, start) = (row.as_ref(), at * width);
            tensor.write_at(start * size_of::<T>(), cast_slice(row))?;
            tensor.as_mut_slice::<T>()?[start + row.len()..start + width].fill(padding);
        }
        self.insert(name, tensor)
    }

    fn ragged<T: Element, S: AsRef<[T]>>(
        &mut self,
        name: &str,
        rows: impl IntoIterator<Item = S>,
    ) -> Result<()> {
        let rows: Vec<S> = rows.into_iter().collect();
        let len: usize = rows.iter().map(|row| row.as_ref().len()).sum();
        let mut values = self.reserve(Layout::of::<T>([len])?)?;
        let mut offsets = self.reserve(Layout::of::<i64>([rows.len() + 1])?)?;
        let ends = offsets.as_mut_slice::<i64>()?;
        ends[0] = 0;
        let mut start = 0;
        for (row, end) in rows.iter().zip(&mut ends[1..]) {
            values.write_at(start * size_of::<T>(), cast_slice(row.as_ref()))?;
            start += row.as_ref().len();
            *end = start as i64;
        }
        let ragged = Ragged::nested(rows.len(), 1, values, offsets)?;
        self.insert(name, ragged)
    }
}
