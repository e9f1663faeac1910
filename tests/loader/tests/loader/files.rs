//! Files that NumPy and safetensors wrote; `fixtures/make.py` makes them again.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use pinlane::ErrorKind::{InvalidData, InvalidInput, NotFound, Unsupported};
use pinlane::{Batch, Tensor, Value};
use pinlane_loader::{Dataset, FileDataset, FileField, LoaderBuilder, Rng};
use proptest::prelude::*;
use serde::Deserialize;
use serde::de::DeserializeOwned;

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

fn expected<T: DeserializeOwned>(name: &str) -> BTreeMap<String, T> {
    serde_json::from_slice(&fs::read(fixture(name)).unwrap()).unwrap()
}

/// Each sample's bytes, as `make.py` hashes them.
fn samples(value: &Value<Tensor>) -> Vec<Vec<u8>> {
    match value {
        Value::Tensor(tensor) => {
            let (bytes, count) = (tensor.as_bytes().unwrap(), tensor.shape()[0]);
            let len = bytes.len() / count;
            (0..count).map(|n| bytes[n * len..][..len].into()).collect()
        }
        Value::List(items) => items.iter().map(|item| samples(item).concat()).collect(),
        Value::Str(text) => vec![[text.as_bytes(), &[0]].concat()],
        Value::Bytes(bytes) => vec![[&bytes[..], &[0]].concat()],
        other => panic!("{other:?}"),
    }
}

/// One field's samples, from a whole epoch.
fn load(builder: LoaderBuilder, dataset: &FileDataset, field: &FileField) -> Vec<Vec<u8>> {
    let mut loader = builder.no_workers(dataset.clone()).unwrap();
    let batch = |batch: pinlane::Result<Batch>| {
        let batch = batch.unwrap();
        let value = batch.value().get(field.name()).unwrap();
        assert_eq!(value.as_tensor().map(Tensor::dtype), field.dtype());
        assert!(
            value
                .as_tensor()
                .is_none_or(|it| &it.shape()[1..] == field.sample_shape())
        );
        samples(value)
    };
    loader.epoch(0).flat_map(batch).collect()
}

#[track_caller]
fn assert_loads_as(dataset: &FileDataset, fields: &BTreeMap<String, Field>) {
    assert_eq!(dataset.schema().len(), fields.len(), "{fields:?}");
    for field in dataset.schema() {
        let (name, wanted) = (field.name(), &fields[field.name()]);
        assert_eq!(field.type_name(), wanted.dtype, "{name}");
        assert_eq!(
            [&[dataset.len()], field.sample_shape()].concat(),
            wanted.shape,
            "{name}"
        );
        let forwards = load(builder(), dataset, field);
        assert_eq!(crc32fast::hash(&forwards.concat()), wanted.crc32, "{name}");
        let backwards = builder().sampler(|len, _, _: &mut Rng| (0..len).rev().collect());
        assert!(
            load(backwards, dataset, field).iter().rev().eq(&forwards),
            "{name}"
        );
    }
}

fn names(dataset: &FileDataset) -> Vec<&str> {
    dataset.schema().iter().map(FileField::name).collect()
}

fn named(name: &str, pattern: &str) -> String {
    format!("{name}={}", fixture(pattern).display())
}

#[test]
fn every_file_loads_as_numpy_reads_it() {
    let expected = expected("expected.json");
    assert_eq!(
        expected.len(),
        fs::read_dir(fixture("good")).unwrap().count()
    );
    for (file, fields) in expected {
        assert_loads_as(&open(&fixture(&format!("good/{file}"))).unwrap(), &fields);
    }
}

#[test]
fn shards_join_in_natural_order_however_they_are_given() {
    let fields = &expected("expected.json")["npy_shards"];
    let by_pattern = ["image", "label"].map(|it| named(it, &format!("good/npy_shards/{it}-*")));
    assert_loads_as(&FileDataset::open(by_pattern).unwrap(), fields);
    let as_a_shell_sorts = [0, 1, 10, 2].map(|n| fixture(&format!("good/npz_shards/part-{n}.npz")));
    assert_loads_as(&FileDataset::open(as_a_shell_sorts).unwrap(), fields);
    assert_loads_as(&open(&fixture("good/npz_shards/*.npz")).unwrap(), fields);

    let shard = |n| named("label", &format!("good/npy_shards/label-{n}-of-4.npy"));
    let one_by_one = FileDataset::open([shard(10), shard(0)]).unwrap();
    let labels = load(builder(), &one_by_one, &one_by_one.schema()[0]);
    assert_eq!(
        Vec::from_iter(labels.iter().map(|it| it.len() - 1)),
        [9, 10, 0, 1, 2]
    );
}

#[test]
fn a_folders_fields_must_have_shards_of_the_same_numbers() {
    let directory = tempfile::tempdir().unwrap();
    let at = |name: &str| directory.path().join(format!("{name}.npy"));
    for name in ["x224-00", "x224-01", "y-0", "y-2"] {
        fs::copy(fixture("good/f4.npy"), at(name)).unwrap();
    }
    let words = ["x224-01.npy would be paired with", "y-2.npy"];
    assert_error(open(directory.path()), InvalidData, &words);
    fs::rename(at("y-2"), at("y-1")).unwrap();
    assert_eq!(open(directory.path()).unwrap().len(), 22);
}

#[test]
fn files_that_differ_only_in_a_number_need_one_of_two_spellings() {
    let directory = tempfile::tempdir().unwrap();
    let paths = ["part-0.npy", "part-1.npy"].map(|name| directory.path().join(name));
    for path in &paths {
        fs::copy(fixture("good/f4.npy"), path).unwrap();
    }
    let message = FileDataset::open(&paths).unwrap_err().to_string();
    let spelling = |label| {
        let line = message.lines().find(|line| line.trim().starts_with(label));
        FileDataset::open(line.unwrap().split('\'').skip(1).step_by(2)).unwrap()
    };
    let (shards, fields) = (spelling("shards:"), spelling("fields:"));
    assert_eq!((shards.len(), names(&shards)), (22, vec!["part"]));
    assert_eq!(
        (fields.len(), names(&fields)),
        (11, vec!["part-0", "part-1"])
    );

    // Beside the shards, a folder may hold notes and hidden files, but no shard that is still packed.
    for name in ["README.md", "._part-0.npy"] {
        fs::write(directory.path().join(name), "other").unwrap();
    }
    assert_eq!(open(directory.path()).unwrap().len(), 22);
    fs::copy(
        fixture("bad/f4.npy.gz"),
        directory.path().join("part-2.npy.gz"),
    )
    .unwrap();
    assert_error(
        open(directory.path()),
        Unsupported,
        &["part-2.npy.gz", "gunzip"],
    );
}

#[test]
fn fields_that_are_not_picked_cannot_stand_in_the_way() {
    let pick =
        |names: &[&str]| FileDataset::open_fields([fixture("bad/extras.npz")], names.to_vec());
    let picked = pick(&["x", "meta", "y", "name"]).unwrap();
    assert_eq!(names(&picked), ["x", "meta.x", "meta.id", "y", "name"]);
    assert_loads_as(&picked, &expected("expected.json")["stored.npz"]);
    assert_eq!(picked.fields().len(), 4);
    assert_eq!(names(&pick(&["meta.id"]).unwrap()), ["meta.id"]);
    assert_error(pick(&["z"]), NotFound, &["\"z\"", "\"classes\"", "\"x\""]);
    assert_error(
        pick(&["x", "classes"]),
        InvalidData,
        &["has 2 samples", "--fields"],
    );
    assert_error(pick(&["version"]), InvalidData, &["scalar"]);
}

#[test]
fn what_cannot_be_loaded_is_refused_with_the_file_and_the_cause() {
    for (file, kind, cause) in [
        ("bad/object.npy", Unsupported, "object array"),
        ("bad/object_member.npy", Unsupported, "member \"b\""),
        ("bad/extras.npz", Unsupported, "info.npy: its dtype"),
        ("bad/bfloat16.npy", Unsupported, "ml_dtypes"),
        ("bad/float8_e4m3fn.npy", Unsupported, "ml_dtypes"),
        ("bad/float8_e5m2.npy", Unsupported, "ml_dtypes"),
        ("bad/longdouble.npy", Unsupported, "extended precision"),
        ("bad/torch.pt", Unsupported, "torch.save"),
        ("bad/legacy.pt", Unsupported, "torch.save"),
        ("bad/table.parquet", Unsupported, "Parquet"),
        ("bad/data.h5", Unsupported, "HDF5"),
        ("bad/sparse.npz", Unsupported, "sparse matrix"),
        ("bad/f4.npy.gz", Unsupported, "gzip"),
        ("bad/array.pkl", Unsupported, "a pickle"),
        ("bad/raw.bin", InvalidData, "Raw bytes"),
        (
            "bad/two_fields.npy",
            InvalidData,
            "float32[2] and of int64[]",
        ),
        ("bad/two_archives.npz", InvalidData, "several archives"),
        ("bad/folder.zip", InvalidInput, "unzip"),
        ("bad/scalar.npy", InvalidData, "no first axis"),
        ("bad/unequal.safetensors", InvalidData, "has 7 samples"),
        ("bad/nothing.safetensors", InvalidData, "no tensor"),
        ("make.py", InvalidData, "looks like text"),
        ("../src", NotFound, "holds no .npy"),
        ("missing-*.npy", NotFound, "no file matches"),
        ("missing.npy", NotFound, ""),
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
        &["same file"],
    );
    let mixed = FileDataset::open([named("x", "good/f[48].npy")]);
    assert_error(mixed, InvalidData, &["float32[2] in", "float64[2] in"]);
    assert_error(FileDataset::open([""; 0]), InvalidInput, &["at least one"]);

    let pointer = tempfile::NamedTempFile::new().unwrap();
    fs::write(
        &pointer,
        "version https://git-lfs.github.com/spec/v1\r\noid sha256:0\r\n",
    )
    .unwrap();
    assert_error(open(pointer.path()), Unsupported, &["git lfs pull"]);
}

#[test]
fn bytes_left_at_the_end_of_a_file_are_an_error() {
    let longer = tempfile::NamedTempFile::new().unwrap();
    for (file, cause) in [
        ("good/f4.npy", "8 more bytes"),
        ("good/parts.npy", "8 more bytes"),
        ("good/stored.npz", "more bytes"),
        ("good/dtypes.safetensors", "ends at byte"),
    ] {
        fs::write(
            &longer,
            [fs::read(fixture(file)).unwrap(), vec![0; 8]].concat(),
        )
        .unwrap();
        assert_error(open(longer.path()), InvalidData, &[cause]);
    }
}

#[test]
fn a_file_that_is_cut_anywhere_is_called_truncated() {
    let directory = tempfile::tempdir().unwrap();
    let cut = directory.path().join("cut");
    for file in [
        "good/f4.npy",
        "good/version3.npy",
        "good/safetensors_named.npy",
        "good/npz_shards/part-1.npz",
    ] {
        let bytes = fs::read(fixture(file)).unwrap();
        for len in 1..bytes.len() {
            fs::write(&cut, &bytes[..len]).unwrap();
            assert_error(open(&cut), InvalidData, &["cut: ", "truncated"]);
        }
    }
}

/// A `.npy` file with this header, whose data counts from 0 to `len`.
fn with_header(header: &str, len: u8) -> pinlane::Result<FileDataset> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let header_len = (header.len() as u16).to_le_bytes();
    let parts = [
        b"\x93NUMPY\x01\x00",
        &header_len[..],
        header.as_bytes(),
        &Vec::from_iter(0..len),
    ];
    fs::write(&file, parts.concat()).unwrap();
    open(file.path())
}

#[test]
fn every_spelling_of_a_dtype_means_what_it_does_to_numpy() {
    let of = |descr: &str, len| {
        let header = format!("{{'descr': '{descr}', 'fortran_order': False, 'shape': (1,)}}");
        with_header(&header, len).unwrap_or_else(|error| panic!("{descr}: {error}"))
    };
    for (spelling, (name, size, crc32)) in expected::<(String, u8, u32)>("spellings.json") {
        let dataset = of(&spelling, size);
        let field = &dataset.schema()[0];
        let found = crc32fast::hash(&load(builder(), &dataset, field).concat());
        assert_eq!((field.type_name(), found), (&name[..], crc32), "{spelling}");
    }
    let commas = of("u1, (2,3)>i2, 2a4", 21);
    let types = commas
        .schema()
        .iter()
        .map(|it| (it.name(), it.type_name(), it.sample_shape()));
    assert!(types.eq([
        ("f0", "uint8", &[][..]),
        ("f1", "int16", &[2, 3]),
        ("f2", "bytes", &[2])
    ]));
}

#[test]
fn headers_of_other_writers_are_read_and_impossible_ones_refused() {
    let with_header = |header: &str| with_header(header, 24).map(|dataset| dataset.len());
    let shaped = |shape| format!("{{'descr': '<i4', 'fortran_order': False, 'shape': {shape}, }}");
    assert_eq!(with_header(&shaped("(3L, 2L)")).unwrap(), 3);
    let terse = r#"{"shape":(6,),"fortran_order":True,"descr":"=f4"}"#;
    assert_eq!(with_header(terse).unwrap(), 6);
    assert_error(with_header(&shaped("(-3, 2)")), InvalidData, &["malformed"]);
    let huge = shaped("(9223372036854775807, 9223372036854775807)");
    assert_error(with_header(&huge), InvalidData, &["impossible"]);
    assert_error(
        with_header(&"[".repeat(60_000)),
        InvalidData,
        &["malformed"],
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_damaged_file_is_refused_or_read_inside_its_bounds(
        file in prop::sample::select(&[
            "good/big_endian_fortran.npy", "good/safetensors_named.npy", "good/parts.npy",
            "good/structured_fortran.npy", "good/structured_aligned.npy", "good/compressed.npz",
        ]),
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
