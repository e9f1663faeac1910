//! What the Rust loader puts into the engine's setups, orders and failure replies.

use pinlane::{Error, ErrorKind, Result, Tensor, TensorMut, Value};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::fault;
use crate::sampling::Batching;

/// The setup of the round before the first epoch, whose orders are answered with a [`Description`].
pub(crate) const INTRODUCTION: &[u8] = &[];

/// What a worker says of its dataset.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Description {
    /// `None` for a stream.
    pub len: Option<usize>,
    pub is_stateful: bool,
}

impl Description {
    pub fn is_stream(&self) -> bool {
        self.len.is_none()
    }

    /// Whether a batch can be made again from the position before it.
    pub fn is_replayable(&self) -> bool {
        !self.is_stream() || self.is_stateful
    }

    pub fn encode(&self) -> Value<TensorMut> {
        Value::Bytes(to_json(self))
    }

    pub fn decode(value: &Value<Tensor>) -> Result<Self> {
        match value {
            Value::Bytes(bytes) => from_json(bytes),
            _ => Err(fault!(Protocol, "a worker did not describe its dataset")),
        }
    }
}

impl std::fmt::Display for Description {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let stateful = if self.is_stateful { "stateful " } else { "" };
        match self.len {
            Some(len) => write!(f, "a {stateful}dataset of {len} samples"),
            None => write!(f, "a {stateful}stream"),
        }
    }
}

/// What every worker is told at the start of an epoch.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Setup {
    pub dataset: Description,
    pub batching: Batching,
    pub seed: u64,
    pub workers: usize,
}

impl Setup {
    pub fn encode(&self) -> Vec<u8> {
        to_json(self)
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        from_json(bytes)
    }
}

fn to_json(message: &impl Serialize) -> Vec<u8> {
    serde_json::to_vec(message).expect("numbers and flags always serialise")
}

fn from_json<T: DeserializeOwned>(bytes: &[u8]) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|error| fault!(Protocol, "the loader and its worker disagree: {error}"))
}

pub(crate) fn encode_indices(indices: impl Iterator<Item = usize>, order: &mut Vec<u8>) {
    order.clear();
    indices.for_each(|index| order.extend((index as u64).to_le_bytes()));
}

pub(crate) fn decode_indices(order: &[u8]) -> impl ExactSizeIterator<Item = usize> {
    let words = order.as_chunks().0.iter();
    words.map(|word| u64::from_le_bytes(*word) as usize)
}

pub(super) fn encode_failure(error: &Error) -> Value<TensorMut> {
    let kind = Value::Int(error.kind() as i64);
    Value::Tuple(vec![kind, Value::Str(error.to_string())])
}

pub(crate) fn decode_failure(value: &Value<Tensor>) -> Error {
    let code = value.at(0).and_then(Value::as_int);
    let kind = code.and_then(|code| ErrorKind::from_code(code.try_into().ok()?));
    let message = value.at(1).and_then(Value::as_str);
    Error::new(
        kind.unwrap_or(ErrorKind::Worker),
        message.unwrap_or("a worker failed without a message"),
    )
}
