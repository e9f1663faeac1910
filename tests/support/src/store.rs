//! Store entries whose every byte follows from their index.

use crate::pattern;
use pinlane::{Layout, Leaf, Store, Value};

struct Bytes(Layout, Vec<u8>);

impl Leaf for Bytes {
    fn layout(&self) -> &Layout {
        &self.0
    }

    fn host_bytes(&self) -> Option<&[u8]> {
        Some(&self.1)
    }
}

/// Up to 64 KB, and different for neighbours.
fn len_of(index: usize) -> usize {
    1 + index * 7919 % 64_000
}

/// Offers the entry for `index`, and says whether the store has it now.
pub fn insert(store: &Store, index: usize) -> bool {
    let mut bytes = vec![0; len_of(index)];
    pattern::fill(&mut bytes, index as u64);
    let layout = Layout::of::<u8>([bytes.len()]).expect("a small layout");
    let value = Value::Tensor(Bytes(layout, bytes));
    store.insert(index, &value).expect("insert an entry")
}

/// Says whether the store has an entry for `index`, which must then be right.
#[track_caller]
pub fn has(store: &Store, index: usize) -> bool {
    let Some(value) = store.get(index).expect("read an entry") else {
        return false;
    };
    let tensor = value.as_tensor().expect("an entry is a tensor");
    let bytes = tensor.as_bytes().expect("an entry is on the host");
    let is_right = bytes.len() == len_of(index) && pattern::matches(bytes, index as u64);
    assert!(is_right, "entry {index} is wrong");
    true
}
