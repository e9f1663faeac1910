//! Visiting and replacing the tensors of a value, in the order of the manifest.

use std::convert::Infallible;

use super::{Ragged, Value};
use crate::error::Result;

impl<T> Value<T> {
    /// Calls `visit` on every tensor, depth first. A ragged tensor gives its values, then its offsets.
    #[inline]
    pub fn for_each_tensor<'a>(&'a self, mut visit: impl FnMut(&'a T)) {
        let Ok(()) = self.visit::<Infallible>(&mut |value| {
            match value {
                Self::Tensor(tensor) => visit(tensor),
                Self::Ragged(ragged) => {
                    visit(ragged.values());
                    visit(ragged.offsets());
                }
                _ => {}
            }
            Ok(())
        });
    }

    /// Calls `visit` on every ragged tensor, until it fails.
    pub(crate) fn for_each_ragged(
        &self,
        mut visit: impl FnMut(&Ragged<T>) -> Result<()>,
    ) -> Result<()> {
        self.visit(&mut |value| value.as_ragged().map_or(Ok(()), &mut visit))
    }

    /// Calls `visit` on every tensor, in the order of [`for_each_tensor`](Self::for_each_tensor),
    /// until it fails.
    #[inline]
    pub fn try_for_each_tensor_mut(
        &mut self,
        mut visit: impl FnMut(&mut T) -> Result<()>,
    ) -> Result<()> {
        self.visit_mut(&mut visit)
    }

    /// The same tree with every tensor replaced, in the order of
    /// [`for_each_tensor`](Self::for_each_tensor).
    pub fn map<U>(self, mut replace: impl FnMut(T) -> U) -> Value<U> {
        let Ok(value) = self.replace::<U, Infallible>(&mut |tensor| Ok(replace(tensor)));
        value
    }

    /// Like [`map`](Self::map). The first failure ends it and drops both trees.
    pub fn try_map<U>(self, mut replace: impl FnMut(T) -> Result<U>) -> Result<Value<U>> {
        self.replace(&mut replace)
    }

    /// Calls `visit` on every value that is not a container.
    fn visit<'a, E>(&'a self, visit: &mut impl FnMut(&'a Self) -> Result<(), E>) -> Result<(), E> {
        match self {
            Self::List(items) | Self::Tuple(items) => {
                items.iter().try_for_each(|item| item.visit(visit))
            }
            Self::Map(map) => map.iter().try_for_each(|(_, value)| value.visit(visit)),
            Self::Tagged(_, value) => value.visit(visit),
            _ => visit(self),
        }
    }

    #[inline(always)]
    fn visit_mut(&mut self, visit: &mut impl FnMut(&mut T) -> Result<()>) -> Result<()> {
        match self {
            Self::Tensor(tensor) => visit(tensor),
            _ => self.visit_children_mut(visit),
        }
    }

    fn visit_children_mut(&mut self, visit: &mut impl FnMut(&mut T) -> Result<()>) -> Result<()> {
        match self {
            Self::List(items) | Self::Tuple(items) => {
                items.iter_mut().try_for_each(|item| item.visit_mut(visit))
            }
            Self::Map(map) => map
                .iter_mut()
                .try_for_each(|(_, value)| value.visit_mut(visit)),
            Self::Tagged(_, value) => value.visit_mut(visit),
            Self::Ragged(ragged) => ragged.parts_mut().into_iter().try_for_each(visit),
            _ => Ok(()),
        }
    }

    // The arms call out rather than hold values, which keeps the recursive frames small.
    fn replace<U, E>(self, replace: &mut impl FnMut(T) -> Result<U, E>) -> Result<Value<U>, E> {
        match self {
            Self::List(items) => Self::replace_all(items, replace).map(Value::List),
            Self::Tuple(items) => Self::replace_all(items, replace).map(Value::Tuple),
            Self::Map(map) => map
                .try_map_values(|value| value.replace(replace))
                .map(Value::Map),
            Self::Tagged(tag, value) => Self::replace_tagged(tag, *value, replace),
            _ => self.replace_leaf(replace),
        }
    }

    fn replace_all<U, E>(
        items: Vec<Self>,
        replace: &mut impl FnMut(T) -> Result<U, E>,
    ) -> Result<Vec<Value<U>>, E> {
        let mut replaced = Vec::with_capacity(items.len());
        for item in items {
            item.replace(replace).map(|item| replaced.push(item))?;
        }
        Ok(replaced)
    }

    fn replace_tagged<U, E>(
        tag: String,
        value: Self,
        replace: &mut impl FnMut(T) -> Result<U, E>,
    ) -> Result<Value<U>, E> {
        value
            .replace(replace)
            .map(|value| Value::Tagged(tag, Box::new(value)))
    }

    fn replace_leaf<U, E>(
        self,
        replace: &mut impl FnMut(T) -> Result<U, E>,
    ) -> Result<Value<U>, E> {
        Ok(match self {
            Self::None => Value::None,
            Self::Bool(value) => Value::Bool(value),
            Self::Int(value) => Value::Int(value),
            Self::Float(value) => Value::Float(value),
            Self::Str(text) => Value::Str(text),
            Self::Bytes(bytes) => Value::Bytes(bytes),
            Self::Tensor(tensor) => Value::Tensor(replace(tensor)?),
            Self::Ragged(ragged) => ragged.try_map(replace)?.into(),
            Self::List(_) | Self::Tuple(_) | Self::Map(_) | Self::Tagged(..) => {
                self.replace(replace)?
            }
        })
    }
}
