//! Every C and C++ block of the manual is a whole program, which compiles and exits with 0.
//! A block that is marked `no_run` is only compiled.

use std::fs;

use test_support::manual;

use crate::program::{build, program, run, scratch, source};

#[test]
#[ignore = "run scripts/test-ffi"]
fn the_manuals_programs_compile_and_run() {
    // These need a peer or arguments, so `examples.rs` runs them.
    let examples = fs::read_dir(source("examples")).unwrap();
    let examples: Vec<String> = examples
        .filter_map(|entry| fs::read_to_string(entry.unwrap().path()).ok())
        .collect();
    let mut blocks = manual::blocks();
    blocks.retain(|it| ["c", "cpp"].contains(&&*it.language) && !examples.contains(&it.code));
    assert!(!blocks.is_empty());
    for block in blocks {
        // In a folder of this name, a file is built with no more flags than a user would give.
        fs::create_dir_all(scratch("examples")).unwrap();
        let file = scratch("examples").join(format!("{}.{}", block.name, block.language));
        fs::write(&file, &block.code).unwrap();
        build(&file);
        if !block.is("no_run") {
            run(&mut program(&file, &[]));
        }
    }
}
