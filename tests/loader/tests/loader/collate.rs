//! Stacking, padding and ragged rows.

use pinlane::{Batch, BatchMut, ErrorKind, Result};
use pinlane_loader::{Collate, Context, Dataset, DatasetResult};

use crate::support::*;

#[derive(Clone)]
struct Once(fn(&mut BatchMut) -> Result<()>);

impl Dataset for Once {
    fn len(&self) -> usize {
        1
    }

    fn fill(&mut self, _: &[usize], batch: &mut BatchMut, _: &mut Context) -> DatasetResult {
        Ok((self.0)(batch)?)
    }
}

fn made(fill: fn(&mut BatchMut) -> Result<()>) -> Result<Batch> {
    Ok(builder().threads(1, Once(fill))?.next_batch()?.unwrap())
}

fn field<'a>(batch: &'a Batch, name: &str) -> (&'a [usize], &'a [i32]) {
    let tensor = batch.tensor(name).unwrap();
    (tensor.shape(), tensor.as_slice().unwrap())
}

const ROWS: [&[i32]; 3] = [&[1, 2], &[], &[3, 4, 5]];
const NO_ROWS: [&[i32]; 0] = [];

#[test]
fn rows_are_stacked_padded_or_kept_ragged() {
    let batch = made(|batch| {
        batch.stack("stacked", [1, 2], [[1, 2], [3, 4]])?;
        batch.pad("padded", -1, ROWS)?;
        batch.ragged("ragged", ROWS)
    });
    let batch = batch.unwrap();
    assert_eq!(
        field(&batch, "stacked"),
        (&[2, 1, 2][..], &[1, 2, 3, 4][..])
    );
    let padded = [1, 2, -1, -1, -1, -1, 3, 4, 5];
    assert_eq!(field(&batch, "padded"), (&[3, 3][..], &padded[..]));
    let ragged = batch.ragged("ragged").unwrap();
    assert_eq!(
        [0, 1, 2].map(|row| ragged.cell::<i32>(row, 0).unwrap()),
        ROWS
    );
}

#[test]
fn no_rows_and_empty_rows_keep_their_shapes() {
    let batch = made(|batch| {
        batch.stack("stacked", [5], NO_ROWS)?;
        batch.pad("no rows", 0, NO_ROWS)?;
        batch.pad("empty rows", 0, [ROWS[1]; 2])?;
        batch.ragged("ragged", [ROWS[1]; 2])
    });
    let batch = batch.unwrap();
    let shapes = ["stacked", "no rows", "empty rows"].map(|name| field(&batch, name).0);
    assert_eq!(shapes, [[0, 5], [0, 0], [2, 0]]);
    assert_eq!(batch.ragged("ragged").unwrap().rows(), 2);
}

#[test]
fn a_large_stack_of_odd_samples_is_exact() {
    const WIDTH: i32 = 70_001;
    let sample = |row| (row * WIDTH..(row + 1) * WIDTH).collect::<Vec<i32>>();
    let mut heap = pinlane::internal::Heap::default();
    let mut batch = pinlane::internal::heap_batch(&mut heap);
    batch
        .stack("x", [WIDTH as usize], (0..9).map(sample))
        .unwrap();
    let batch = pinlane::internal::finish_heap_batch(batch).unwrap();
    assert!(field(&batch, "x").1.iter().copied().eq(0..9 * WIDTH));
}

#[test]
fn a_sample_of_the_wrong_size_is_named() {
    let phrases = ["sample 1 of \"x\" has 0 elements", "[2]"];
    assert_error(
        made(|batch| batch.stack("x", [2], ROWS)),
        ErrorKind::Worker,
        &phrases,
    );
}
