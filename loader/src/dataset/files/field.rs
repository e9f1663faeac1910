//! One field of a batch: arrays that are joined along their first axis.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use pinlane::{BatchMut, DType, Layout, Result, TensorMut};

use super::array::{Array, Storage};
use crate::error::{ensure, fault};

/// One field of a [`FileDataset`](super::FileDataset)'s batches.
#[derive(Debug)]
pub struct FileField {
    /// Never empty. Only the first may lack samples, and only if it is the only one.
    parts: Vec<Part>,
}

#[derive(Debug)]
struct Part {
    array: Array,
    path: Arc<Path>,
    /// Its samples' indices in the field.
    indices: Range<usize>,
    has_plain_samples: bool,
}

impl FileField {
    /// Its name in a batch.
    pub fn name(&self) -> &str {
        &self.first().name
    }

    /// What it holds, as NumPy would call it: `float32`, `datetime64[s]`, `str` or `bytes`.
    pub fn type_name(&self) -> &str {
        self.first().element.name()
    }

    /// The dtype of its tensor, or `None` for strings, which arrive as a list.
    pub fn dtype(&self) -> Option<DType> {
        let (dtype, width) = self.first().element.stored_as();
        width.is_none().then_some(dtype)
    }

    /// The shape of one sample.
    pub fn sample_shape(&self) -> &[usize] {
        self.first().sample_shape()
    }

    /// Whether it came from a compressed archive, and so takes memory in each process that opens it.
    pub fn is_unpacked(&self) -> bool {
        let is_unpacked = |part: &Part| matches!(*part.array.storage, Storage::Unpacked(_));
        self.parts.iter().any(is_unpacked)
    }

    pub(super) fn new(array: Array, path: Arc<Path>) -> Self {
        let indices = 0..array.samples();
        let parts = vec![Part::new(array, path, indices)];
        Self { parts }
    }

    pub(super) fn append(&mut self, array: Array, path: Arc<Path>) -> Result<()> {
        // An empty shard often has NumPy's default dtype and no other axes, so its type says nothing.
        if array.samples() == 0 {
            return Ok(());
        }
        if self.len() == 0 {
            *self = Self::new(array, path);
            return Ok(());
        }
        let (name, ours, theirs) = (self.name(), self.first().sample_type(), array.sample_type());
        ensure!(
            ours == theirs || *path != *self.parts[0].path,
            InvalidData,
            "{}: several calls of numpy.save wrote it, but its samples of {ours} and of {theirs} \
             cannot be joined; if they are different fields, save them with numpy.savez",
            path.display()
        );
        ensure!(
            ours == theirs,
            InvalidData,
            "the shards of {name:?} cannot be joined: a sample is {ours} in {}, but {theirs} in {}",
            self.parts[0].path.display(),
            path.display()
        );
        let end = self.len().checked_add(array.samples());
        let end = end.ok_or_else(|| fault!(InvalidData, "{name:?} has too many samples"))?;
        self.parts.push(Part::new(array, path, self.len()..end));
        Ok(())
    }

    pub(super) fn len(&self) -> usize {
        self.parts.last().map_or(0, |part| part.indices.end)
    }

    /// Where it came from, for messages.
    pub(super) fn origin(&self) -> String {
        let [first, last] = [0, self.parts.len() - 1].map(|n| &self.parts[n].path);
        match first == last {
            true => first.display().to_string(),
            false => format!("{} to {}", first.display(), last.display()),
        }
    }

    /// Adds the samples at `indices`, which are in range, to `batch`.
    pub(super) fn fill(&self, indices: &[usize], batch: &mut BatchMut<'_>) -> Result<()> {
        let Some(dtype) = self.dtype() else {
            let string = |&index: &usize| {
                let part = self.part_of(index);
                let strings = part.array.strings(index - part.indices.start);
                strings.map_err(|error| error.context(part.path.display()))
            };
            let strings: Vec<_> = indices.iter().map(string).collect::<Result<_>>()?;
            return batch.insert(self.name(), strings);
        };
        let shape = [&[indices.len()], self.sample_shape()].concat();
        let mut tensor = batch.reserve(Layout::new(dtype, shape)?)?;
        self.gather(indices, &mut tensor)?;
        batch.insert(self.name(), tensor)
    }

    /// Copies the samples in C order and this machine's byte order.
    fn gather(&self, indices: &[usize], tensor: &mut TensorMut) -> Result<()> {
        let total = tensor.layout().byte_len();
        if total == 0 {
            return Ok(());
        }
        let (sample_bytes, mut written) = (total / indices.len(), 0);
        // Neighbours go in one copy. In Fortran order they share cache lines, too.
        for run in indices.chunk_by(|index, next| index + 1 == *next) {
            let mut left = run[0]..run[0] + run.len();
            while !left.is_empty() {
                let part = self.part_of(left.start);
                let end = left.end.min(part.indices.end);
                let rows = left.start - part.indices.start..end - part.indices.start;
                let len = rows.len() * sample_bytes;
                let plain = || part.array.plain_bytes(&rows, sample_bytes);
                match part.has_plain_samples.then(plain).flatten() {
                    Some(bytes) => tensor.write_at(written, bytes)?,
                    None => {
                        let target = &mut tensor.as_bytes_mut()?[written..][..len];
                        part.array.view(&rows)?.copy_to(target, total)?;
                    }
                }
                (left.start, written) = (end, written + len);
            }
        }
        Ok(())
    }

    fn first(&self) -> &Array {
        &self.parts[0].array
    }

    fn part_of(&self, index: usize) -> &Part {
        &self.parts[self.parts.partition_point(|part| part.indices.end <= index)]
    }
}

impl Part {
    fn new(array: Array, path: Arc<Path>, indices: Range<usize>) -> Self {
        Self {
            has_plain_samples: array.has_plain_samples(),
            array,
            path,
            indices,
        }
    }
}
