//! Turns the manual's Rust blocks into tests. `tests/manual/main.rs` has the rules for a block.

#[path = "../support/src/manual.rs"]
mod manual;

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::{env, fs};

use manual::Block;

/// The blocks of one process.
type Process = Vec<Block>;

fn main() {
    for path in ["docs", "README.md"] {
        let path = manual::root().join(path);
        println!("cargo::rerun-if-changed={}", path.display());
    }
    let tests: String = programs().iter().map(|it| test_of(it)).collect();
    assert!(!tests.is_empty(), "the manual has no Rust block");
    let folder = env::var("OUT_DIR").unwrap();
    fs::write(Path::new(&folder).join("snippets.rs"), tests).unwrap();
}

/// Groups the blocks into processes, and those into programs.
fn programs() -> Vec<Vec<Process>> {
    let mut programs: Vec<Vec<Process>> = Vec::new();
    for block in manual::blocks() {
        if block.language != "rust" {
            continue;
        }
        let is_known = |mark: &String| ["continued", "alongside", "no_run"].contains(&&**mark);
        assert!(
            block.marks.iter().all(is_known),
            "{} has an unknown mark: {:?}",
            block.name,
            block.marks
        );
        let earlier = programs.last_mut().filter(|it| it[0][0].page == block.page);
        match (earlier, block.is("continued"), block.is("alongside")) {
            (_, false, false) => programs.push(vec![vec![block]]),
            (Some(program), true, _) => program.last_mut().unwrap().push(block),
            (Some(program), _, true) => program.push(vec![block]),
            (None, ..) => panic!("{} has no Rust block before it", block.name),
        }
    }
    programs
}

fn test_of(program: &[Process]) -> String {
    let first = &program[0][0];
    if first.code.contains("#[test]") {
        return format!("mod {} {{\n{}}}\n", first.name, first.code);
    }
    // A snippet must not meet another snippet's channel, or a real one.
    let prefix = format!("manual-{:x}-", RandomState::new().hash_one(()));
    let mut processes: String = program.iter().map(closure_of).collect();
    for call in ["bind(\"", "connect(\""] {
        processes = processes.replace(call, &format!("{call}{prefix}"));
    }
    let runs = program.iter().flatten().any(|it| !it.is("no_run"));
    let (attribute, name) = (if runs { "#[test]" } else { "" }, &first.name);
    format!("{attribute} fn {name}() {{ crate::run(&[\n{processes}]) }}\n")
}

/// Each block lies in the scope of the one before it.
fn closure_of(process: &Process) -> String {
    let body = process.iter().rev().fold(String::new(), |later, block| {
        let mut code = format!("// {}\n{}", block.name, block.code);
        if code.contains("fn main(") {
            code += "assert_eq!(std::process::Termination::report(main()), crate::SUCCESS);\n";
        }
        match block.is("no_run") {
            true => format!("if false {{\n{code}}}\n{later}"),
            false => format!("{{\n{code};\n{later}}}\n"),
        }
    });
    format!("|| {{\n{body}Ok(()) }},\n")
}
