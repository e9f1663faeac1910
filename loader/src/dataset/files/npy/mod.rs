//! NumPy's `.npy` format, versions 1 to 3.

mod descr;
mod literal;

use std::ops::Range;
use std::sync::Arc;

use pinlane::Result;

use super::array::{Array, Storage, check_length, dense_strides};
use super::naming::{Selection, dotted};
use crate::error::{ensure, fault};
use descr::Record;
use literal::Literal;

const MAGIC: &[u8] = b"\x93NUMPY";

/// Whether `bytes`, which are not empty, start as this format does or were cut inside its magic.
pub(super) fn is_npy(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC) || MAGIC.starts_with(bytes)
}

/// What the arrays of one `.npy` file are called.
pub(super) struct Names<'a> {
    pub plain: &'a str,
    /// What comes before the name of a structure's member. It may be empty.
    pub prefix: &'a str,
}

/// The arrays in `range` of `storage`. Each call of `numpy.save` on an open file added a part.
pub(super) fn parse(
    storage: &Arc<Storage>,
    range: Range<usize>,
    names: &Names,
    selection: &mut Selection,
) -> Result<Vec<Array>> {
    let file = &storage[range.clone()];
    let (mut arrays, mut at) = (Vec::new(), 0);
    loop {
        let header = Header::read(file, at)?;
        let size = header.record.size;
        let item_strides = dense_strides(&header.shape, size.unwrap_or(0), header.is_fortran);
        for member in header.record.members {
            let name = match member.name.is_empty() {
                true => names.plain.into(),
                false => dotted(names.prefix, &member.name),
            };
            // A member of unknown size hides where the others lie.
            if !selection.takes(&name) && (size.is_some() || member.name.is_empty()) {
                continue;
            }
            let refuse = |why| match member.name.is_empty() {
                true => fault!(Unsupported, "{why}"),
                false => fault!(Unsupported, "member {name:?}: {why}"),
            };
            arrays.push(Array {
                element: member.element.map_err(refuse)?,
                name,
                shape: [&header.shape[..], &member.shape].concat(),
                strides: [&item_strides[..], &member.strides].concat(),
                start: (range.start + header.end).saturating_add(member.offset),
                is_swapped: member.is_swapped,
                storage: Arc::clone(storage),
            });
        }
        let Some(size) = size else { return Ok(arrays) };
        let shape = &header.shape;
        let len = match shape.contains(&0) {
            true => Some(0),
            false => shape.iter().try_fold(size, |len, &n| len.checked_mul(n)),
        };
        let len = len.ok_or_else(|| fault!(InvalidData, "its shape {shape:?} is impossible"))?;
        check_length(file.len(), header.end as u128 + len as u128, "its data")?;
        at = header.end + len;
        if at == file.len() {
            return Ok(arrays);
        }
        ensure!(
            is_npy(&file[at..]),
            InvalidData,
            "its data of shape {shape:?} ends at byte {at}, but {} more bytes follow that are no \
             array. If data was appended, add it with numpy.save on the open file instead",
            file.len() - at
        );
    }
}

struct Header {
    record: Record,
    shape: Vec<usize>,
    is_fortran: bool,
    /// Where the data starts.
    end: usize,
}

impl Header {
    fn read(file: &[u8], at: usize) -> Result<Self> {
        // The shortest file that NumPy can write is longer than the longest prelude.
        check_length(file.len(), at as u128 + 12, "its header's length")?;
        let head = &file[at..];
        let (prelude, len) = match (head[6], head[7]) {
            (1, 0) => (10, [head[8], head[9], 0, 0]),
            (2 | 3, 0) => (12, [head[8], head[9], head[10], head[11]]),
            (major, minor) => {
                return Err(fault!(
                    Unsupported,
                    "its .npy format version is {major}.{minor}; versions 1.0 to 3.0 can be read"
                ));
            }
        };
        let end = (at + prelude) as u128 + u128::from(u32::from_le_bytes(len));
        check_length(file.len(), end, "its header")?;
        let bytes = &file[at + prelude..end as usize];
        let text: String = match head[6] {
            3 => String::from_utf8_lossy(bytes).into(),
            // The older versions are in Latin-1.
            _ => bytes.iter().copied().map(char::from).collect(),
        };
        Self::parse(&text, end as usize).ok_or_else(|| {
            let shown: String = text.trim_end().chars().take(200).collect();
            fault!(InvalidData, "its header is malformed: {shown:?}")
        })
    }

    fn parse(text: &str, end: usize) -> Option<Self> {
        let dict = Literal::parse(text)?;
        let &Literal::Bool(is_fortran) = dict.get("fortran_order")? else {
            return None;
        };
        let shape = dict.get("shape")?.as_shape()?;
        (shape.len() <= pinlane::limits::MAX_RANK).then_some(Self {
            record: Record::parse(dict.get("descr")?)?,
            shape,
            is_fortran,
            end,
        })
    }
}
