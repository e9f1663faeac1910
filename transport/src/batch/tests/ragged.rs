use proptest::{collection::vec, prelude::*, sample::select};

use super::{Fake, assert_invalid, seeded};
use crate::{DType, Layout, Ragged, Result, Value};

/// A tensor whose elements count up from zero.
fn counting(shape: &[usize]) -> Fake {
    Fake::new(
        shape,
        &(0..shape.iter().product::<usize>() as u32).collect::<Vec<_>>(),
    )
}

fn nested(rows: usize, cols: usize, shape: &[usize], offsets: &[i64]) -> Result<Ragged<Fake>> {
    Ragged::nested(rows, cols, counting(shape), Fake::vector(offsets))
}

fn embedding(shape: &[usize], offsets: &[i64]) -> Result<Ragged<Fake>> {
    Ragged::embedding(counting(shape), Fake::vector(offsets))
}

fn running_sums(lens: &[usize]) -> Vec<i64> {
    (0..=lens.len())
        .map(|end| lens[..end].iter().sum::<usize>() as i64)
        .collect()
}

/// Checks that the cells, row by row, have these lengths and count up from zero.
fn assert_cells(ragged: &Ragged<Fake>, lens: impl IntoIterator<Item = usize>) {
    let indices = (0..ragged.rows()).flat_map(|row| (0..ragged.cols()).map(move |col| (row, col)));
    let cells: Vec<&[u32]> = indices
        .map(|(row, col)| ragged.cell(row, col).unwrap())
        .collect();
    assert!(cells.iter().map(|cell| cell.len()).eq(lens));
    assert!(
        cells
            .concat()
            .into_iter()
            .eq(0..ragged.values().layout.len() as u32)
    );
}

#[test]
fn bad_offsets_are_named() {
    assert_invalid(nested(1, 2, &[4], &[1, 2, 4]), "first ragged offset is 1");
    assert_invalid(nested(1, 2, &[4], &[0, -1, 4]), "from 0 to -1 at entry 1");
    assert_invalid(nested(1, 2, &[4], &[0, 9, 4]), "from 9 to 4 at entry 2");
    assert_invalid(
        nested(1, 2, &[4], &[0, 2, 5]),
        "offset is 5, but the values end at 4",
    );
    assert_invalid(
        embedding(&[2, 4], &[0, 3]),
        "offset is 3, but the values end at 4",
    );
}

#[test]
fn bad_layouts_are_named() {
    assert_invalid(nested(2, 2, &[4], &[0, 4]), "int64[5], not int64[2]");
    assert_invalid(nested(1, 1, &[], &[0, 1]), "need an axis");
    assert_invalid(nested(usize::MAX, 2, &[0], &[0]), "too many cells");
    assert_invalid(nested(usize::MAX, 1, &[0], &[]), "too many cells");
    assert_invalid(embedding(&[4], &[0, 4]), "[rows, width]");
    assert_invalid(embedding(&[1, 0], &[]), "int64[1], not int64[0]");
    assert_invalid(
        Ragged::nested(1, 1, counting(&[1]), Fake::vector(&[0_i32, 1])),
        "not int32[2]",
    );
}

#[test]
fn an_embedding_without_rows_keeps_its_columns() {
    let ragged = embedding(&[0], &[0, 2, 5]).unwrap();
    assert_eq!((ragged.rows(), ragged.cols()), (0, 2));
}

#[test]
fn a_cell_is_refused_unless_it_can_be_a_slice() {
    let mut ragged = embedding(&[2, 3], &[0, 1, 3]).unwrap();
    assert_invalid(ragged.cell::<u32>(2, 0), "outside 2 rows and 2 columns");
    assert_invalid(ragged.cell::<u32>(0, 2), "outside");
    assert_invalid(ragged.cell::<f32>(0, 0), "as float32");
    ragged.values_mut().layout = Layout::with_strides(DType::U32, [2, 3], &[1, 2]).unwrap();
    assert_invalid(ragged.cell::<u32>(0, 0), "in C order");
    *ragged.values_mut() = counting(&[1, 3]);
    assert_invalid(ragged.cell::<u32>(1, 0), "[rows, width]");
}

#[test]
fn on_a_device_only_the_layouts_are_checked() {
    let offsets = || Fake::vector(&[7_i64, 7]).on_device();
    assert_invalid(Ragged::nested(1, 2, counting(&[4]), offsets()), "int64[3]");
    let ragged = Ragged::nested(1, 1, counting(&[4]), offsets()).unwrap();
    assert_invalid(ragged.cell::<u32>(0, 0), "on a device");
}

proptest! {
    #![proptest_config(seeded(512))]

    #[test]
    fn nested_cells_divide_the_values(rows in 0..4_usize, cols in 0..4_usize, lens in vec(0..3_usize, 9), inner in vec(0..3_usize, 0..3)) {
        let lens = &lens[..rows * cols];
        let shape = [&[lens.iter().sum()], &inner[..]].concat();
        let ragged = nested(rows, cols, &shape, &running_sums(lens)).unwrap();
        assert_cells(&ragged, lens.iter().map(|len| len * inner.iter().product::<usize>()));
    }

    #[test]
    fn embedding_cells_divide_each_row(rows in 0..4_usize, widths in vec(0..3_usize, 0..4)) {
        let ragged = embedding(&[rows, widths.iter().sum()], &running_sums(&widths)).unwrap();
        prop_assert_eq!((ragged.rows(), ragged.cols()), (rows, widths.len()));
        assert_cells(&ragged, widths.repeat(rows));
    }

    #[test]
    fn offsets_that_change_later_are_checked_again(
        middle in vec(select(&[i64::MIN, -1, 0, 1, 2, 3, 4, 5, i64::MAX][..]), 3),
    ) {
        let offsets = [&[0], &middle[..], &[4]].concat();
        let value = Value::from(nested(1, 4, &[4], &[0, 1, 2, 3, 4]).unwrap()).map(|tensor| {
            if tensor.layout.dtype() == DType::I64 { Fake::vector(&offsets) } else { tensor }
        });
        let ragged = value.as_ragged().unwrap();
        prop_assert_eq!(ragged.validate().is_ok(), offsets.is_sorted());
        for (col, pair) in offsets.windows(2).enumerate() {
            let expected = [0, pair[0], pair[1], 4].is_sorted().then(|| (pair[0] as u32..pair[1] as u32).collect());
            prop_assert_eq!(ragged.cell(0, col).ok().map(<[u32]>::to_vec), expected);
        }
    }
}
