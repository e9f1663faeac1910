//! The header of the `.safetensors` format.

use std::sync::Arc;

use pinlane::{DType, Result};
use safetensors::tensor::{Dtype, Metadata};

use super::array::{Array, Element, Storage, check_length, dense_strides};
use super::naming::{Selection, keyed};
use crate::error::{ensure, fault};

/// The header's length comes first, in this many bytes.
const PRELUDE: usize = 8;
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The header's length, if the file starts as this format does. It has no magic number.
pub(super) fn header_len(file: &[u8]) -> Option<usize> {
    let (prelude, header) = file.split_first_chunk::<PRELUDE>()?;
    let len = u64::from_le_bytes(*prelude);
    let is_json = header.trim_ascii_start().starts_with(b"{");
    (is_json && len <= MAX_HEADER_BYTES).then_some(len as usize)
}

/// The file's tensors, in the order of their keys.
pub(super) fn parse(
    file: &Arc<Storage>,
    header_len: usize,
    given_name: Option<&str>,
    selection: &mut Selection,
) -> Result<Vec<Array>> {
    let data = PRELUDE + header_len;
    check_length(file.len(), data as u128, "its header")?;
    let header: Metadata = serde_json::from_slice(&file[PRELUDE..data])
        .map_err(|error| fault!(InvalidData, "its header is malformed: {error}"))?;
    let end = data as u128 + header.data_len() as u128;
    check_length(file.len(), end, "its data")?;
    ensure!(
        end == file.len() as u128,
        InvalidData,
        "its data ends at byte {end}, but the file has {}",
        file.len()
    );
    let mut arrays = Vec::new();
    let tensors = header.tensors();
    ensure!(!tensors.is_empty(), InvalidData, "it holds no tensor");
    for (key, info) in &tensors {
        let name = keyed(given_name, key, tensors.len());
        if !selection.takes(&name) {
            continue;
        }
        let Some(dtype) = dtype(info.dtype) else {
            let dtype = info.dtype;
            return Err(fault!(
                Unsupported,
                "{name:?} has the dtype {dtype}, which has less than a byte for each element; save it as uint8, or leave it out with --fields"
            ));
        };
        arrays.push(Array {
            name,
            element: Element::Number(dtype),
            shape: info.shape.clone(),
            start: data + info.data_offsets.0,
            strides: dense_strides(&info.shape, dtype.size(), false),
            is_swapped: u16::from_ne_bytes([1, 0]) != 1,
            storage: Arc::clone(file),
        });
    }
    arrays.sort_by(|a, b| a.name.cmp(&b.name));
    Ok(arrays)
}

fn dtype(dtype: Dtype) -> Option<DType> {
    Some(match dtype {
        Dtype::BOOL => DType::Bool,
        Dtype::U8 => DType::U8,
        Dtype::U16 => DType::U16,
        Dtype::U32 => DType::U32,
        Dtype::U64 => DType::U64,
        Dtype::I8 => DType::I8,
        Dtype::I16 => DType::I16,
        Dtype::I32 => DType::I32,
        Dtype::I64 => DType::I64,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        Dtype::F32 => DType::F32,
        Dtype::F64 => DType::F64,
        Dtype::C64 => DType::Complex64,
        Dtype::F8_E4M3 => DType::F8E4M3Fn,
        Dtype::F8_E4M3FNUZ => DType::F8E4M3Fnuz,
        Dtype::F8_E5M2 => DType::F8E5M2,
        Dtype::F8_E5M2FNUZ => DType::F8E5M2Fnuz,
        Dtype::F8_E8M0 => DType::F8E8M0Fnu,
        _ => return None,
    })
}
