//! The header of NumPy's `.npy` format, versions 1 to 3.

use pinlane::{DType, Result};

use super::array::{Array, check_length};
use crate::error::{ensure, fault};

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";

pub(super) fn parse(file: &[u8], name: String) -> Result<Array> {
    // The shortest file that NumPy can write is longer than the longest prelude.
    check_length(file.len(), 12, "its header's length")?;
    let (prelude, header_len) = match (file[6], file[7]) {
        (1, 0) => (10, u32::from_le_bytes([file[8], file[9], 0, 0])),
        (2 | 3, 0) => (
            12,
            u32::from_le_bytes([file[8], file[9], file[10], file[11]]),
        ),
        (major, minor) => {
            return Err(fault!(
                Unsupported,
                "its .npy format version is {major}.{minor}; versions 1.0 to 3.0 can be read"
            ));
        }
    };
    check_length(
        file.len(),
        prelude as u128 + u128::from(header_len),
        "its header",
    )?;
    let start = prelude + header_len as usize;
    let text = String::from_utf8_lossy(&file[prelude..start]);
    let Some(header) = Header::parse(&text) else {
        let shown: String = text.trim_end().chars().take(200).collect();
        return Err(fault!(InvalidData, "its header is malformed: {shown:?}"));
    };
    let Header::Plain {
        descr,
        is_fortran,
        shape,
    } = header
    else {
        return Err(fault!(
            Unsupported,
            "it holds a structured array; save each of its fields as an array of its own"
        ));
    };
    Ok(Array {
        name,
        dtype: dtype(descr)?,
        shape,
        start,
        is_fortran,
        is_big_endian: descr.starts_with('>'),
    })
}

fn dtype(descr: &str) -> Result<DType> {
    let code = descr.trim_start_matches(['<', '>', '|', '=']);
    ensure!(
        !code.starts_with('O'),
        Unsupported,
        "it holds an object array, which is a pickle and not a tensor; save a numeric dtype"
    );
    Ok(match code {
        "b1" | "?" => DType::Bool,
        "u1" => DType::U8,
        "u2" => DType::U16,
        "u4" => DType::U32,
        "u8" => DType::U64,
        "i1" => DType::I8,
        "i2" => DType::I16,
        "i4" => DType::I32,
        "i8" => DType::I64,
        "f2" => DType::F16,
        "f4" => DType::F32,
        "f8" => DType::F64,
        "c8" => DType::Complex64,
        "c16" => DType::Complex128,
        _ => {
            let what = match code.as_bytes().first() {
                Some(b'U' | b'S') => "strings",
                Some(b'M' | b'm') => "dates or durations",
                Some(b'f' | b'c') => "floats of extended precision",
                _ => "elements of an unknown kind",
            };
            return Err(fault!(
                Unsupported,
                "its dtype {descr:?} holds {what}, which a tensor cannot"
            ));
        }
    })
}

/// The Python dict literal that describes the array.
enum Header<'a> {
    Plain {
        descr: &'a str,
        is_fortran: bool,
        shape: Vec<usize>,
    },
    Structured,
}

impl<'a> Header<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let mut text = Scanner(text);
        let (mut descr, mut is_fortran, mut shape) = (None, None, None);
        text.eat("{")?;
        while text.eat("}").is_none() {
            let key = text.string()?;
            text.eat(":")?;
            match key {
                "descr" if text.eat("[").is_some() => return Some(Self::Structured),
                "descr" => descr = Some(text.string()?),
                "fortran_order" => is_fortran = Some(text.boolean()?),
                "shape" => shape = Some(text.tuple()?),
                _ => return None,
            }
            text.eat(",");
        }
        Some(Self::Plain {
            descr: descr?,
            is_fortran: is_fortran?,
            shape: shape?,
        })
    }
}

/// The text that is left to read.
struct Scanner<'a>(&'a str);

impl<'a> Scanner<'a> {
    fn eat(&mut self, token: &str) -> Option<()> {
        self.0 = self.0.trim_start().strip_prefix(token)?;
        Some(())
    }

    fn string(&mut self) -> Option<&'a str> {
        let quote = ["'", "\""].into_iter().find(|q| self.eat(q).is_some())?;
        let (string, rest) = self.0.split_once(quote)?;
        self.0 = rest;
        Some(string)
    }

    fn boolean(&mut self) -> Option<bool> {
        let truth = self.eat("True").map(|()| true);
        truth.or_else(|| self.eat("False").map(|()| false))
    }

    fn tuple(&mut self) -> Option<Vec<usize>> {
        self.eat("(")?;
        let (inside, rest) = self.0.split_once(')')?;
        self.0 = rest;
        // Python 2 wrote long integers as `3L`.
        let number = |text: &str| text.trim().trim_end_matches('L').parse().ok();
        inside.trim().split_terminator(',').map(number).collect()
    }
}
