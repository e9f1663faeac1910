//! Memory-mapped `.npy` and `.safetensors` files as a dataset.

mod array;
mod npy;
mod safetensors;

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::Mmap;
use pinlane::{BatchMut, DType, Result};

use super::{Context, Dataset, DatasetResult};
use crate::error::{ensure, fault};
use array::Array;

/// Arrays in `.npy` and `.safetensors` files, whose first axis counts the samples.
///
/// Each array is a field of the batch, named after its `.npy` file's stem or its safetensors key.
/// Batches are in C order and the machine's byte order, whatever the file's. The files are mapped,
/// not read, and clones share the mappings.
#[derive(Clone, Debug)]
pub struct FileDataset {
    fields: Arc<[Field]>,
    len: usize,
}

#[derive(Debug)]
struct Field {
    file: Arc<MappedFile>,
    array: Array,
}

#[derive(Debug)]
struct MappedFile {
    path: PathBuf,
    bytes: Mmap,
}

impl MappedFile {
    fn open(path: &Path) -> Result<Self> {
        // Opening a named pipe would wait for a writer.
        let is_file = fs::metadata(path)?.is_file();
        ensure!(is_file, InvalidInput, "it is not a regular file");
        // SAFETY: the mapping is read-only and its bytes are only copied. That nobody changes the
        // file meanwhile cannot be enforced, and is the documented condition of `FileDataset::open`.
        let bytes = unsafe { Mmap::map(&File::open(path)?) }?;
        let path = path.into();
        Ok(Self { path, bytes })
    }

    /// The contents decide the format, not the name.
    fn arrays(&self) -> Result<Vec<Array>> {
        let bytes = &self.bytes[..];
        ensure!(!bytes.is_empty(), InvalidData, "the file is empty");
        let arrays = if bytes.starts_with(npy::MAGIC) || npy::MAGIC.starts_with(bytes) {
            let stem = self.path.file_stem().unwrap_or_default();
            vec![npy::parse(bytes, stem.to_string_lossy().into())?]
        } else if let Some(header_len) = safetensors::header_len(bytes) {
            safetensors::parse(bytes, header_len)?
        } else if bytes.starts_with(b"PK") {
            let why = "it is a zip archive such as .npz, which cannot be mapped; unpack it";
            return Err(fault!(Unsupported, "{why}"));
        } else {
            let why = "it is neither a .npy nor a .safetensors file, or it is truncated";
            return Err(fault!(InvalidData, "{why}"));
        };
        arrays.iter().try_for_each(|a| a.check(bytes.len()))?;
        Ok(arrays)
    }
}

fn fields_of(path: &Path) -> Result<Vec<Field>> {
    let file = Arc::new(MappedFile::open(path)?);
    let field = |array| {
        let file = Arc::clone(&file);
        Field { file, array }
    };
    Ok(file.arrays()?.into_iter().map(field).collect())
}

impl FileDataset {
    /// Maps the files, which must not be changed or shortened while the dataset lives.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        let mut fields = Vec::new();
        for path in paths {
            let path = path.as_ref();
            fields.extend(fields_of(path).map_err(|error| error.context(path.display()))?);
        }
        let no_files = || fault!(InvalidInput, "a file dataset needs at least one file");
        let first = fields.first().ok_or_else(no_files)?;
        let len = first.array.samples();
        let mut sources = HashMap::new();
        for Field { file, array } in &fields {
            let (path, name) = (file.path.display(), &array.name);
            ensure!(
                array.samples() == len,
                InvalidData,
                "the fields differ in length: {name:?} in {path} has {} samples, but {:?} in {} has {len}",
                array.samples(),
                first.array.name,
                first.file.path.display()
            );
            if let Some(other) = sources.insert(name, file.path.display()) {
                return Err(fault!(
                    InvalidInput,
                    "both {other} and {path} have a field named {name:?}"
                ));
            }
        }
        let fields = fields.into();
        Ok(Self { fields, len })
    }

    /// Each field's name, dtype and the shape of one sample, in the order of a batch.
    pub fn fields(&self) -> impl ExactSizeIterator<Item = (&str, DType, &[usize])> {
        let arrays = self.fields.iter().map(|field| &field.array);
        arrays.map(|array| (&array.name[..], array.dtype, &array.shape[1..]))
    }
}

impl Dataset for FileDataset {
    fn len(&self) -> usize {
        self.len
    }

    fn fill(
        &mut self,
        indices: &[usize],
        batch: &mut BatchMut<'_>,
        _: &mut Context,
    ) -> DatasetResult {
        if let Some(index) = indices.iter().find(|&&index| index >= self.len) {
            return Err(format!("index {index} is outside {} samples", self.len).into());
        }
        for Field { file, array } in self.fields.iter() {
            let mut tensor = batch.reserve(array.layout(indices.len())?)?;
            array.gather(&file.bytes, indices, &mut tensor)?;
            batch.insert(&array.name, tensor)?;
        }
        Ok(())
    }
}
