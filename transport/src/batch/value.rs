//! The tree of values that a batch carries.

use super::{Map, Ragged};

/// A tree of values whose tensors are of type `T`.
///
/// Walking, comparing and dropping a value recurse once for each level. A received value has at most
/// [`MAX_DEPTH`](super::limits::MAX_DEPTH) levels. A deeper one is refused when it is sent, but
/// stays its maker's to drop: code that builds values from foreign input should count them with a
/// [`Tally`](super::limits::Tally).
///
/// ```
/// use pinlane::{Map, Value};
///
/// let mut map = Map::<()>::new();
/// map.insert("step", 7)?;
/// map.insert("paths", vec![Value::from("a.jpg"), Value::from("b.jpg")])?;
/// let value = Value::from(map);
/// assert_eq!(value.get("step").and_then(Value::as_int), Some(7));
/// # Ok::<(), pinlane::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Value<T> {
    /// Nothing.
    #[default]
    None,
    /// A boolean.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A floating-point number.
    Float(f64),
    /// Text.
    Str(String),
    /// Bytes that travel in the manifest. Large data belongs in a tensor.
    Bytes(Vec<u8>),
    /// A sequence.
    List(Vec<Value<T>>),
    /// A sequence that Python sees as a tuple.
    Tuple(Vec<Value<T>>),
    /// Named values, in the order of their insertion.
    Map(Map<T>),
    /// A value with a tag that tells the consumer what to make of it.
    Tagged(String, Box<Value<T>>),
    /// A dense tensor.
    Tensor(T),
    /// A table whose cells differ in length.
    Ragged(Box<Ragged<T>>),
}

/// Declares accessors that give the contents of one kind of value.
macro_rules! accessors {
    ($($(#[$doc:meta])* $name:ident($receiver:ty) -> $type:ty { $pattern:pat => $result:expr })+) => {$(
        $(#[$doc])*
        #[inline]
        pub fn $name(self: $receiver) -> Option<$type> {
            match self {
                $pattern => Some($result),
                _ => None,
            }
        }
    )+};
}

impl<T> Value<T> {
    accessors! {
        /// The boolean, if this is one.
        as_bool(&Self) -> bool { Self::Bool(value) => *value }
        /// The integer, if this is one.
        as_int(&Self) -> i64 { Self::Int(value) => *value }
        /// The floating-point number, if this is one.
        as_float(&Self) -> f64 { Self::Float(value) => *value }
        /// The text, if this is text.
        as_str(&Self) -> &str { Self::Str(text) => text }
        /// The bytes, if this is bytes.
        as_bytes(&Self) -> &[u8] { Self::Bytes(bytes) => bytes }
        /// The items, if this is a list or a tuple.
        as_list(&Self) -> &[Self] { Self::List(items) | Self::Tuple(items) => items }
        /// The map, if this is one.
        as_map(&Self) -> &Map<T> { Self::Map(map) => map }
        /// The map, if this is one.
        as_map_mut(&mut Self) -> &mut Map<T> { Self::Map(map) => map }
        /// The tag and the value under it, if this is tagged.
        as_tagged(&Self) -> (&str, &Self) { Self::Tagged(tag, value) => (tag, value) }
        /// The tensor, if this is one.
        as_tensor(&Self) -> &T { Self::Tensor(tensor) => tensor }
        /// The tensor, if this is one.
        as_tensor_mut(&mut Self) -> &mut T { Self::Tensor(tensor) => tensor }
        /// The ragged tensor, if this is one.
        as_ragged(&Self) -> &Ragged<T> { Self::Ragged(ragged) => ragged }
    }

    /// Whether this is [`Value::None`].
    #[inline]
    pub fn is_none(&self) -> bool {
        matches!(self, Self::None)
    }

    /// Assigns to a [`Value::None`], without the call that would drop it.
    #[inline(always)]
    pub(crate) fn fill(&mut self, value: Self) -> &mut Self {
        debug_assert!(self.is_none());
        std::mem::forget(std::mem::replace(self, value));
        self
    }

    /// The value under `key`, if this is a map that has it.
    #[inline]
    pub fn get(&self, key: &str) -> Option<&Self> {
        self.as_map()?.get(key)
    }

    /// The value under `key`, if this is a map that has it.
    #[inline]
    pub fn get_mut(&mut self, key: &str) -> Option<&mut Self> {
        self.as_map_mut()?.get_mut(key)
    }

    /// The item at `index`, if this is a list or a tuple that has it.
    #[inline]
    pub fn at(&self, index: usize) -> Option<&Self> {
        self.as_list()?.get(index)
    }

    /// The kind of this value in one word, for messages.
    pub fn kind_name(&self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::Float(_) => "float",
            Self::Str(_) => "str",
            Self::Bytes(_) => "bytes",
            Self::List(_) => "list",
            Self::Tuple(_) => "tuple",
            Self::Map(_) => "map",
            Self::Tagged(..) => "tagged",
            Self::Tensor(_) => "tensor",
            Self::Ragged(_) => "ragged",
        }
    }
}

macro_rules! conversions {
    ($($type:ty => $variant:ident),+ $(,)?) => {$(
        impl<T> From<$type> for Value<T> {
            #[inline]
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )+};
}

conversions! {
    bool => Bool,
    i64 => Int, i32 => Int, u32 => Int,
    f64 => Float,
    &str => Str, String => Str,
    Vec<Value<T>> => List,
    Map<T> => Map,
    Ragged<T> => Ragged,
}
