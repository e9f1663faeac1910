//! NumPy's `.npz` format: a zip archive of `.npy` files.

use std::collections::HashMap;
use std::io::{Cursor, Read};
use std::ops::Range;
use std::sync::Arc;

use pinlane::{Error, Result};
use zip::result::ZipError;
use zip::{CompressionMethod, ZipArchive};

use super::array::{Array, Storage, check_length};
use super::naming::{Selection, keyed, pattern};
use super::{foreign, npy};
use crate::error::{ensure, fault};

type Archive<'a> = ZipArchive<Cursor<&'a [u8]>>;

/// An archive ends with this signature, 18 more bytes and its comment.
const END_SIGNATURE: &[u8] = b"PK\x05\x06";
const END_LEN: usize = 22;

pub(super) fn is_zip(bytes: &[u8]) -> bool {
    bytes.starts_with(b"PK\x03\x04") || bytes.starts_with(END_SIGNATURE)
}

/// The archive's arrays, in the order in which they were saved.
pub(super) fn parse(
    file: &Arc<Storage>,
    given_name: Option<&str>,
    selection: &mut Selection,
) -> Result<Vec<Array>> {
    let mut archive = ZipArchive::new(Cursor::new(&file[..])).map_err(damaged)?;
    let names = archive.file_names().map(|name| name.map(String::from));
    let names: Vec<_> = names.collect::<Result<_, _>>().map_err(damaged)?;
    foreign::check_archive(&names)?;
    check_is_whole(&mut archive, file)?;

    // Zip tools add entries for folders, and macOS adds hidden ones for its metadata.
    let is_data = |name: &str| !name.ends_with('/') && !name.starts_with("__MACOSX/");
    let count = names.iter().filter(|name| is_data(name)).count();
    let mut arrays = Vec::new();
    for (index, member) in names.iter().enumerate().filter(|it| is_data(it.1)) {
        let key = member.strip_suffix(".npy").unwrap_or(member);
        let name = &keyed(given_name, key, count);
        if !selection.looks_into(name) {
            continue;
        }
        let mut read = || {
            let (storage, range) = contents(&mut archive, index, file)?;
            ensure!(
                !range.is_empty() && npy::is_npy(&storage[range.clone()]),
                Unsupported,
                "it is not a .npy array; leave it out with --fields"
            );
            let (plain, prefix) = (name, name);
            npy::parse(&storage, range, &npy::Names { plain, prefix }, selection)
        };
        arrays.extend(read().map_err(|error| error.context(member))?);
    }
    if selection.takes_all() {
        check_not_a_folder_of_shards(&arrays)?;
    }
    Ok(arrays)
}

/// A zip tool has made such an archive, so its names were those of files and not chosen as keys.
fn check_not_a_folder_of_shards(arrays: &[Array]) -> Result<()> {
    let mut seen = HashMap::new();
    for array in arrays
        .iter()
        .filter(|it| it.name.contains('/') && !it.shape.is_empty())
    {
        let key = (pattern(&array.name), array.sample_type());
        let (first, second) = (*seen.entry(key).or_insert(&array.name), &array.name);
        ensure!(
            first == second,
            InvalidInput,
            "{first:?} and {second:?} differ only in a number. If they are shards, unzip the \
             archive and load the folder; if they are fields, name them with --fields"
        );
    }
    Ok(())
}

/// Readers of zip files pass over other data before or after the archive, and over repeated names.
fn check_is_whole(archive: &mut Archive, file: &[u8]) -> Result<()> {
    let end = file.len().saturating_sub(END_LEN + archive.comment().len());
    ensure!(
        file[end..].starts_with(END_SIGNATURE),
        InvalidData,
        "more bytes follow the end of the archive; save it again with one call of numpy.savez"
    );
    ensure!(
        !archive.has_duplicate_names(),
        InvalidData,
        "several of its arrays have one name; save each shard as a file of its own"
    );
    let is_first = |index| {
        archive
            .by_index_data(index)
            .is_ok_and(|it| it.header_start() == 0)
    };
    ensure!(
        (0..archive.len()).any(is_first),
        InvalidData,
        "it holds several archives, from several calls of numpy.savez; save each as a file of its own"
    );
    Ok(())
}

/// A member's bytes: in place, unless it is compressed.
fn contents(
    archive: &mut Archive,
    index: usize,
    file: &Arc<Storage>,
) -> Result<(Arc<Storage>, Range<usize>)> {
    let mut member = archive.by_index(index).map_err(damaged)?;
    let len = usize::try_from(member.size()).unwrap_or(usize::MAX);
    if let (CompressionMethod::Stored, Some(start)) = (member.compression(), member.data_start()) {
        check_length(file.len(), u128::from(start) + len as u128, "its data")?;
        return Ok((Arc::clone(file), start as usize..start as usize + len));
    }
    let mut bytes = Vec::new();
    ensure!(
        bytes.try_reserve_exact(len).is_ok(),
        OutOfMemory,
        "there is no memory to unpack its {len} bytes; unzip the archive, and load the folder"
    );
    // Reading to the end checks the member's CRC.
    let read = (&mut member).take(len as u64 + 1).read_to_end(&mut bytes);
    let read = read.map_err(|error| damaged(error.into()))?;
    ensure!(
        read == len,
        InvalidData,
        "it does not unpack to the {len} bytes that it should"
    );
    Ok((Arc::new(Storage::Unpacked(bytes)), 0..len))
}

fn damaged(error: ZipError) -> Error {
    match error {
        ZipError::UnsupportedArchive(_) | ZipError::CompressionMethodNotSupported(_) => {
            fault!(
                Unsupported,
                "{error}; unzip the archive, and load the folder"
            )
        }
        _ => fault!(
            InvalidData,
            "the zip archive is damaged or truncated: {error}"
        ),
    }
}
