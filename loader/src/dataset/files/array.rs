//! An array in a file, whichever format describes it.

use pinlane::{DType, Layout, Result, Strided, TensorMut};

use crate::error::{ensure, fault};

#[derive(Debug)]
pub(super) struct Array {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<usize>,
    /// Where its bytes start in the file.
    pub start: usize,
    pub is_fortran: bool,
    pub is_big_endian: bool,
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

impl Array {
    /// Checks that it has samples and lies inside a file of `len` bytes.
    pub fn check(&self, len: usize) -> Result<()> {
        let name = &self.name;
        ensure!(
            !self.shape.is_empty(),
            InvalidData,
            "{name:?} is a scalar, so it has no first axis to count samples"
        );
        let layout = Layout::new(self.dtype, &self.shape)
            .map_err(|error| fault!(InvalidData, "the shape of {name:?} is impossible: {error}"))?;
        check_length(
            len,
            self.start as u128 + layout.byte_len() as u128,
            "its data",
        )
    }

    pub fn samples(&self) -> usize {
        self.shape[0]
    }

    /// The layout of a batch of `count` samples.
    pub fn layout(&self, count: usize) -> Result<Layout> {
        Layout::new(self.dtype, [&[count], &self.shape[1..]].concat())
    }

    /// Copies the samples at `indices`, which are in range, in C order and this machine's byte order.
    pub fn gather(&self, file: &[u8], indices: &[usize], tensor: &mut TensorMut) -> Result<()> {
        let total = tensor.layout().byte_len();
        if total == 0 {
            return Ok(());
        }
        let (data, sample_bytes) = (&file[self.start..], total / indices.len());
        let swap = self.is_big_endian != (u16::from_ne_bytes([0, 1]) == 1);
        let strides = (swap || self.is_fortran).then(|| self.byte_strides());
        let (mut shape, mut written) = (self.shape.clone(), 0);
        // Neighbours go in one copy. In Fortran order they share cache lines, too.
        for run in indices.chunk_by(|index, next| index + 1 == *next) {
            let len = run.len() * sample_bytes;
            if let Some(strides) = &strides {
                shape[0] = run.len();
                let start = run[0] * strides[0] as usize;
                let samples = Strided::new(data, self.dtype, &shape, strides, start)?;
                let samples = if swap {
                    samples.byte_swapped()
                } else {
                    samples
                };
                samples.copy_to(&mut tensor.as_bytes_mut()?[written..][..len], total)?;
            } else {
                tensor.write_at(written, &data[run[0] * sample_bytes..][..len])?;
            }
            written += len;
        }
        Ok(())
    }

    /// For an array that is not empty, so that no product exceeds its size.
    fn byte_strides(&self) -> Vec<isize> {
        let stride = |axis: usize| {
            let faster_axes = match self.is_fortran {
                true => &self.shape[..axis],
                false => &self.shape[axis + 1..],
            };
            (faster_axes.iter().product::<usize>() * self.dtype.size()) as isize
        };
        (0..self.shape.len()).map(stride).collect()
    }
}
