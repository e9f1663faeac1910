//! Files that NumPy and safetensors wrote; `fixtures/make.py` makes them again.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use pinlane::ErrorKind::{self, InvalidData, InvalidInput, Unsupported};
use pinlane_loader::{Dataset, FileDataset, Rng};
use proptest::prelude::*;
use serde::Deserialize;

use crate::support::*;

#[derive(Debug, Deserialize)]
struct Field {
    dtype: String,
    shape: Vec<usize>,
    crc32: u32,
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("fixtures")
        .join(name)
}

fn open(path: &Path) -> pinlane::Result<FileDataset> {
    FileDataset::open([path])
}

#[test]
fn every_file_loads_as_numpy_reads_it() {
    let expected = fs::read(fixture("expected.json")).unwrap();
    let expected: BTreeMap<String, BTreeMap<String, Field>> =
        serde_json::from_slice(&expected).unwrap();
    assert_eq!(
        expected.len(),
        fs::read_dir(fixture("good")).unwrap().count()
    );
    for (file, fields) in expected {
        let dataset = open(&fixture(&format!("good/{file}"))).unwrap();
        assert!(
            dataset.fields().map(|field| field.0).eq(fields.keys()),
            "{file}"
        );
        let backwards = |len, _, _: &mut Rng| (0..len).rev().collect();
        let mut forwards = builder().threads(2, dataset.clone()).unwrap();
        let forwards: Vec<_> = forwards.epoch(0).map(Result::unwrap).collect();
        let whole = builder().batch_size(99).sampler(backwards);
        let backwards = whole
            .no_workers(dataset.clone())
            .unwrap()
            .next_batch()
            .unwrap();

        for (name, field) in fields {
            assert_eq!(dataset.len(), field.shape[0]);
            let mut bytes: Vec<u8> = Vec::new();
            for tensor in forwards.iter().map(|batch| batch.tensor(&name).unwrap()) {
                assert_eq!(tensor.dtype().name(), field.dtype, "{file}");
                assert!(tensor.shape()[1..] == field.shape[1..] && tensor.layout().is_contiguous());
                bytes.extend(tensor.as_bytes().unwrap());
            }
            assert_eq!(crc32fast::hash(&bytes), field.crc32, "{name} in {file}");
            if !bytes.is_empty() {
                let samples = bytes.chunks(bytes.len() / dataset.len()).rev();
                let tensor = backwards.as_ref().unwrap().tensor(&name).unwrap();
                assert!(
                    samples.flatten().eq(tensor.as_bytes().unwrap()),
                    "{name} in {file}"
                );
            }
        }
    }
}

#[test]
fn what_cannot_be_loaded_is_refused_with_the_file_and_the_cause() {
    for (file, kind, cause) in [
        ("bad/object.npy", Unsupported, "object array"),
        ("bad/strings.npy", Unsupported, "holds strings"),
        ("bad/dates.npy", Unsupported, "holds dates"),
        ("bad/structured.npy", Unsupported, "structured array"),
        ("bad/archive.npz", Unsupported, "zip archive"),
        ("bad/scalar.npy", InvalidData, "no first axis"),
        ("bad/unequal.safetensors", InvalidData, "has 7 samples"),
        ("bad/nothing.safetensors", InvalidData, "no tensor"),
        ("make.py", InvalidData, "neither a .npy nor a .safetensors"),
        ("good", InvalidInput, "not a regular file"),
        ("missing.npy", ErrorKind::NotFound, ""),
    ] {
        assert_error(open(&fixture(file)), kind, &[file, cause]);
    }
    let pair = |a, b| FileDataset::open([fixture(a), fixture(b)]);
    let phrases = ["f4.npy has 11", "no_samples.npy has 0"];
    assert_error(
        pair("good/f4.npy", "good/no_samples.npy"),
        InvalidData,
        &phrases,
    );
    assert_error(
        pair("good/f4.npy", "good/f4.npy"),
        InvalidInput,
        &["named \"f4\""],
    );
    assert_error(FileDataset::open([""; 0]), InvalidInput, &["at least one"]);
}

#[test]
fn a_file_that_is_cut_anywhere_is_called_truncated() {
    let directory = tempfile::tempdir().unwrap();
    let cut = directory.path().join("cut");
    for file in [
        "good/f4.npy",
        "good/version3.npy",
        "good/safetensors_named.npy",
    ] {
        let bytes = fs::read(fixture(file)).unwrap();
        for len in 1..bytes.len() {
            fs::write(&cut, &bytes[..len]).unwrap();
            assert_error(open(&cut), InvalidData, &["cut: ", "truncated"]);
        }
    }
}

#[test]
fn headers_of_other_writers_are_read_and_impossible_ones_refused() {
    let directory = tempfile::tempdir().unwrap();
    let with_header = |header: &str| {
        let path = directory.path().join("x.npy");
        let prelude = [
            &b"\x93NUMPY\x01\x00"[..],
            &(header.len() as u16).to_le_bytes(),
        ]
        .concat();
        fs::write(&path, [&prelude, header.as_bytes(), &[0; 24]].concat()).unwrap();
        open(&path).map(|dataset| dataset.len())
    };
    let shaped = |shape| format!("{{'descr': '<i4', 'fortran_order': False, 'shape': {shape}, }}");
    assert_eq!(with_header(&shaped("(3L, 2L)")).unwrap(), 3);
    let terse = r#"{"shape":(6,),"fortran_order":True,"descr":"=f4"}"#;
    assert_eq!(with_header(terse).unwrap(), 6);
    assert_error(with_header(&shaped("(-3, 2)")), InvalidData, &["malformed"]);
    let huge = shaped("(9223372036854775807, 9223372036854775807)");
    assert_error(with_header(&huge), InvalidData, &["impossible"]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_file_is_refused_or_read_inside_its_bounds(
        file in prop::sample::select(&["good/big_endian_fortran.npy", "good/safetensors_named.npy"]),
        patches in prop::collection::vec((0..200usize, prop::sample::select(b"0129,()[]' \xff")), 1..3),
    ) {
        let mut bytes = fs::read(fixture(file)).unwrap();
        patches.into_iter().for_each(|(at, byte)| bytes[at] = byte);
        let damaged = tempfile::NamedTempFile::new().unwrap();
        fs::write(&damaged, bytes).unwrap();
        if let Ok(dataset) = open(damaged.path()) {
            let mut loader = builder().no_workers(dataset).unwrap();
            prop_assert!(loader.epoch(0).all(|batch| batch.is_ok()));
        }
    }
}
