//! Batches whose shape and every byte follow from a key.

use crate::random::{self, Draw, Rng};
use crate::scenario::Scenario;
use pinlane::{BatchMut, Device, Layout, Result, Stream, Tensor, Value};
use test_support::pattern;

/// Too long for the ring, so that the manifest travels in a block.
const LONG_TEXT: usize = 20_000;

/// The key of a sender's batch.
pub fn key(scenario: &Scenario, sender: u64, batch: u64) -> u64 {
    random::derive(scenario.seed ^ sender.rotate_left(32), batch).next_u64()
}

/// What one item of a batch holds.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    pub seed: u64,
    len: usize,
    is_text: bool,
}

fn items(scenario: &Scenario, key: u64) -> impl ExactSizeIterator<Item = Item> {
    let mut rng = Rng::new(key);
    let count = if rng.one_in(16) {
        0
    } else {
        1 + rng.below(scenario.tensors)
    };
    (0..count as usize).map(move |_| {
        let is_large = rng.one_in(scenario.large_one_in);
        let is_text = is_large && rng.one_in(32);
        let len = rng.any_scale(if is_large { scenario.largest } else { 256 });
        Item {
            seed: rng.next_u64(),
            len: if is_text { LONG_TEXT } else { len as usize },
            is_text,
        }
    })
}

impl Item {
    fn bytes(self) -> Vec<u8> {
        let mut bytes = vec![0; self.len];
        pattern::fill(&mut bytes, self.seed);
        bytes
    }

    #[track_caller]
    pub fn check_bytes(self, bytes: &[u8]) {
        let is_right = bytes.len() == self.len && pattern::matches(bytes, self.seed);
        assert!(
            is_right,
            "wrong bytes: {} in place of {self:?}",
            bytes.len()
        );
    }

    #[track_caller]
    pub fn check(self, tensor: &Tensor) {
        match tensor.device().is_cpu() {
            true => self.check_bytes(tensor.as_bytes().unwrap()),
            false => self.check_bytes(&tensor.to_bytes().unwrap()),
        }
    }
}

pub fn write(scenario: &Scenario, key: u64, batch: &mut BatchMut<'_>) -> Result<()> {
    let items = items(scenario, key);
    let mut values = Vec::with_capacity(1 + items.len());
    values.push(Value::Int(key as i64));
    for item in items {
        let layout = Layout::of::<u8>([item.len])?;
        values.push(if item.is_text {
            Value::Bytes(item.bytes())
        } else if scenario.device_made && item.seed % 2 == 0 {
            let mut tensor = batch.reserve_on(&Device::cuda(0), layout, Stream::default())?;
            tensor.write_at(0, &item.bytes())?;
            tensor.into()
        } else {
            let mut tensor = batch.reserve(layout)?;
            pattern::fill(tensor.as_bytes_mut()?, item.seed);
            tensor.into()
        });
    }
    batch.set(Value::List(values));
    Ok(())
}

/// Checks that this is the whole batch of `key`, and shows each tensor to `keep`.
pub fn check(
    scenario: &Scenario,
    key: u64,
    batch: &Value<Tensor>,
    mut keep: impl FnMut(&Tensor, Item),
) {
    let Value::List(values) = batch else {
        panic!("a batch is a {}", batch.kind_name());
    };
    let found = values[0].as_int();
    assert_eq!(
        found,
        Some(key as i64),
        "a batch was lost, repeated or reordered"
    );
    let items = items(scenario, key);
    assert_eq!(values.len(), 1 + items.len());
    for (value, item) in values[1..].iter().zip(items) {
        match value {
            Value::Bytes(bytes) if item.is_text => item.check_bytes(bytes),
            Value::Tensor(tensor) if !item.is_text => {
                item.check(tensor);
                keep(tensor, item);
            }
            _ => panic!("{item:?} came as a {}", value.kind_name()),
        }
    }
}
