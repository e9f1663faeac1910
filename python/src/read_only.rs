//! Tensors whose pages other processes read too.

use pinlane::{
    Leaf, Tensor, Value,
    internal::{self, Heap},
};

use crate::tree::{ArrayType, DICT, PICKLE};

/// Which read-only tensors of a batch are to become writable copies.
#[derive(Clone, Copy)]
pub struct Copies {
    /// Those that become torch's. torch has no read-only tensor.
    pub for_torch: bool,
    pub others: bool,
    /// The library that the reader wants for all arrays.
    pub arrays: Option<ArrayType>,
}

impl Copies {
    /// Replaces the chosen tensors with copies in this process's own memory.
    pub fn make(self, value: &mut Value<Tensor>, heap: &mut Heap) -> pinlane::Result<()> {
        let mut chosen = Vec::new();
        self.choose(value, &mut chosen);
        if !chosen.contains(&true) {
            return Ok(());
        }
        let (mut batch, mut copies) = (internal::heap_batch(heap), Vec::new());
        let mut is_chosen = chosen.iter();
        value.try_for_each_tensor_mut(|tensor| {
            if is_chosen.next() == Some(&true) {
                let mut copy = batch.reserve(tensor.layout().clone())?;
                copy.as_bytes_mut()?.copy_from_slice(tensor.as_bytes()?);
                copies.push(Value::Tensor(copy));
            }
            Ok(())
        })?;
        batch.set(Value::List(copies));

        let mut copies = Vec::new();
        (internal::finish_heap_batch(batch)?.into_value()).map(|copy| copies.push(copy));
        let (mut is_chosen, mut copies) = (chosen.iter(), copies.into_iter());
        value.try_for_each_tensor_mut(|tensor| {
            if is_chosen.next() == Some(&true) {
                *tensor = copies.next().expect("each chosen tensor has its copy");
            }
            Ok(())
        })
    }

    /// Says of each tensor, in the order of the tree, whether it is to be copied.
    fn choose(self, value: &Value<Tensor>, chosen: &mut Vec<bool>) {
        match value {
            Value::List(items) | Value::Tuple(items) => {
                items.iter().for_each(|item| self.choose(item, chosen));
            }
            Value::Map(map) => map.iter().for_each(|(_, item)| self.choose(item, chosen)),
            Value::Tagged(tag, packed) if tag == PICKLE => {
                let (of_torch, first) = (torch_leaves(packed), chosen.len());
                packed.for_each_tensor(|leaf| {
                    let is_torch = of_torch.binary_search(&(chosen.len() - first)).is_ok();
                    chosen.push(self.wants(leaf, is_torch));
                });
            }
            // Keys, and the parts of a sparse tensor, stay torch's whatever `arrays` says.
            Value::Tagged(tag, inner) if tag == DICT || tag.starts_with("python.torch.") => {
                let arrays = self.arrays.filter(|&library| library == ArrayType::Torch);
                Self { arrays, ..self }.choose(inner, chosen);
            }
            Value::Tagged(_, inner) => self.choose(inner, chosen),
            _ => value.for_each_tensor(|tensor| {
                let library = (self.arrays).unwrap_or(ArrayType::of(tensor.layout()).library());
                chosen.push(self.wants(tensor, library == ArrayType::Torch));
            }),
        }
    }

    fn wants(self, tensor: &Tensor, is_torch: bool) -> bool {
        let is_wanted = match is_torch {
            true => self.for_torch,
            false => self.others,
        };
        is_wanted && tensor.is_read_only() && !Leaf::layout(tensor).is_empty()
    }
}

/// The sorted indices of the leaves that hold torch's tensors, from what `Packer.pack` returned.
fn torch_leaves(packed: &Value<Tensor>) -> Vec<usize> {
    let Value::Tuple(parts) = packed else {
        return Vec::new();
    };
    let Some(Value::List(table)) = parts.get(2) else {
        return Vec::new();
    };
    let leaf_of = |row: &Value<Tensor>| {
        let first = match row {
            Value::Tuple(fields) => fields.first()?,
            leaf => leaf,
        };
        match first {
            Value::Int(leaf) => usize::try_from(*leaf).ok(),
            _ => None,
        }
    };
    let mut leaves: Vec<usize> = table.iter().filter_map(leaf_of).collect();
    leaves.sort_unstable();
    leaves
}
