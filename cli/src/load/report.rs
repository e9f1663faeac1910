//! What `pinlane load` prints.

use std::collections::BTreeMap;
use std::io::{self, Write};

use pinlane_loader::FileField;
use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Field {
    pub name: String,
    pub dtype: String,
    /// Of one sample.
    pub shape: Vec<usize>,
}

impl From<&FileField> for Field {
    fn from(field: &FileField) -> Self {
        Self {
            name: field.name().into(),
            dtype: field.type_name().into(),
            shape: field.sample_shape().into(),
        }
    }
}

/// The field names are those of `--json`.
#[derive(Serialize)]
pub(super) struct Report {
    pub route: &'static str,
    pub reason: String,
    pub device: String,
    pub workers: usize,
    pub rank: usize,
    pub world_size: usize,
    pub fields: Vec<Field>,
    pub batches: u64,
    pub samples: u64,
    pub bytes: u64,
    pub seconds: f64,
    pub batches_per_s: f64,
    pub gb_per_s: f64,
    pub start_seconds: f64,
    pub wait_seconds: f64,
    pub bottleneck: Option<String>,
    pub peak_arena_bytes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub crc32: Option<BTreeMap<String, u32>>,
}

impl Report {
    pub fn print(&self, as_json: bool, out: &mut impl Write) -> io::Result<()> {
        let text = match as_json {
            true => serde_json::to_string(self)? + "\n",
            false => self.table(),
        };
        out.write_all(text.as_bytes())
    }

    fn table(&self) -> String {
        let mut text = String::new();
        let mut row = |name: &str, value: String| text += &format!("{name:<11} {value}\n");
        let size = |bytes| indicatif::DecimalBytes(bytes);
        row("route", format!("{} ({})", self.route, self.reason));
        row("device", self.device.clone());
        if self.world_size > 1 {
            row("rank", format!("{} of {}", self.rank, self.world_size));
        }
        let (workers, start) = (self.workers, self.start_seconds);
        row("workers", format!("{workers}, ready in {start:.2} s"));
        for Field { name, dtype, shape } in &self.fields {
            row("field", format!("{name}: {dtype} {shape:?}"));
        }
        let (batches, samples, bytes) = (self.batches, self.samples, size(self.bytes));
        let loaded = format!("{batches} batches, {samples} samples, {bytes}");
        row("loaded", format!("{loaded} in {:.2} s", self.seconds));
        let shared = size(self.peak_arena_bytes);
        row("memory", format!("{shared} shared at most"));
        if let Some(bottleneck) = &self.bottleneck {
            row("bottleneck", bottleneck.clone());
        }
        for (name, crc32) in self.crc32.iter().flatten() {
            row("crc32", format!("{crc32:08x} {name}"));
        }
        let (batches, gigabytes) = (self.batches_per_s, self.gb_per_s);
        row(
            "speed",
            format!("{batches:.1} batches/s, {gigabytes:.2} GB/s"),
        );
        text
    }
}
