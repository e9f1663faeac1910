//! Counts what arrives.

use std::collections::BTreeMap;

use crc32fast::Hasher;
use pinlane::{Batch, Result};

pub(super) struct Tally {
    /// Each field's name and checksum.
    fields: Vec<(String, Hasher)>,
    has_checksums: bool,
    pub samples: u64,
}

impl Tally {
    pub fn new(fields: Vec<String>, has_checksums: bool) -> Self {
        let fields = fields.into_iter().map(|name| (name, Hasher::new()));
        Self {
            fields: fields.collect(),
            has_checksums,
            samples: 0,
        }
    }

    pub fn add(&mut self, batch: &Batch) -> Result<()> {
        if let Some((name, _)) = self.fields.first() {
            self.samples += batch.tensor(name)?.shape().first().map_or(0, |&n| n as u64);
        }
        if self.has_checksums {
            for (name, checksum) in &mut self.fields {
                let tensor = batch.tensor(name)?;
                match tensor.device().is_cpu() && tensor.layout().is_contiguous() {
                    true => checksum.update(tensor.as_bytes()?),
                    false => checksum.update(&tensor.to_bytes()?),
                }
            }
        }
        Ok(())
    }

    pub fn checksums(self) -> Option<BTreeMap<String, u32>> {
        let fields = self.fields.into_iter();
        let checksums = fields.map(|(name, checksum)| (name, checksum.finalize()));
        self.has_checksums.then(|| checksums.collect())
    }
}
