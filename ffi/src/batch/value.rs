//! Walking a received tree.

use std::ffi::{c_char, c_void};
use std::ptr;

use pinlane::{Error, Result, Tensor, Value};

use super::{ragged::pinlane_ragged, tensor::pinlane_tensor};
use crate::boundary::{Lent, address, fault, guard, lent, need, offer, text};
use crate::status::{pinlane_bool, pinlane_status};

/// A node of a received batch. Reading it as another kind than its own is PINLANE_INVALID_INPUT.
#[cfg_attr(true, repr(transparent))]
pub struct pinlane_value(pub(crate) Value<Tensor>);
lent!(pinlane_value(Value<Tensor>));

/// The kind of a value. A later release may add kinds.
pub type pinlane_kind = i32;
/// Nothing.
pub const PINLANE_KIND_NONE: pinlane_kind = 0;
/// A boolean.
pub const PINLANE_KIND_BOOL: pinlane_kind = 1;
/// A 64-bit integer.
pub const PINLANE_KIND_INT: pinlane_kind = 2;
/// A double.
pub const PINLANE_KIND_FLOAT: pinlane_kind = 3;
/// Text.
pub const PINLANE_KIND_STR: pinlane_kind = 4;
/// Bytes that travel in the manifest. Large data belongs in a tensor.
pub const PINLANE_KIND_BYTES: pinlane_kind = 5;
/// A sequence.
pub const PINLANE_KIND_LIST: pinlane_kind = 6;
/// A sequence that Python sees as a tuple.
pub const PINLANE_KIND_TUPLE: pinlane_kind = 7;
/// Named values, in the order of their insertion.
pub const PINLANE_KIND_MAP: pinlane_kind = 8;
/// A value with a tag that tells the consumer what to make of it.
pub const PINLANE_KIND_TAGGED: pinlane_kind = 9;
/// A dense tensor.
pub const PINLANE_KIND_TENSOR: pinlane_kind = 10;
/// A table whose cells differ in length.
pub const PINLANE_KIND_RAGGED: pinlane_kind = 11;

impl pinlane_value {
    /// Reads the value with one of Rust's accessors.
    fn read<'a, T>(&'a self, wanted: &str, read: fn(&'a Value<Tensor>) -> Option<T>) -> Result<T> {
        read(&self.0).ok_or_else(|| self.is_not(wanted))
    }

    #[cold]
    fn is_not(&self, wanted: &str) -> Error {
        let kind = self.0.kind_name();
        fault!(InvalidInput, "the value is of kind {kind}, not {wanted}")
    }

    fn len(&self) -> Result<usize> {
        match &self.0 {
            Value::Map(map) => Ok(map.len()),
            _ => Ok(self.read("list, tuple or map", Value::as_list)?.len()),
        }
    }
}

/// The value's kind.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_value_kind(
    value: Option<&pinlane_value>,
    kind: Option<&mut pinlane_kind>,
) -> pinlane_status {
    guard(|| {
        need!(value, kind);
        *kind = match value.0 {
            Value::None => PINLANE_KIND_NONE,
            Value::Bool(_) => PINLANE_KIND_BOOL,
            Value::Int(_) => PINLANE_KIND_INT,
            Value::Float(_) => PINLANE_KIND_FLOAT,
            Value::Str(_) => PINLANE_KIND_STR,
            Value::Bytes(_) => PINLANE_KIND_BYTES,
            Value::List(_) => PINLANE_KIND_LIST,
            Value::Tuple(_) => PINLANE_KIND_TUPLE,
            Value::Map(_) => PINLANE_KIND_MAP,
            Value::Tagged(..) => PINLANE_KIND_TAGGED,
            Value::Tensor(_) => PINLANE_KIND_TENSOR,
            Value::Ragged(_) => PINLANE_KIND_RAGGED,
            _ => return Err(value.is_not("one that C has a name for")),
        };
        Ok(())
    })
}

/// The boolean, as 0 or 1.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_value_as_bool(
    value: Option<&pinlane_value>,
    flag: Option<&mut pinlane_bool>,
) -> pinlane_status {
    guard(|| {
        need!(value, flag);
        *flag = value.read("bool", Value::as_bool)?.into();
        Ok(())
    })
}

/// The integer.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_value_as_int(
    value: Option<&pinlane_value>,
    number: Option<&mut i64>,
) -> pinlane_status {
    guard(|| {
        need!(value, number);
        *number = value.read("int", Value::as_int)?;
        Ok(())
    })
}

/// The floating-point number.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_value_as_float(
    value: Option<&pinlane_value>,
    number: Option<&mut f64>,
) -> pinlane_status {
    guard(|| {
        need!(value, number);
        *number = value.read("float", Value::as_float)?;
        Ok(())
    })
}

/// The text: `*len` bytes, with no NUL after them.
///
/// Ownership: `*text` is borrowed from the batch. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_value_as_str(
    value: Option<&pinlane_value>,
    text: Option<&mut *const c_char>,
    len: Option<&mut usize>,
) -> pinlane_status {
    guard(|| {
        need!(value, text, len);
        let found = value.read("str", Value::as_str)?;
        (*text, *len) = (address(found.as_bytes()), found.len());
        Ok(())
    })
}

/// The bytes.
///
/// Ownership: `*data` is borrowed from the batch. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_value_as_bytes(
    value: Option<&pinlane_value>,
    data: Option<&mut *const c_void>,
    len: Option<&mut usize>,
) -> pinlane_status {
    guard(|| {
        need!(value, data, len);
        let found = value.read("bytes", Value::as_bytes)?;
        (*data, *len) = (address(found), found.len());
        Ok(())
    })
}

/// The tag, as `*tag_len` bytes with no NUL after them, and the value under it.
///
/// Ownership: `*tag` and `*inner` are borrowed from the batch. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_value_as_tagged(
    value: Option<&pinlane_value>,
    tag: Option<&mut *const c_char>,
    tag_len: Option<&mut usize>,
    inner: Option<&mut *const pinlane_value>,
) -> pinlane_status {
    guard(|| {
        need!(value, tag, tag_len, inner);
        let (name, under) = value.read("tagged", Value::as_tagged)?;
        (*tag, *tag_len, *inner) = (address(name.as_bytes()), name.len(), Lent::lend(under));
        Ok(())
    })
}

/// The tensor.
///
/// Ownership: `*tensor` is borrowed from the batch. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_value_as_tensor(
    value: Option<&pinlane_value>,
    tensor: Option<&mut *const pinlane_tensor>,
) -> pinlane_status {
    guard(|| {
        need!(value, tensor);
        *tensor = Lent::lend(value.read("tensor", Value::as_tensor)?);
        Ok(())
    })
}

/// The ragged tensor.
///
/// Ownership: `*ragged` is borrowed from the batch. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_value_as_ragged(
    value: Option<&pinlane_value>,
    ragged: Option<&mut *const pinlane_ragged>,
) -> pinlane_status {
    guard(|| {
        need!(value, ragged);
        *ragged = Lent::lend(value.read("ragged", Value::as_ragged)?);
        Ok(())
    })
}

/// The number of items in a list, a tuple or a map.
///
/// Ownership: none. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_value_len(
    value: Option<&pinlane_value>,
    len: Option<&mut usize>,
) -> pinlane_status {
    guard(|| {
        need!(value, len);
        *len = value.len()?;
        Ok(())
    })
}

/// The item at `index` of a list, a tuple or a map. A map's key is `*key_len` bytes with no NUL
/// after them; elsewhere `*key` is NULL. `key` and `key_len` may be NULL.
///
/// Ownership: `*item` and `*key` are borrowed from the batch. Threads: shared.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_value_at(
    value: Option<&pinlane_value>,
    index: usize,
    item: Option<&mut *const pinlane_value>,
    key: Option<&mut *const c_char>,
    key_len: Option<&mut usize>,
) -> pinlane_status {
    guard(|| {
        need!(value, item);
        let len = value.len()?;
        let entry = match &value.0 {
            Value::Map(map) => map.entry_at(index).map(|(key, it)| (Some(key), it)),
            list => list.at(index).map(|it| (None, it)),
        };
        let absent = || fault!(NotFound, "there is no item {index} among {len}");
        let (name, found) = entry.ok_or_else(absent)?;
        *item = Lent::lend(found);
        offer(
            key,
            name.map_or(ptr::null(), |name| address(name.as_bytes())),
        );
        offer(key_len, name.map_or(0, str::len));
        Ok(())
    })
}

/// The item of a map under `key`, or PINLANE_NOT_FOUND.
///
/// Ownership: `*item` is borrowed from the batch. Threads: shared.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_value_get(
    value: Option<&pinlane_value>,
    key: *const c_char,
    item: Option<&mut *const pinlane_value>,
) -> pinlane_status {
    guard(|| {
        need!(value, item);
        // SAFETY: the header asks for a C string.
        let key = unsafe { text("key", key) }?;
        let found = value.read("map", Value::as_map)?.get(key);
        *item = Lent::lend(found.ok_or_else(|| fault!(NotFound, "the map has no key {key:?}"))?);
        Ok(())
    })
}
