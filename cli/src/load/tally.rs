//! Counts what arrives.

use std::collections::BTreeMap;

use crc32fast::Hasher;
use pinlane::{Batch, Result, Tensor, Value};

use super::report::Field;

pub(super) struct Tally {
    /// Each field's name and checksum.
    fields: Vec<(String, Hasher)>,
    has_checksums: bool,
    pub samples: u64,
}

impl Tally {
    pub fn new(fields: &[Field], has_checksums: bool) -> Self {
        let fields = fields.iter().map(|it| (it.name.clone(), Hasher::new()));
        Self {
            fields: fields.collect(),
            has_checksums,
            samples: 0,
        }
    }

    pub fn add(&mut self, batch: &Batch) -> Result<()> {
        let field = |name: &str| batch.value().get(name).unwrap_or(&Value::None);
        self.samples += match self.fields.first().map(|(name, _)| field(name)) {
            Some(Value::Tensor(tensor)) => tensor.shape().first().map_or(0, |&n| n as u64),
            Some(Value::List(strings)) => strings.len() as u64,
            _ => 0,
        };
        if self.has_checksums {
            for (name, checksum) in &mut self.fields {
                hash(field(name), checksum)?;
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

/// A zero byte ends each string, so that the checksum sees where.
fn hash(value: &Value<Tensor>, checksum: &mut Hasher) -> Result<()> {
    match value {
        Value::Tensor(tensor) if tensor.device().is_cpu() && tensor.layout().is_contiguous() => {
            checksum.update(tensor.as_bytes()?);
        }
        Value::Tensor(tensor) => checksum.update(&tensor.to_bytes()?),
        Value::Str(text) => checksum.update(&[text.as_bytes(), &[0]].concat()),
        Value::Bytes(bytes) => checksum.update(&[&bytes[..], &[0]].concat()),
        Value::List(items) => items.iter().try_for_each(|item| hash(item, checksum))?,
        _ => {}
    }
    Ok(())
}
