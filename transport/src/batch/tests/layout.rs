use proptest::{collection::vec, prelude::*};

use super::{assert_invalid, dense_strides, ordered_shapes, positions, seeded};
use crate::{DType, Layout, limits::MAX_RANK};

fn places(shape: &[usize], strides: &[usize]) -> Vec<isize> {
    positions(shape, strides.iter().map(|&stride| stride as isize))
}

#[test]
fn a_new_layout_is_in_c_order() {
    let layout = Layout::of::<f32>([2, 3, 4]).unwrap();
    assert_eq!(
        (layout.shape(), layout.strides()),
        (&[2, 3, 4][..], &[12, 4, 1][..])
    );
    assert_eq!(
        (layout.len(), layout.byte_len(), layout.is_contiguous()),
        (24, 96, true)
    );
}

#[test]
fn no_axes_make_one_element_and_a_zero_axis_makes_none() {
    assert_eq!(Layout::of::<i64>([]).unwrap().byte_len(), 8);
    let empty = Layout::of::<i64>([3, 0, 2]).unwrap();
    assert_eq!(
        (empty.is_empty(), empty.byte_len(), empty.strides()),
        (true, 0, &[2, 2, 1][..])
    );
}

#[test]
fn a_shape_may_span_isize_max_bytes_and_no_more() {
    let max = isize::MAX as usize;
    assert_eq!(Layout::of::<u8>([max]).unwrap().byte_len(), max);
    assert_invalid(Layout::of::<u16>([max / 2 + 1]), "spans more than");
    for shape in [
        [max + 1, 1, 1],
        [max, max, 1],
        [0, max, max],
        [max, 0, 2],
        [max, max, 0],
    ] {
        assert_invalid(Layout::of::<u8>(shape), "spans more than");
    }
}

#[test]
fn rank_is_limited() {
    assert_eq!(
        Layout::of::<u8>([1; MAX_RANK]).unwrap().shape(),
        [1; MAX_RANK]
    );
    assert_invalid(Layout::of::<u8>([1; MAX_RANK + 1]), "65 axes");
}

#[test]
fn bad_strides_are_named() {
    assert_invalid(
        Layout::with_strides(DType::U8, [2, 3], &[1]),
        "needs 2 strides, not 1",
    );
    assert_invalid(
        Layout::with_strides(DType::U8, [2, 3], &[usize::MAX, 1]),
        "gaps or overlaps",
    );
}

#[test]
fn one_channels_last_image_keeps_the_strides_that_pytorch_gives_it() {
    let layout = Layout::with_strides(DType::U8, [1, 3, 4, 5], &[0, 1, 15, 3]).unwrap();
    assert_eq!(layout.strides(), [60, 1, 15, 3]);
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn a_permutation_keeps_every_element_in_its_place(
        (shape, order) in ordered_shapes(vec(0..4_usize, 0..7)),
        noise: usize,
    ) {
        let strides = dense_strides(&shape, &order);
        let layout = Layout::with_strides(DType::F32, &shape, &strides).unwrap();
        let placed = places(&shape, layout.strides());
        prop_assert_eq!(&placed, &places(&shape, &strides));
        prop_assert_eq!(layout.len(), placed.len());
        prop_assert_eq!(layout.is_contiguous(), placed.is_sorted());
        prop_assert_eq!(layout == Layout::of::<f32>(&shape).unwrap(), placed.is_sorted());

        let ignored = |(&len, &stride)| if len == 1 || layout.is_empty() { noise } else { stride };
        let noisy: Vec<usize> = shape.iter().zip(&strides).map(ignored).collect();
        prop_assert_eq!(Layout::with_strides(DType::F32, &shape, &noisy).unwrap(), layout);
    }

    #[test]
    fn strides_are_accepted_exactly_when_they_are_dense(axes in vec((1..4_usize, 0..7_usize), 0..4)) {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        let mut placed = places(&shape, &strides);
        placed.sort_unstable();
        let dense = placed.iter().copied().eq(0..placed.len() as isize);
        prop_assert_eq!(Layout::with_strides(DType::U8, &shape, &strides).is_ok(), dense);
    }
}
