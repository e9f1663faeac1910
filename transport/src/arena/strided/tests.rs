use proptest::{collection::vec, prelude::*, sample::select};

use super::Strided;
use crate::{
    Complex, DType,
    batch::tests::{assert_invalid, ordered_shapes, positions, seeded},
};

fn copy(view: &Strided<'_>, total: usize) -> Vec<u8> {
    let mut dst = vec![0; view.byte_len()];
    view.copy_to(&mut dst, total).unwrap();
    dst
}

/// Compares a copy with one made element by element, from a source with no byte to spare at its end.
fn check(dtype: DType, shape: &[usize], strides: &[isize], misalign: usize, swapped: bool) {
    let positions = positions(shape, strides.iter().copied());
    let start = misalign + positions.iter().min().map_or(0, |min| min.unsigned_abs());
    let len = start
        + positions
            .iter()
            .max()
            .map_or(0, |&max| max as usize + dtype.size());
    let source: Vec<u8> = (0..len as u32)
        .map(|index| (index.wrapping_mul(0x9e37_79b9) >> 24) as u8)
        .collect();
    let mut expected = Vec::new();
    for position in positions {
        expected.extend(&source[start.wrapping_add_signed(position)..][..dtype.size()]);
    }

    let mut view = Strided::new(&source, dtype, shape, strides, start).unwrap();
    if swapped {
        view = view.byte_swapped();
        expected
            .chunks_mut(dtype.part_size())
            .for_each(<[u8]>::reverse);
    }
    for total in [0, usize::MAX] {
        assert!(copy(&view, total) == expected, "{view:?}");
    }
    if !expected.is_empty() {
        assert_invalid(
            Strided::new(&source[..len - 1], dtype, shape, strides, start),
            "leaves its",
        );
        if let Some(early) = (start - misalign).checked_sub(1) {
            assert_invalid(
                Strided::new(&source, dtype, shape, strides, early),
                "leaves its",
            );
        }
    }
}

proptest! {
    #![proptest_config(seeded(768))]

    #[test]
    fn a_sliced_flipped_broadcast_or_permuted_array_is_copied_in_c_order(
        dtype in select(DType::ALL),
        (shape, order) in ordered_shapes(prop_oneof![vec(1..5_usize, 0..6), vec(0..48_usize, 2)]),
        changes in vec((select(&[1, 1, 1, 1, -1, 2, 0][..]), select(&[0, 0, 0, 1][..])), 6),
        misalign in 0..16_usize,
        swapped: bool,
    ) {
        let (mut strides, mut span) = (vec![0; shape.len()], dtype.size() as isize);
        for (axis, (step, padding)) in order.into_iter().zip(changes) {
            strides[axis] = span * step;
            span = span.max(strides[axis].abs() * shape[axis] as isize) + padding;
        }
        check(dtype, &shape, &strides, misalign, swapped);
    }

    #[test]
    fn elements_may_overlap(dtype in select(DType::ALL), axes in vec((0..5_usize, -20..20_isize), 0..5)) {
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        check(dtype, &shape, &strides, 0, false);
    }
}

#[test]
fn images_larger_than_a_tile_are_rearranged() {
    let (height, width) = (67, 131);
    let (row, plane) = (width as isize, (height * width) as isize);
    // Channels first, channels last, mirrored, channels reversed, transposed.
    check(DType::U8, &[3, height, width], &[1, 3 * row, 3], 0, false);
    check(DType::U8, &[height, width, 3], &[row, 1, plane], 0, false);
    check(DType::U8, &[height, width, 3], &[3 * row, -3, 1], 0, false);
    check(DType::U8, &[height, width, 3], &[3 * row, 3, -1], 0, false);
    check(DType::F64, &[width, height], &[8, 8 * row], 1, false);
}

#[test]
fn long_rows_of_a_crop_are_streamed_intact() {
    check(DType::F32, &[2, 5, 1201], &[40_000, -5000, 4], 3, false);
}

#[test]
fn swapping_keeps_the_parts_of_a_complex_number_in_order() {
    let number = [Complex {
        re: 1.0_f32,
        im: 2.0,
    }];
    let view = Strided::from_slice(&number, []).unwrap();
    let swapped = |part: f32| part.to_bits().swap_bytes().to_ne_bytes();
    assert_eq!(
        copy(&view.byte_swapped(), 0),
        [swapped(1.0), swapped(2.0)].concat()
    );
}

#[test]
fn the_stride_of_an_axis_of_one_may_be_anything() {
    let view = Strided::new(
        &[1, 2],
        DType::U8,
        [1, 2, 1],
        &[isize::MIN, -1, isize::MAX],
        1,
    )
    .unwrap();
    assert_eq!(copy(&view, 0), [2, 1]);
}

#[test]
fn a_view_that_does_not_add_up_is_refused() {
    let bytes = [0; 8];
    assert_invalid(
        Strided::new(&bytes, DType::U8, [2, 2], &[1], 0),
        "needs 2 strides, not 1",
    );
    assert_invalid(
        Strided::new(&bytes, DType::U8, [3], &[isize::MAX], 0),
        "more than all memory",
    );
    assert_invalid(
        Strided::new(&bytes, DType::U8, [], &[], usize::MAX),
        "leaves its 8 bytes",
    );
    assert_invalid(
        Strided::from_slice(&bytes, [3, 3]),
        "needs 9 elements, not 8",
    );
    assert_invalid(
        Strided::from_slice(&bytes, [8])
            .unwrap()
            .copy_to(&mut [0; 7], 0),
        "8 bytes, not 7",
    );
}

#[test]
fn only_an_empty_view_may_be_null() {
    // SAFETY: there is no element, or the view is refused.
    let null = |len| unsafe { Strided::from_raw(std::ptr::null(), DType::F32, [len], &[4]) };
    assert_eq!(copy(&null(0).unwrap(), 0), []);
    assert_invalid(null(1), "null pointer");
}
