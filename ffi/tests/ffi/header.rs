//! The header, and that the installed library is exactly what it declares.

use std::fs;

use crate::program::{compiler, program, run, scratch, source, variable};

struct Function<'a> {
    comment: &'a str,
    returns_status: bool,
    name: &'a str,
    parameters: usize,
}

fn functions() -> Vec<Function<'static>> {
    let header = include_str!("../../include/pinlane.h");
    let (_, declarations) = header.split_once("extern \"C\" {").unwrap();
    let parse = |item: &'static str| {
        let (comment, declaration) = item.split_once("*/").unwrap();
        let (head, parameters) = declaration.split_once('(').unwrap();
        Function {
            comment,
            returns_status: head.trim_start().starts_with("pinlane_status "),
            name: head.rsplit([' ', '*']).next().unwrap(),
            parameters: match parameters.starts_with("void)") {
                true => 0,
                false => parameters.split(',').count(),
            },
        }
    };
    let functions: Vec<_> = declarations.split("/**").skip(1).map(parse).collect();
    assert_eq!(
        functions.len(),
        declarations.matches(");").count(),
        "one has no comment"
    );
    functions
}

#[test]
fn every_function_states_its_ownership_and_its_threads() {
    for Function { comment, name, .. } in functions() {
        assert!(
            comment.contains("Ownership:") && comment.contains("Threads:"),
            "{name}"
        );
    }
}

/// The header's code, with one space between its words.
fn declarations() -> String {
    let pieces = include_str!("../../include/pinlane.h").split("/*");
    let code = pieces.filter_map(|piece| Some(piece.split_once("*/")?.1));
    let words: Vec<_> = code.flat_map(str::split_whitespace).collect();
    words.join(" ") + " "
}

/// Each line of `released.txt` is a declaration, or the fields that a struct starts with.
#[test]
fn nothing_that_was_released_has_changed() {
    let header = declarations();
    let released = fs::read_to_string(source("tests/released.txt")).unwrap();
    for line in released.lines() {
        assert!(header.contains(&format!("{line} ")), "{line}");
    }
    for Function { name, .. } in functions() {
        let is_listed = released.contains(&format!("{name}("));
        assert!(is_listed, "add {name} to tests/released.txt");
    }
}

#[test]
fn every_function_is_used_by_a_test_or_an_example() {
    let folders = ["tests/c", "tests/cpp", "examples"].map(source);
    let files = folders.iter().flat_map(|it| fs::read_dir(it).unwrap());
    let code: String = files
        .filter_map(|it| fs::read_to_string(it.ok()?.path()).ok())
        .collect();
    let words: Vec<_> = code
        .split(|c: char| !c.is_alphanumeric() && c != '_')
        .collect();
    for Function { name, .. } in functions() {
        assert!(words.contains(&name), "{name}");
    }
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn every_function_survives_null_for_every_argument() {
    let has_only_optional_pointers = [
        "set_error",
        "clean",
        "dtype_describe",
        "shard_from_env",
        "release_deferred",
    ];
    let mut code = format!(
        "#include {:?}\nint main(void) {{\n",
        source("tests/c/check.h")
    );
    for function in functions() {
        let call = format!(
            "{}({})",
            function.name,
            vec!["0"; function.parameters].join(", ")
        );
        let may_succeed = has_only_optional_pointers.contains(&&function.name["pinlane_".len()..]);
        code += &match (function.returns_status, may_succeed) {
            (true, false) => format!("INVALID({call}, \"is NULL\");\n"),
            (true, true) => format!("OK({call});\n"),
            (false, _) => format!("{call};\n"),
        };
    }
    fs::write(scratch("nulls.c"), code + "return 0;\n}\n").unwrap();
    run(&mut program(scratch("nulls.c"), &[]));
}

#[test]
#[ignore = "run scripts/test-ffi"]
fn the_header_compiles_alone_and_on_either_side_of_dlpack() {
    let (ours, theirs) = ("#include <pinlane.h>\n", "#include <dlpack/dlpack.h>\n");
    let body =
        "pinlane_status f(const pinlane_tensor *tensor, struct DLManagedTensorVersioned **out) {
        pinlane_stats stats = PINLANE_INIT(pinlane_stats);
        return stats.size ? pinlane_tensor_to_dlpack(tensor, out) : PINLANE_PANIC;
    }\n";
    for file in ["header.c", "header.cpp"].map(scratch) {
        for includes in [[ours, ours], [ours, theirs], [theirs, ours]] {
            fs::write(&file, includes.concat() + body).unwrap();
            run(compiler(&file).args(["-fsyntax-only", "-I", &variable("DLPACK_INCLUDE")]));
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
#[ignore = "run scripts/test-ffi"]
fn the_shared_library_has_a_soname_and_exports_exactly_the_header() {
    use crate::program::{installed, pkg_config};
    use std::{collections::BTreeSet, process::Command};

    let library = installed("lib/libpinlane.so");
    let symbols = run(Command::new("nm")
        .args(["-D", "--defined-only"])
        .arg(&library));
    let exported: BTreeSet<_> = symbols
        .lines()
        .filter_map(|it| it.rsplit(' ').next())
        .collect();
    assert_eq!(exported, functions().iter().map(|it| it.name).collect());
    let section = run(Command::new("readelf").arg("-d").arg(&library));
    assert!(section.contains("[libpinlane.so.1]"), "{section}");
    assert!(section.contains("NODELETE"), "{section}");
    assert_eq!(pkg_config(&["--modversion"]), [env!("CARGO_PKG_VERSION")]);
}
