//! Tests of the value tree, and the helpers that other unit tests share.

mod dtype;
mod layout;
mod map;
mod ragged;
mod value;
mod wire;

use proptest::{prelude::*, sample::select, test_runner::RngSeed};

use super::{DType, Element, Layout, Leaf};
use crate::{ErrorKind, Result};

/// Runs the same cases every time, and writes no file.
pub(crate) fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(0x5eed),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

#[track_caller]
pub(crate) fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let Err(error) = result else {
        panic!("expected {kind:?} with {words:?}, but the call succeeded");
    };
    assert!(
        error.kind() == kind && error.to_string().contains(words),
        "expected {kind:?} with {words:?}, not {error:?}"
    );
}

#[track_caller]
pub(crate) fn assert_invalid<T>(result: Result<T>, words: &str) {
    assert_fails(result, ErrorKind::InvalidInput, words);
}

/// Every index of `shape`, in C order, as its position under `strides`.
pub(crate) fn positions(shape: &[usize], strides: impl IntoIterator<Item = isize>) -> Vec<isize> {
    shape
        .iter()
        .zip(strides)
        .fold(vec![0], |outer, (&len, stride)| {
            let along = |start: isize| (0..len as isize).map(move |index| start + index * stride);
            outer.into_iter().flat_map(along).collect()
        })
}

/// A shape with its axes in some order, the innermost first.
pub(crate) fn ordered_shapes(
    shapes: impl Strategy<Value = Vec<usize>>,
) -> impl Strategy<Value = (Vec<usize>, Vec<usize>)> {
    shapes.prop_flat_map(|shape| {
        let order = Just((0..shape.len()).collect::<Vec<_>>()).prop_shuffle();
        (Just(shape), order)
    })
}

pub(crate) fn dense_strides(shape: &[usize], order: &[usize]) -> Vec<usize> {
    let (mut strides, mut span) = (vec![0; shape.len()], 1);
    for &axis in order {
        strides[axis] = span;
        span *= shape[axis];
    }
    strides
}

pub(crate) fn layouts() -> impl Strategy<Value = Layout> {
    let shapes = ordered_shapes(prop::collection::vec(0..4_usize, 0..7));
    (select(DType::ALL), shapes).prop_map(|(dtype, (shape, order))| {
        Layout::with_strides(dtype, &shape, &dense_strides(&shape, &order)).unwrap()
    })
}

/// A tensor on the heap, or one that claims to be on a device.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Fake {
    pub layout: Layout,
    words: Option<Vec<u64>>,
}

impl Fake {
    pub(crate) fn new<E: Element>(shape: &[usize], elements: &[E]) -> Self {
        Self::from_bytes(
            Layout::of::<E>(shape).unwrap(),
            bytemuck::cast_slice(elements),
        )
    }

    pub(crate) fn vector<E: Element>(elements: &[E]) -> Self {
        Self::new(&[elements.len()], elements)
    }

    pub(crate) fn from_bytes(layout: Layout, bytes: &[u8]) -> Self {
        assert_eq!(bytes.len(), layout.byte_len());
        let mut words = vec![0; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Self {
            layout,
            words: Some(words),
        }
    }

    pub(crate) fn on_device(self) -> Self {
        Self {
            words: None,
            ..self
        }
    }
}

impl Leaf for Fake {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn host_bytes(&self) -> Option<&[u8]> {
        Some(&bytemuck::cast_slice(self.words.as_ref()?)[..self.layout.byte_len()])
    }
}
