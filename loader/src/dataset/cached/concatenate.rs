//! Joins batches of one sample into one batch, with one copy of each tensor.

use pinlane::{BatchMut, Error, Layout, Map, Ragged, RaggedKind, Result, Tensor, TensorMut, Value};

use crate::dataset::DatasetResult;
use crate::error::fault;

pub(super) fn concatenate(samples: &[Value<Tensor>], batch: &mut BatchMut<'_>) -> DatasetResult {
    if !samples.is_empty() {
        let joined = join(&Vec::from_iter(samples), batch)?;
        batch.set(joined);
    }
    Ok(())
}

fn mismatch(what: std::fmt::Arguments<'_>) -> Error {
    fault!(
        InvalidInput,
        "the samples differ in {what}: pad or join them in `Cached::collate`"
    )
}

/// One part of every sample, which each must have.
fn parts<'a, P>(
    column: &[&'a Value<Tensor>],
    part: impl Fn(&'a Value<Tensor>) -> Option<P>,
) -> Result<Vec<P>> {
    let parts: Option<_> = column.iter().map(|value| part(value)).collect();
    parts.ok_or_else(|| mismatch(format_args!("a {}", column[0].kind_name())))
}

/// Joins the same field of every sample. A list has an item for each sample, while a map or a
/// tuple has fields. Anything else describes the whole batch, and must be the same in all.
fn join(column: &[&Value<Tensor>], batch: &mut BatchMut<'_>) -> Result<Value<TensorMut>> {
    Ok(match column[0] {
        Value::Tensor(_) => tensors(&parts(column, Value::as_tensor)?, batch)?.into(),
        Value::Ragged(_) => ragged(&parts(column, Value::as_ragged)?, batch)?.into(),
        Value::List(_) => {
            let items = parts(column, Value::as_list)?.into_iter().flatten();
            Value::List(items.map(|item| copy(item, batch)).collect::<Result<_>>()?)
        }
        Value::Tuple(first) => {
            let field = |at| {
                let item = |value| Value::as_list(value).filter(|it| it.len() == first.len());
                join(&parts(column, |value| item(value)?.get(at))?, batch)
            };
            Value::Tuple((0..first.len()).map(field).collect::<Result<_>>()?)
        }
        Value::Map(first) => {
            let mut map = Map::with_capacity(first.len());
            for key in first.keys() {
                let fields = |value| Value::as_map(value).filter(|it| it.len() == first.len());
                let field = parts(column, |value| fields(value)?.get(key))?;
                let joined = join(&field, batch);
                map.insert(key, joined.map_err(|error| error.context(key))?)?;
            }
            map.into()
        }
        Value::Tagged(tag, _) => {
            let inner = |value| Some(Value::as_tagged(value).filter(|it| it.0 == tag)?.1);
            Value::Tagged(tag.clone(), join(&parts(column, inner)?, batch)?.into())
        }
        first => {
            let plain = |value: &Value<Tensor>| value.clone().map(drop);
            parts(column, |value| (plain(value) == plain(first)).then_some(()))?;
            copy(first, batch)?
        }
    })
}

fn copy(value: &Value<Tensor>, batch: &mut BatchMut<'_>) -> Result<Value<TensorMut>> {
    value.clone().try_map(|tensor| copy_tensor(&tensor, batch))
}

fn copy_tensor(tensor: &Tensor, batch: &mut BatchMut<'_>) -> Result<TensorMut> {
    let mut copy = batch.reserve(tensor.layout().clone())?;
    copy.write_at(0, tensor.as_bytes()?)?;
    Ok(copy)
}

/// Along the first axis, in the order of axes that the samples have, such as channels last.
fn tensors(column: &[&Tensor], batch: &mut BatchMut<'_>) -> Result<TensorMut> {
    let first = column[0].layout();
    let mut rows = 0;
    for layout in column.iter().map(|tensor| tensor.layout()) {
        let (shape, strides) = (layout.shape(), layout.strides());
        let is_alike = (layout.dtype(), shape.get(1..), strides.get(1..))
            == (
                first.dtype(),
                first.shape().get(1..),
                first.strides().get(1..),
            );
        match shape {
            [count, ..]
                if is_alike && (layout.is_empty() || count * strides[0] == layout.len()) =>
            {
                rows += count;
            }
            _ => return Err(mismatch(format_args!("shape, as {first:?} and {layout:?}"))),
        }
    }
    let shape = [&[rows], &first.shape()[1..]].concat();
    let mut joined = batch.reserve(Layout::with_strides(first.dtype(), shape, first.strides())?)?;
    let mut offset = 0;
    for tensor in column {
        joined.write_at(offset, tensor.as_bytes()?)?;
        offset += tensor.layout().byte_len();
    }
    Ok(joined)
}

fn ragged(column: &[&Ragged<Tensor>], batch: &mut BatchMut<'_>) -> Result<Ragged<TensorMut>> {
    let first = column[0];
    let is_nested = first.kind() == RaggedKind::Nested;
    let mut ends = vec![0_i64];
    for table in column {
        let offsets = table.offsets().as_slice::<i64>()?;
        if (table.kind(), table.cols()) != (first.kind(), first.cols())
            || !is_nested && offsets != first.offsets().as_slice::<i64>()?
        {
            return Err(mismatch(format_args!("the columns of a ragged tensor")));
        }
        let start = ends[ends.len() - 1];
        ends.extend(offsets.iter().skip(1).map(|end| start + end));
    }
    let values = tensors(&Vec::from_iter(column.iter().map(|it| it.values())), batch)?;
    if !is_nested {
        return Ragged::embedding(values, copy_tensor(first.offsets(), batch)?);
    }
    let mut offsets = batch.reserve(Layout::of::<i64>([ends.len()])?)?;
    offsets.as_mut_slice()?.copy_from_slice(&ends);
    let rows = column.iter().map(|table| table.rows()).sum();
    Ragged::nested(rows, first.cols(), values, offsets)
}
