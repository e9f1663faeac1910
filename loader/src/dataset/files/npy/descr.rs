//! What the `descr` of a `.npy` header means, in every spelling that `numpy.dtype` reads.

use std::ffi::c_long;

use pinlane::DType;

use super::super::array::Element;
use super::literal::Literal;

const OBJECTS: &str = "an object array, which is a pickle and not a tensor; save a numeric dtype, \
                       or array.astype(str) for text";
const RAW: &str = "raw bytes, which is how NumPy saves the types of ml_dtypes (bfloat16, float8) \
                   and loses which one it was; save those with safetensors, and other bytes as \
                   array.view('uint8')";
const NARROW: &str = "a float8 of ml_dtypes, which NumPy itself cannot load back; save it with \
                      safetensors, which keeps the exact type";
const EXTENDED: &str = "floats of extended precision, whose layout depends on the machine; save \
                        them as float64 or complex128";
const UNKNOWN: &str = "elements of a kind that NumPy does not have; save a numeric dtype";

/// One item of an array: a single value, or the members of a structure.
pub(super) struct Record {
    pub members: Vec<Member>,
    /// Unknown if a member's is.
    pub size: Option<usize>,
}

pub(super) struct Member {
    /// Empty for a plain array. The names of nested members are joined with dots.
    pub name: String,
    pub offset: usize,
    /// Not empty if each item holds several values of this member.
    pub shape: Vec<usize>,
    pub is_swapped: bool,
    /// The error says what the member holds instead, and what to do.
    pub element: Result<Element, String>,
    /// The distance from one value to the next, for each axis of `shape`.
    pub strides: Vec<usize>,
}

impl Record {
    /// `None` if `descr` is malformed.
    pub fn parse(descr: &Literal) -> Option<Self> {
        match descr {
            Literal::Str(text) => Self::from_text(text),
            Literal::Tuple(pair) => match &pair[..] {
                [descr, shape] => Self::parse(descr)?.repeated(&shape.as_shape()?),
                _ => None,
            },
            Literal::List(fields) => Self::joined(fields.iter().map(Self::named_field)),
            _ => None,
        }
    }

    /// `(name, descr)` or `(name, descr, shape)`, where the name may be `(title, name)`.
    fn named_field(field: &Literal) -> Option<(String, Self)> {
        let (Literal::Tuple(parts) | Literal::List(parts)) = field else {
            return None;
        };
        let name = match parts.first()? {
            Literal::Tuple(title_and_name) => title_and_name.get(1)?,
            name => name,
        };
        let Literal::Str(name) = name else {
            return None;
        };
        let shape = parts.get(2).map_or(Some(vec![]), Literal::as_shape)?;
        let mut record = Self::parse(parts.get(1)?)?.repeated(&shape)?;
        if name.is_empty() && record.size.is_some() {
            // A nameless run of raw bytes is padding.
            record.members.retain(|member| member.element.is_ok());
        }
        Some((name.clone(), record))
    }

    /// Such as `<f4`, `float32`, `(2,3)f4` or `i4,f8`.
    fn from_text(text: &str) -> Option<Self> {
        let mut is_in_shape = false;
        let is_separator = |c| {
            is_in_shape = c == '(' || is_in_shape && c != ')';
            c == ',' && !is_in_shape
        };
        let parts: Vec<_> = text.split(is_separator).map(str::trim).collect();
        if parts.len() > 1 {
            let parts = parts.iter().filter(|part| !part.is_empty()).enumerate();
            return Self::joined(parts.map(|(n, it)| Some((format!("f{n}"), Self::plain(it)?))));
        }
        Self::plain(text)
    }

    fn plain(text: &str) -> Option<Self> {
        let is_order = |c| matches!(c, '<' | '>' | '|' | '=');
        let shaped = text.trim_start_matches(is_order);
        let ordered = shaped.trim_start_matches(|c: char| c.is_ascii_digit() || "(, )".contains(c));
        let shape = match &shaped[..shaped.len() - ordered.len()] {
            "" => vec![],
            shape => Literal::parse(shape)?.as_shape()?,
        };
        let foreign_order = if u16::from_ne_bytes([0, 1]) == 1 {
            '<'
        } else {
            '>'
        };
        let (element, size) = element(ordered.trim_start_matches(is_order));
        let member = Member {
            name: String::new(),
            offset: 0,
            shape: vec![],
            strides: vec![],
            is_swapped: text.contains(foreign_order),
            element: element.map_err(|what| format!("its dtype {text:?} holds {what}")),
        };
        let members = vec![member];
        Self { members, size }.repeated(&shape)
    }

    fn repeated(mut self, shape: &[usize]) -> Option<Self> {
        let Some(mut size) = self.size else {
            return Some(self);
        };
        (shape.len() <= pinlane::limits::MAX_RANK).then_some(())?;
        for &len in shape.iter().rev() {
            for member in &mut self.members {
                member.shape.insert(0, len);
                member.strides.insert(0, size);
            }
            size = size.checked_mul(len)?;
        }
        self.size = Some(size);
        Some(self)
    }

    fn joined(fields: impl Iterator<Item = Option<(String, Self)>>) -> Option<Self> {
        let (mut members, mut size, mut is_sized) = (Vec::new(), 0usize, true);
        for field in fields {
            let (name, record) = field?;
            for mut member in record.members {
                member.name = super::super::naming::dotted(&name, &member.name);
                member.offset = member.offset.checked_add(size)?;
                members.push(member);
            }
            size = size.checked_add(record.size.unwrap_or(0))?;
            is_sized &= record.size.is_some();
        }
        let size = is_sized.then_some(size);
        Some(Self { members, size })
    }
}

/// The element that a code without a byte order stands for, and its size.
fn element(code: &str) -> (Result<Element, &'static str>, Option<usize>) {
    let (code, unit) = code.split_at(code.find('[').unwrap_or(code.len()));
    let (kind, count) = alias(code).unwrap_or_else(|| {
        let mut chars = code.chars();
        let kind = chars.next().unwrap_or('?');
        chars
            .as_str()
            .parse()
            .map_or(('?', 0), |count| (kind, count))
    });
    let number = |family: &str| {
        let name = format!("{family}{}", count.saturating_mul(8));
        name.parse().map(Element::Number).map_err(|_| UNKNOWN)
    };
    let time = |family: &str| Ok(Element::Time(family.to_owned() + &time_unit(unit)));
    let element = match (kind, count) {
        ('M', 8) => time("datetime64"),
        ('m', 8) => time("timedelta64"),
        _ if !unit.is_empty() => Err(UNKNOWN),
        ('b', 1) => Ok(Element::Number(DType::Bool)),
        ('i', _) => number("int"),
        ('u', _) => number("uint"),
        ('f', 1) => Err(NARROW),
        ('f', 12 | 16) | ('c', 24 | 32) => Err(EXTENDED),
        ('f', _) => number("float"),
        ('c', 8 | 16) => number("complex"),
        ('U', width) => return (Ok(Element::Text { width }), width.checked_mul(4)),
        ('S' | 'a', width) => Ok(Element::Bytes { width }),
        ('V', _) => Err(RAW),
        ('O' | 'T', _) => return (Err(OBJECTS), None),
        _ if code.starts_with("float8") || code == "bfloat16" => return (Err(RAW), None),
        _ => Err(UNKNOWN),
    };
    let size = (element != Err(UNKNOWN)).then_some(count);
    (element, size)
}

fn time_unit(unit: &str) -> String {
    unit.replace("[generic]", "").replace('μ', "u")
}

/// The kind and the count that a one-letter code or a type's name stands for.
fn alias(code: &str) -> Option<(char, usize)> {
    Some(match code {
        "?" | "bool" | "bool_" | "bool8" => ('b', 1),
        "b" | "byte" | "int8" => ('i', 1),
        "B" | "ubyte" | "uint8" => ('u', 1),
        "h" | "short" | "int16" => ('i', 2),
        "H" | "ushort" | "uint16" => ('u', 2),
        "i" | "intc" | "int32" => ('i', 4),
        "I" | "uintc" | "uint32" => ('u', 4),
        "q" | "longlong" | "int64" => ('i', 8),
        "Q" | "ulonglong" | "uint64" => ('u', 8),
        // NumPy too takes these from the machine that reads. A wrong guess fails the length check.
        "l" | "long" => ('i', size_of::<c_long>()),
        "L" | "ulong" => ('u', size_of::<c_long>()),
        "n" | "p" | "int" | "int_" | "intp" => ('i', size_of::<isize>()),
        "N" | "P" | "uint" | "uintp" => ('u', size_of::<usize>()),
        "e" | "half" | "float16" => ('f', 2),
        "f" | "single" | "float32" => ('f', 4),
        "d" | "double" | "float" | "float_" | "float64" => ('f', 8),
        "g" | "longdouble" | "float128" => ('f', 16),
        "F" | "csingle" | "complex64" => ('c', 8),
        "D" | "cdouble" | "complex" | "complex_" | "complex128" => ('c', 16),
        "G" | "clongdouble" | "complex256" => ('c', 32),
        "M" | "datetime64" => ('M', 8),
        "m" | "timedelta64" => ('m', 8),
        "c" => ('S', 1),
        "S" | "a" | "bytes" | "bytes_" => ('S', 0),
        "U" | "str" | "str_" | "unicode" => ('U', 0),
        "V" | "void" => ('V', 0),
        "O" | "T" | "object" | "object_" => ('O', 0),
        _ => return None,
    })
}
