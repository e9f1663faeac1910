//! `pinlane load` on the host.

use serde_json::{Value, json};

use crate::support::{assert_fails, json, pinlane, stdout};

const FILES: &str = "good/big_endian_fortran.npy good/label.npy good/dtypes.safetensors";

fn load(options: &str) -> Value {
    json(&mut pinlane(&format!(
        "load --device cpu --checksum {options}"
    )))
}

#[test]
fn checksums_are_those_of_zlib_for_any_worker_count() {
    let expected = include_str!("../../../tests/loader/fixtures/expected.json");
    let expected: Value = serde_json::from_str(expected).unwrap();
    let mut crc32 = json!({});
    for file in FILES.split(' ') {
        for (name, field) in expected[&file["good/".len()..]].as_object().unwrap() {
            crc32[name] = field["crc32"].clone();
        }
    }
    for options in [
        "--workers 0",
        "--workers 1",
        "--workers 3 --memory-limit 8M --backing auto",
    ] {
        let report = load(&format!("{FILES} --batch-size 4 {options}"));
        assert_eq!(report["crc32"], crc32);
        assert_eq!([&report["batches"], &report["samples"]], [3, 11]);
        assert_eq!(report["route"], "shared");
    }
}

#[test]
fn workers_load_shards_and_picked_fields_of_text() {
    let expected = include_str!("../../../tests/loader/fixtures/expected.json");
    let expected: Value = serde_json::from_str(expected).unwrap();
    for (arguments, like) in [
        ("good/npz_shards --fields label,image", "npz_shards"),
        (
            "label=good/npy_shards/label-* image=good/npy_shards/image-*",
            "npy_shards",
        ),
        ("bad/extras.npz --fields name,x", "compressed.npz"),
    ] {
        let report = load(&format!("{arguments} --workers 2 --batch-size 4"));
        let [text, numbers] = &report["fields"].as_array().unwrap()[..] else {
            panic!("{report}");
        };
        assert_eq!([&text["dtype"], &numbers["dtype"]], ["str", "float32"]);
        assert_eq!(
            (&text["shape"], &report["samples"]),
            (&json!([]), &json!(11))
        );
        for name in [text, numbers].map(|field| field["name"].as_str().unwrap()) {
            assert_eq!(report["crc32"][name], expected[like][name]["crc32"]);
        }
    }
}

#[test]
fn the_report_adds_up() {
    let report = json(&mut pinlane(
        "load good/label.npy --batch-size 4 --epochs 3 --drop-last --unordered",
    ));
    assert_eq!(
        [&report["batches"], &report["samples"], &report["bytes"]],
        [6, 24, 192]
    );
    let [seconds, speed] = ["seconds", "gb_per_s"].map(|key| report[key].as_f64().unwrap());
    assert!((seconds * speed * 1e9 - 192.0).abs() < 1e-6);
    assert!(report.get("crc32").is_none());

    let empty = load("good/no_samples.npy");
    assert_eq!(
        (&empty["batches"], &empty["gb_per_s"]),
        (&json!(0), &json!(0.0))
    );
    assert_eq!(
        (&empty["route"], &empty["crc32"]),
        (&json!("shared"), &json!({"no_samples": 0}))
    );
}

#[test]
fn a_shuffle_follows_from_the_seed_alone() {
    let crc32 = |options| load(&format!("good/label.npy --epochs 2 {options}"))["crc32"].take();
    let shuffled = crc32("--shuffle --seed 5 --workers 0");
    assert_eq!(
        crc32("--shuffle --seed 5 --workers 3 --batch-size 2"),
        shuffled
    );
    assert_eq!(crc32("--shuffle --seed 5 --prefetch-epochs"), shuffled);
    assert_ne!(crc32("--shuffle --seed 6"), shuffled);
    assert_ne!(crc32("--seed 5"), shuffled);
}

#[test]
fn prefetching_epochs_needs_workers() {
    let mut command = pinlane("load good/label.npy --device cpu --prefetch-epochs --workers 0");
    assert_fails(&mut command, 1, &["prefetch_epochs", "worker"]);
}

#[test]
fn the_built_in_images_are_the_same_for_any_worker_count() {
    let [alone, helped] =
        [0, 2].map(|n| load(&format!("--samples 300 --batch-size 32 --workers {n}")));
    assert_eq!(alone["bytes"], 300 * (3 * 224 * 224 + 8));
    assert!(alone["crc32"]["image"].is_u64() && alone["crc32"] == helped["crc32"]);
}

#[test]
fn the_table_gives_route_and_speed() {
    let table = stdout(&mut pinlane("load good/label.npy --device cpu"));
    let has = |phrase| table.contains(phrase);
    assert!(
        has("label: int64 []")
            && has("shared")
            && has("11 samples")
            && has("batches/s")
            && has("GB/s"),
        "{table}"
    );
}

#[test]
fn the_launchers_rank_counts_only_when_asked_for() {
    let samples = |flag, rank| {
        let mut command = pinlane(&format!("load good/label.npy {flag}"));
        json(command.env("RANK", rank).env("WORLD_SIZE", "2"))["samples"].take()
    };
    assert_eq!(
        ["0", "1"].map(|rank| samples("--distributed", rank)),
        [6, 5]
    );
    assert_eq!(samples("", "1"), 11);
}

#[test]
fn a_failure_exits_with_1_and_names_its_cause() {
    for (arguments, phrases) in [
        ("load missing.npy --json", &["missing.npy"][..]),
        (
            "load bad/extras.npz --fields name x",
            &["use commas: --fields name,x"],
        ),
        (
            "load good/npy_shards/*.npy",
            &["'image=good", "'label=good"],
        ),
        ("load bad/object.npy", &["object.npy", "object array"]),
        (
            "load good/f4.npy good/no_samples.npy",
            &["f4.npy", "no_samples.npy", "length"],
        ),
        (
            "load --samples 64 --workers 1 --memory-limit 1M",
            &["1048576"],
        ),
        ("load good/f4.npy --device cuda:999", &["cuda"]),
        ("run -m train --help", &["python -m pinlane run"]),
        ("worker", &["no loader started this process"]),
    ] {
        assert_fails(&mut pinlane(arguments), 1, phrases);
    }
}

#[test]
fn wrong_usage_exits_with_2() {
    for option in [
        "--batch-size=0",
        "--epochs=0",
        "--workers=-1",
        "--device=tpu",
        "--backing=disk",
        "--fast",
    ] {
        let name = option.split('=').next().unwrap();
        assert_fails(&mut pinlane(&format!("load {option}")), 2, &[name]);
    }
    assert_fails(&mut pinlane(""), 2, &["load", "clean"]);
    assert!(stdout(&mut pinlane("load --help")).contains("--checksum"));
}
