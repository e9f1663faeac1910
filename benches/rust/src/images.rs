//! The image workload: batches of 256 x 3 x 224 x 224 bytes, from a source of 155 MB.

use crate::Result;
use pinlane::{Batch, BatchMut, Value};
use pinlane_loader::{Collate, Context, Dataset, DatasetResult};
use shared_memory::ShmemConf;

pub const BATCH_SIZE: usize = 256;
const SAMPLE_LEN: usize = 3 * 224 * 224;
pub const BATCH_LEN: usize = BATCH_SIZE * SAMPLE_LEN;
/// A prime, so that consecutive batches differ and a stale buffer fails the check.
const DISTINCT: usize = 1031;

pub struct Source(Vec<u8>);

impl Source {
    pub fn new() -> Self {
        let mut bytes = vec![0; DISTINCT * SAMPLE_LEN];
        for (index, word) in bytes.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            *word = (index as u64)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .to_le_bytes();
        }
        Self(bytes)
    }

    fn sample(&self, index: usize) -> &[u8] {
        &self.0[index % DISTINCT * SAMPLE_LEN..][..SAMPLE_LEN]
    }

    pub fn collate(&self, first: usize, into: &mut [u8], streaming: bool) {
        for (row, sample) in into.as_chunks_mut::<SAMPLE_LEN>().0.iter_mut().enumerate() {
            pinlane::copy_bytes(
                sample,
                self.sample(first + row),
                if streaming { BATCH_LEN } else { 0 },
            );
        }
    }

    /// Compares the first and the last sample of batch `number`.
    pub fn check(&self, number: usize, batch: &[u8]) -> Result {
        let is_right = |row| {
            batch[row * SAMPLE_LEN..][..SAMPLE_LEN] == *self.sample(number * BATCH_SIZE + row)
        };
        match is_right(0) && is_right(BATCH_SIZE - 1) {
            true => Ok(()),
            false => Err(format!("batch {number} is wrong").into()),
        }
    }

    /// Checks what [`Images`] made, and frees it.
    pub fn consume(&self, number: usize, batch: Batch) -> Result {
        let Value::Str(name) = batch.value() else {
            return self.check(number, batch.tensor("image")?.as_slice()?);
        };
        let mut segment = ShmemConf::new().os_id(name).open()?;
        segment.set_owner(true);
        // SAFETY: the worker has finished with the segment.
        self.check(number, unsafe { segment.as_slice() })
    }
}

struct Images {
    source: Source,
    /// Whether each batch goes in a new segment, of which only the name is sent.
    fresh_segments: bool,
}

impl Dataset for Images {
    fn len(&self) -> usize {
        1 << 40
    }

    fn fill(
        &mut self,
        indices: &[usize],
        batch: &mut BatchMut<'_>,
        _: &mut Context,
    ) -> DatasetResult {
        if !self.fresh_segments {
            let samples = indices.iter().map(|&index| self.source.sample(index));
            return Ok(batch.stack("image", [3, 224, 224], samples)?);
        }
        let name = segment_name(std::os::unix::process::parent_id(), indices[0] / BATCH_SIZE);
        let mut segment = ShmemConf::new().os_id(&name).size(BATCH_LEN).create()?;
        segment.set_owner(false);
        // The kernel has just zeroed each page, so it is in the cache and a plain copy is the faster.
        // SAFETY: nobody else knows of the segment yet.
        self.source
            .collate(indices[0], unsafe { segment.as_slice_mut() }, false);
        batch.set(name);
        Ok(())
    }
}

pub fn segment_name(consumer: u32, batch: usize) -> String {
    format!("bench-{consumer}-{batch}")
}

pub fn serve(target: &str) -> Result {
    let fresh_segments = target == "segment";
    pinlane_loader::serve(Images {
        source: Source::new(),
        fresh_segments,
    })?;
    Ok(())
}
