use proptest::{collection::vec, prelude::*, sample::Index};

use super::{FEW, FreeList, Range, Ranges};
use crate::batch::tests::seeded;

const LEN: usize = 2048;

/// What lies between the held ranges.
fn gaps(held: &[Range]) -> Vec<Range> {
    let mut held = [held, &[(0, 0), (LEN, 0)]].concat();
    held.sort_unstable();
    let between = |pair: &[Range]| (pair[0].0 + pair[0].1, pair[1].0 - pair[0].0 - pair[0].1);
    held.windows(2)
        .map(between)
        .filter(|gap| gap.1 > 0)
        .collect()
}

#[derive(Clone, Debug)]
enum Step {
    Alloc {
        len: usize,
        align: usize,
    },
    Free(Index),
    /// Frees bytes that need not be held.
    FreeAnywhere(Range),
    TakeRun(usize),
}

fn steps() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => (1..48_usize, 0..6_u32).prop_map(|(len, bits)| Step::Alloc { len, align: 1_usize << bits }),
        8 => any::<Index>().prop_map(Step::Free),
        2 => (0..LEN + 8, 1..24_usize).prop_map(Step::FreeAnywhere),
        1 => (1..128_usize).prop_map(Step::TakeRun),
    ]
}

fn apply(step: Step, list: &mut FreeList, held: &mut Vec<Range>) {
    let free = gaps(held);
    match step {
        Step::Alloc { len, align } => {
            let start = |gap: &Range| gap.0.next_multiple_of(align);
            let mut fitting = free.iter().filter(|gap| start(gap) + len <= gap.0 + gap.1);
            let best = fitting.clone().min_by_key(|gap| gap.1);
            let offset = list.alloc(len, align);
            assert_eq!(offset.is_some(), best.is_some());
            if let (Some(offset), Some(best)) = (offset, best) {
                let used = fitting.find(|gap| start(gap) == offset).unwrap();
                // A range that is tight for its alignment may be passed over, but no other.
                assert!(
                    free.iter()
                        .all(|gap| gap.1 < len + align - 1 || gap.1 >= used.1)
                );
                assert!(free.len() > FEW / 4 || used == best);
                held.push((offset, len));
            }
        }
        Step::Free(_) if held.is_empty() => {}
        Step::Free(index) => {
            let (offset, len) = held.swap_remove(index.index(held.len()));
            assert!(list.free(offset, len));
        }
        Step::FreeAnywhere((offset, len)) => {
            let end = offset + len;
            let all_held = end <= LEN
                && free
                    .iter()
                    .all(|gap| gap.0 >= end || gap.0 + gap.1 <= offset);
            assert_eq!(list.free(offset, len), all_held);
            if all_held {
                let ends = held.iter().map(|range| (range.0, range.0 + range.1));
                let parts =
                    ends.flat_map(|(from, to)| [(from, to.min(offset)), (from.max(end), to)]);
                *held = parts
                    .filter(|(from, to)| from < to)
                    .map(|(from, to)| (from, to - from))
                    .collect();
            }
        }
        Step::TakeRun(min_len) => {
            let longest = free
                .iter()
                .copied()
                .max_by_key(|gap| gap.1)
                .filter(|gap| gap.1 >= min_len);
            assert_eq!(list.take_run(min_len), longest);
            held.extend(longest);
        }
    }
}

proptest! {
    #![proptest_config(seeded(96))]

    #[test]
    fn the_free_ranges_are_always_the_gaps_between_held_ones(islands in 0..64_usize, steps in vec(steps(), 0..200)) {
        let mut held: Vec<Range> = (0..islands).rev().map(|index| (index * 32, index % 31 + 1)).collect();
        let mut list = FreeList::with_held(LEN, &held).unwrap();
        for step in steps {
            apply(step, &mut list, &mut held);
            let free = gaps(&held);
            prop_assert_eq!(list.free_bytes(), free.iter().map(|gap| gap.1).sum::<usize>());
            prop_assert_eq!(list.is_unused(), held.is_empty());
            prop_assert_eq!(list.ranges().collect::<Vec<_>>(), free);
        }
        for (offset, len) in held {
            prop_assert!(list.free(offset, len));
        }
        prop_assert!(matches!(&list.ranges, Ranges::Few(ranges) if ranges == &[(0, LEN)]));
    }
}

#[test]
fn an_alignment_gap_stays_free() {
    let mut list = FreeList::new(512);
    assert_eq!(
        [list.alloc(1, 64), list.alloc(256, 256), list.alloc(192, 64)],
        [Some(0), Some(256), Some(64)]
    );
    assert_eq!(list.ranges().collect::<Vec<_>>(), [(1, 63)]);
}

#[test]
fn the_one_aligned_range_is_found_among_many_tight_ones() {
    let mut list = FreeList::full(1 << 20);
    assert!((0..100).all(|index| list.free(index * 1024 + 64, 256)));
    assert_eq!(list.alloc(256, 256), None);
    assert!(list.free(200 * 1024, 256));
    assert_eq!(list.alloc(256, 256), Some(200 * 1024));
}

#[test]
fn held_ranges_must_be_apart_and_inside() {
    for held in [
        [(0, 10), (9, 5)],
        [(5, 5), (5, 5)],
        [(0, 1), (60, 5)],
        [(0, 1), (usize::MAX, 2)],
    ] {
        assert!(FreeList::with_held(64, &held).is_none(), "{held:?}");
    }
    assert_eq!(
        FreeList::with_held(64, &[(32, 32), (0, 32)])
            .unwrap()
            .free_bytes(),
        0
    );
}

#[test]
fn extreme_sizes_do_not_overflow() {
    let mut list = FreeList::new(usize::MAX);
    assert_eq!(
        [
            list.alloc(1, 1),
            list.alloc(usize::MAX - 1, 64),
            list.alloc(0, 64)
        ],
        [Some(0), None, Some(0)]
    );
    assert!(!list.free(usize::MAX, 2));
    assert!(FreeList::new(0).is_unused());
}
