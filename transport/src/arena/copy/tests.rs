use super::{Copier, LINE, MIN_PIECE, MIN_SERIES, MIN_TOTAL, arch, copy_bytes};

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251 + 1) as u8).collect()
}

#[test]
fn every_kernel_equals_the_plain_copy_at_every_alignment_and_length() {
    let source = pattern(6 * LINE);
    for kernel in arch::kernels().map(Some).chain([None]) {
        for (to, from) in (0..LINE).flat_map(|to| (0..LINE).map(move |from| (to, from))) {
            // Every length meets every alignment of each side, without the full product.
            for len in ((to + from) % 8..=4 * LINE).step_by(8) {
                let src = &source[from..][..len];
                let (mut actual, mut expected) = ([0; 6 * LINE], [0; 6 * LINE]);
                expected[to..][..len].copy_from_slice(src);
                // SAFETY: both slices have `len` bytes, and the copier ends with the statement.
                unsafe { Copier(kernel).copy(actual[to..][..len].as_mut_ptr(), src.as_ptr(), len) };
                assert!(actual == expected, "{len} bytes from {from} to {to}");
            }
        }
    }
}

#[test]
fn only_a_long_piece_of_a_large_tensor_is_streamed() {
    let streams = |piece, series, total| Copier::new(piece, series, total).0.is_some();
    assert_eq!(
        streams(MIN_PIECE, MIN_SERIES, MIN_TOTAL),
        arch::kernels().next().is_some()
    );
    assert!(!streams(MIN_PIECE - 1, MIN_SERIES, MIN_TOTAL));
    assert!(!streams(MIN_PIECE, MIN_SERIES - 1, MIN_TOTAL));
    assert!(!streams(MIN_PIECE, MIN_SERIES, MIN_TOTAL - 1));
}

#[test]
fn a_large_tensor_is_filled_piece_by_piece() {
    let source = pattern(MIN_TOTAL + 77);
    for piece in [MIN_SERIES - 1, 150_001, source.len()] {
        let mut tensor = vec![0; source.len()];
        for (dst, src) in tensor.chunks_mut(piece).zip(source.chunks(piece)) {
            copy_bytes(dst, src, source.len());
        }
        assert!(tensor == source, "pieces of {piece} bytes");
    }
}

#[test]
#[should_panic(expected = "differ in length")]
fn unequal_slices_are_never_copied() {
    copy_bytes(&mut [0; 3], &[0; 4], MIN_TOTAL);
}
