//! The examples work, and are the ones in the manual.

use std::fs;

use pinlane::unique_name;

use crate::program::{program, run, source};
use test_support::Child;

const SUMS: &str = "24576 pixels add up to 24576
24576 pixels add up to 49152
24576 pixels add up to 73728
";

#[test]
fn the_manual_shows_every_example_whole() {
    let manual = fs::read_to_string(source("../docs/c-api.md")).unwrap();
    for entry in fs::read_dir(source("examples")).unwrap() {
        let path = entry.unwrap().path();
        if path.is_file() {
            let block = format!("\n{}```", fs::read_to_string(&path).unwrap());
            assert!(manual.contains(&block), "{} differs", path.display());
        }
    }
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn the_c_example_sends_to_the_cpp_example() {
    let name = unique_name();
    let receiver = Child::spawn(&mut program("examples/receive.cpp", &[&name]));
    run(&mut program("examples/send.c", &[&name]));
    assert_eq!(receiver.output(), SUMS);
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn the_loader_example_is_its_own_worker() {
    let sum: u64 = (0..1000).map(|i| i * i).sum();
    let printed = run(&mut program("examples/load.c", &[]));
    assert_eq!(printed, format!("the squares add up to {sum}\n"));
}

#[cfg(target_os = "linux")]
mod linux {
    use std::process::Command;

    use pinlane::Result;

    use super::*;
    use crate::program::{compiler, installed, pkg_config, scratch, variable};
    use crate::sample::{connect, hex, pattern};

    #[test]
    #[ignore = "run scripts/test-ffi"]
    fn the_static_library_links_with_what_pkg_config_names() {
        let (name, linked) = (unique_name(), scratch("send-static"));
        let archive = |word: String| word.replace("-lpinlane", "-l:libpinlane.a");
        let libraries = pkg_config(&["--static", "--libs"]).into_iter().map(archive);
        run(compiler(&source("examples/send.c"))
            .args(libraries)
            .arg("-o")
            .arg(&linked));
        assert!(!run(Command::new("readelf").arg("-d").arg(&linked)).contains("libpinlane"));
        let receiver = Child::spawn(&mut program("examples/receive.cpp", &[&name]));
        run(test_support::program(linked).arg(&name));
        assert_eq!(receiver.output(), SUMS);
    }

    /// What a Python program prints when it is sent an image of pattern 1.
    fn python_sees(script: &str) -> Result<String> {
        let (name, mut command) = (unique_name(), Command::new(variable("PYTHON")));
        command.arg("-B").arg(source(script)).arg(&name);
        command.env("PYTHONPATH", source("examples"));
        let python = Child::spawn(command.env("LD_LIBRARY_PATH", installed("lib")));
        let mut sender = connect(&name)?;
        let mut batch = sender.batch()?;
        batch.copy("image", [4, 3, 100, 100], &pattern(120_000, 1))?;
        batch.send()?;
        drop(sender);
        Ok(python.output())
    }

    #[test]
    #[ignore = "run scripts/test-ffi"]
    fn ctypes_receives_a_batch_and_numpy_views_it_in_place() -> Result<()> {
        let (image, layout) = (pattern(120_000, 1), "uint8 (4, 3, 100, 100)");
        let sum: u64 = image.iter().map(|&byte| u64::from(byte)).sum();
        assert_eq!(
            python_sees("examples/view.py")?,
            format!("{layout} {sum}\n")
        );
        let seen = python_sees("tests/python/view_in_place.py")?;
        assert!(seen == format!("{layout} {}\n", hex(&image)));
        Ok(())
    }
}
