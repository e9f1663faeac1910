//! A batch while it is being written.

use super::Sender;
use crate::arena::{Block, Heap, Made, Strided, TensorMut};
use crate::batch::{Element, Layout, Map, Value};
use crate::channel::Batch;
use crate::channel::handshake::ANSWER_TIME;
use crate::device::{Device, Stream};
use crate::error::{Result, bail};
use crate::wait::Wait;
use std::fmt;

/// A batch to fill and send. Dropping it sends nothing and frees its tensors.
///
/// It starts as an empty map. [`tensor`](Self::tensor) adds a field and lends its elements. To fill
/// several tensors at once, or to nest them, [`reserve`](Self::reserve) each and then
/// [`insert`](Self::insert) it.
#[must_use = "a batch is sent only by `send`"]
pub struct BatchMut<'a> {
    destination: Destination<'a>,
    value: Value<TensorMut>,
    /// None gives the receiver a moment to answer each time.
    wait: Option<Wait>,
}

/// Where a batch's tensors come from.
enum Destination<'a> {
    Lane(&'a mut Sender),
    Outlet(&'a mut (dyn Outlet + Send + Sync)),
    Private(&'a mut Heap),
}

/// Something that writes batches in a sender's memory, and delivers them in a way of its own.
pub(crate) trait Outlet {
    fn memory(&mut self) -> &mut Sender;
    fn deliver(&mut self, value: &mut Value<TensorMut>, wait: Wait) -> Result<()>;
}

impl<'a> BatchMut<'a> {
    #[inline]
    pub(super) fn new(sender: &'a mut Sender, wait: Option<Wait>) -> Self {
        let map = std::mem::take(&mut sender.spare_map);
        Self::over(Destination::Lane(sender), map, wait)
    }

    pub(crate) fn through(outlet: &'a mut (dyn Outlet + Send + Sync), wait: Wait) -> Self {
        Self::over(Destination::Outlet(outlet), Map::new(), Some(wait))
    }

    #[inline]
    fn over(destination: Destination<'a>, map: Map<TensorMut>, wait: Option<Wait>) -> Self {
        Self {
            destination,
            value: Value::Map(map),
            wait,
        }
    }

    /// Adds a field, and returns its elements to fill. They start with arbitrary values.
    #[inline]
    pub fn tensor<T: Element>(
        &mut self,
        name: &str,
        shape: impl AsRef<[usize]>,
    ) -> Result<&mut [T]> {
        self.add(name, Layout::of::<T>(shape)?)?.as_mut_slice()
    }

    /// Adds a field that is a copy of `elements`.
    pub fn copy<T: Element>(
        &mut self,
        name: &str,
        shape: impl AsRef<[usize]>,
        elements: &[T],
    ) -> Result<()> {
        self.copy_strided(name, &Strided::from_slice(elements, shape)?)
    }

    /// Adds a field that is a copy, in C order, of a strided view.
    pub fn copy_strided(&mut self, name: &str, source: &Strided<'_>) -> Result<()> {
        self.add(name, source.layout().clone())?.copy_from(source)
    }

    #[inline(always)]
    fn add(&mut self, name: &str, layout: Layout) -> Result<&mut TensorMut> {
        let block = self.reserve_block(layout.byte_len())?;
        // The tensor is put together in its place, since it is large to move.
        let field = self.fields()?.insert_none(name)?;
        match field.fill(TensorMut::new(layout, block, Made::OnHost).into()) {
            Value::Tensor(tensor) => Ok(tensor),
            _ => unreachable!("the field has just been filled"),
        }
    }

    #[inline]
    fn fields(&mut self) -> Result<&mut Map<TensorMut>> {
        match &mut self.value {
            Value::Map(map) => Ok(map),
            other => bail!(
                InvalidInput,
                "a batch that is a {} has no fields",
                other.kind_name()
            ),
        }
    }

    /// Reserves a tensor that is not part of the batch yet.
    #[inline]
    pub fn reserve(&mut self, layout: Layout) -> Result<TensorMut> {
        let block = self.reserve_block(layout.byte_len())?;
        Ok(TensorMut::new(layout, block, Made::OnHost))
    }

    fn reserve_block(&mut self, bytes: usize) -> Result<Option<Block>> {
        let sender = match &mut self.destination {
            Destination::Lane(sender) => sender,
            Destination::Outlet(outlet) => outlet.memory(),
            Destination::Private(heap) => {
                return (bytes > 0).then(|| heap.allocate(bytes)).transpose();
            }
        };
        sender.reserve_block(bytes, || or_moment(self.wait))
    }

    /// Reserves a tensor on a device; see [`Sender::reserve_on`].
    pub fn reserve_on(
        &mut self,
        device: &Device,
        layout: Layout,
        stream: Stream,
    ) -> Result<TensorMut> {
        let wait = or_moment(self.wait);
        match self.sender() {
            Some(sender) => sender.reserve_on(device, layout, stream, wait),
            None if device.is_cpu() => self.reserve(layout),
            None => bail!(
                Unsupported,
                "a tensor on {device} needs a channel: give the loader a device or a worker"
            ),
        }
    }

    /// Adds a field of any kind. A name can be used once.
    #[inline]
    pub fn insert(&mut self, name: &str, value: impl Into<Value<TensorMut>>) -> Result<()> {
        self.fields()?.insert(name, value).map(drop)
    }

    /// Replaces the whole batch, which need not be a map.
    pub fn set(&mut self, value: impl Into<Value<TensorMut>>) {
        self.value = value.into();
    }

    /// What has been added so far.
    pub fn value_mut(&mut self) -> &mut Value<TensorMut> {
        &mut self.value
    }

    /// Sends the batch. From here on it arrives even if this process is killed.
    #[inline]
    pub fn send(mut self) -> Result<()> {
        match self.destination {
            Destination::Lane(sender) => sender.send_within(&mut self.value, or_moment(self.wait)),
            Destination::Outlet(outlet) => outlet.deliver(&mut self.value, or_moment(self.wait)),
            Destination::Private(_) => {
                bail!(InvalidInput, "this batch has no channel to be sent on")
            }
        }
    }

    /// Absent for a [`private`](Self::private) batch.
    pub(crate) fn sender(&mut self) -> Option<&mut Sender> {
        match &mut self.destination {
            Destination::Lane(sender) => Some(sender),
            Destination::Outlet(outlet) => Some(outlet.memory()),
            Destination::Private(_) => None,
        }
    }

    /// Takes the fields out, to send them later with [`Sender::send`].
    pub fn into_value(self) -> Value<TensorMut> {
        self.value
    }

    /// A batch in ordinary memory, for a loader that has no workers.
    pub(crate) fn private(heap: &'a mut Heap) -> Self {
        heap.begin_batch();
        Self::over(Destination::Private(heap), Map::new(), None)
    }

    /// Finishes a [`private`](Self::private) batch.
    pub(crate) fn into_batch(self) -> Result<Batch> {
        self.value.for_each_ragged(|ragged| ragged.validate())?;
        Ok(Batch::local(self.value.try_map(TensorMut::freeze)?))
    }
}

#[inline]
fn or_moment(wait: Option<Wait>) -> Wait {
    wait.unwrap_or_else(|| ANSWER_TIME.into())
}

impl fmt::Debug for BatchMut<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BatchMut").field(&self.value).finish()
    }
}
