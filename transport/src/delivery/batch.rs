//! What a receiver or a subscriber hands out.

use crate::arena::Tensor;
use crate::batch::{Ragged, Value};
use crate::device::Route;
use crate::error::{Error, Result, error};
use std::fmt;

/// Names a lane. A receiver never uses a number twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct LaneId(pub(crate) u64);

impl LaneId {
    /// The number, counted from 1 in the order of joining. A batch made without a channel has 0.
    pub fn get(self) -> u64 {
        self.0
    }

    /// The lane with a number that [`get`](Self::get) gave.
    pub fn from_raw(number: u64) -> Self {
        Self(number)
    }
}

impl fmt::Display for LaneId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lane {}", self.0)
    }
}

/// A received batch. Its tensors are views, and each may outlive it.
#[derive(Clone, Debug)]
pub struct Batch {
    pub(crate) value: Value<Tensor>,
    pub(crate) lane: LaneId,
    pub(crate) route: Route,
    pub(crate) downloaded: bool,
    pub(crate) byte_len: usize,
    pub(crate) ticket: u64,
}

impl Batch {
    pub(crate) fn local(value: Value<Tensor>) -> Self {
        let mut byte_len = 0;
        value.for_each_tensor(|tensor| byte_len += tensor.layout().byte_len());
        Self {
            value,
            lane: LaneId(0),
            route: Route::Shared,
            downloaded: false,
            byte_len,
            ticket: 0,
        }
    }

    /// The whole tree.
    #[inline]
    pub fn value(&self) -> &Value<Tensor> {
        &self.value
    }

    /// The whole tree, to take apart.
    #[inline]
    pub fn into_value(self) -> Value<Tensor> {
        self.value
    }

    /// The field `name`, which must be a tensor.
    #[inline]
    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        let field = self.field(name)?;
        field
            .as_tensor()
            .ok_or_else(|| wrong_kind(name, field, "tensor"))
    }

    /// The field `name`, which must be a ragged tensor.
    pub fn ragged(&self, name: &str) -> Result<&Ragged<Tensor>> {
        let field = self.field(name)?;
        field
            .as_ragged()
            .ok_or_else(|| wrong_kind(name, field, "ragged tensor"))
    }

    #[inline]
    fn field(&self, name: &str) -> Result<&Value<Tensor>> {
        (self.value.get(name)).ok_or_else(|| no_field(name, &self.value))
    }

    /// The lane that it came on.
    pub fn lane(&self) -> LaneId {
        self.lane
    }

    /// How it reached the consumer. [`Receiver::route_reason`](crate::Receiver::route_reason) says why.
    pub fn route(&self) -> Route {
        self.route
    }

    /// Whether its sender made it on a device and had to download it.
    pub fn was_downloaded(&self) -> bool {
        self.downloaded
    }

    /// The bytes in all its tensors.
    pub fn byte_len(&self) -> usize {
        self.byte_len
    }

    pub(crate) fn ticket(&self) -> u64 {
        self.ticket
    }
}

#[cold]
fn no_field(name: &str, batch: &Value<Tensor>) -> Error {
    let why = match batch {
        Value::Map(fields) => {
            let names: Vec<&str> = fields.keys().take(20).collect();
            match fields.len() {
                0 => "it is an empty map".into(),
                len if len == names.len() => format!("it has {names:?}"),
                len => format!("its {len} fields begin {names:?}"),
            }
        }
        other => format!("it is {}, not a map{}", kind(other), unwrapping(other)),
    };
    error!(NotFound, "the batch has no field {name:?}: {why}")
}

#[cold]
fn wrong_kind(name: &str, field: &Value<Tensor>, wanted: &str) -> Error {
    let (kind, cure) = (kind(field), unwrapping(field));
    error!(
        InvalidInput,
        "field {name:?} is {kind}, not a {wanted}{cure}"
    )
}

fn kind(value: &Value<Tensor>) -> String {
    match value {
        Value::None => "none".into(),
        Value::Int(_) => "an int".into(),
        Value::Bytes(_) => "bytes".into(),
        Value::Tagged(tag, _) => format!("a value with the tag {tag:?}"),
        Value::Ragged(_) => "a ragged tensor".into(),
        other => format!("a {}", other.kind_name()),
    }
}

/// How to get at what a tagged value holds.
fn unwrapping(value: &Value<Tensor>) -> &'static str {
    match value {
        Value::Tagged(tag, _) if tag == "python.OrderedDict" => {
            "; unwrap it with Value::as_tagged, or have Python send dict(...) of it"
        }
        Value::Tagged(..) => "; unwrap it with Value::as_tagged",
        _ => "",
    }
}
