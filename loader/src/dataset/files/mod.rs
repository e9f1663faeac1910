//! Memory-mapped `.npy`, `.npz` and `.safetensors` files as a dataset.

mod array;
mod field;
mod foreign;
mod inputs;
mod join;
mod naming;
mod npy;
mod npz;
mod safetensors;

use std::fs::{self, File};
use std::path::Path;
use std::sync::Arc;

use memmap2::Mmap;
use pinlane::{BatchMut, DType, Result};

use super::{Context, Dataset, DatasetResult};
use crate::error::ensure;
use array::{Array, Storage};
pub use field::FileField;
use inputs::Input;
use join::OpenFile;
use naming::Selection;

/// Arrays in `.npy`, `.npz` and `.safetensors` files, whose first axis counts the samples.
///
/// Each array is a field of the batch, named after its `.npy` file's stem or its key, and so is each
/// member of a structured array. Arrays of one name are shards, joined in the natural order of their
/// paths (2 before 10). Batches are in C order and the machine's byte order, whatever the file's.
/// Strings arrive as a list, and dates as `int64` counts of their unit.
///
/// The files are mapped, except that compressed arrays are unpacked into memory. Clones share both.
///
/// ```no_run
/// use pinlane_loader::FileDataset;
///
/// let pair = FileDataset::open(["image.npy", "label.npy"])?;
/// let shards = FileDataset::open(["image=train/image-*.npy", "label=train/label-*.npy"])?;
/// let picked = FileDataset::open_fields(["mnist.npz"], ["x_train", "y_train"])?;
/// # Ok::<(), pinlane_loader::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct FileDataset {
    fields: Arc<[FileField]>,
    len: usize,
}

impl FileDataset {
    /// Opens files, folders of shards, and `NAME=PATTERN`s. The files must not be changed or
    /// shortened while the dataset lives.
    pub fn open(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Self> {
        Self::open_fields(paths, [""; 0])
    }

    /// Like [`open`](Self::open), with only the named fields, in that order. No names pick all.
    /// This is what messages mean by `--fields`.
    pub fn open_fields(
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
        names: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self> {
        let mut selection = Selection::new(names.into_iter().map(Into::into).collect());
        let mut files = Vec::new();
        for (number, argument) in paths.into_iter().enumerate() {
            let argument = argument.as_ref();
            let inputs = inputs::expand(argument, number);
            for input in inputs.map_err(|error| error.context(argument.display()))? {
                let path = input.path.clone();
                let file = open_file(input, &mut selection);
                files.push(file.map_err(|error| error.context(path.display()))?);
            }
        }
        ensure!(
            !files.is_empty(),
            InvalidInput,
            "a file dataset needs at least one file"
        );
        let arrays = files.iter().flat_map(|file| &file.arrays);
        selection.check(arrays.map(|array| &array.name[..]))?;
        let mut fields = join::join(files)?;
        ensure!(!fields.is_empty(), InvalidData, "the files hold no array");
        fields.sort_by_key(|field| selection.place(field.name()));
        let (len, fields) = (fields[0].len(), fields.into());
        Ok(Self { fields, len })
    }

    /// Every field, in the order of a batch.
    pub fn schema(&self) -> &[FileField] {
        &self.fields
    }

    /// Each tensor's name, dtype and the shape of one sample, in the order of a batch. Fields of
    /// strings are no tensors, and only [`schema`](Self::schema) lists them.
    pub fn fields(&self) -> impl ExactSizeIterator<Item = (&str, DType, &[usize])> {
        let fields = self.fields.iter();
        let tensors = fields.filter_map(|it| Some((it.name(), it.dtype()?, it.sample_shape())));
        tensors.collect::<Vec<_>>().into_iter()
    }
}

/// The contents decide the format, not the name.
fn open_file(input: Input, selection: &mut Selection) -> Result<OpenFile> {
    // Opening a named pipe would wait for a writer.
    let is_file = fs::metadata(&input.path)?.is_file();
    ensure!(is_file, InvalidInput, "it is not a regular file");
    // SAFETY: the mapping is read-only and its bytes are only copied. That nobody changes the
    // file meanwhile cannot be enforced, and is the documented condition of `FileDataset::open`.
    let file = Arc::new(Storage::Mapped(unsafe {
        Mmap::map(&File::open(&input.path)?)
    }?));
    ensure!(!file.is_empty(), InvalidData, "the file is empty");

    let (given_name, mut is_nameless) = (input.given_name(), false);
    let arrays = if npy::is_npy(&file) {
        let (plain, prefix) = (&input.array_name()[..], given_name.unwrap_or_default());
        let arrays = npy::parse(
            &file,
            0..file.len(),
            &npy::Names { plain, prefix },
            selection,
        )?;
        is_nameless = arrays.iter().all(|array| array.name == plain);
        arrays
    } else if npz::is_zip(&file) {
        npz::parse(&file, given_name, selection)?
    } else if let Some(header_len) = safetensors::header_len(&file) {
        safetensors::parse(&file, header_len, given_name, selection)?
    } else {
        return Err(foreign::refusal(&file));
    };
    arrays.iter().try_for_each(Array::check)?;
    Ok(OpenFile {
        input,
        arrays,
        is_nameless,
    })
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
        for field in self.fields.iter() {
            field.fill(indices, batch)?;
        }
        Ok(())
    }
}
