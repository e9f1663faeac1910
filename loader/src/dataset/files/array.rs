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
        if !swap && !self.is_fortran {
            let mut written = 0;
            for run in indices.chunk_by(|index, next| index + 1 == *next) {
                let bytes = &data[run[0] * sample_bytes..][..run.len() * sample_bytes];
                tensor.write_at(written, bytes)?;
                written += bytes.len();
            }
            return Ok(());
        }
        let strides = self.byte_strides();
        let targets = tensor.as_bytes_mut()?.chunks_exact_mut(sample_bytes);
        for (&index, target) in indices.iter().zip(targets) {
            let start = index * strides[0] as usize;
            let sample = Strided::new(data, self.dtype, &self.shape[1..], &strides[1..], start)?;
            let sample = if swap { sample.byte_swapped() } else { sample };
            sample.copy_to(target, total)?;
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
