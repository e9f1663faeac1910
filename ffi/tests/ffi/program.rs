//! Builds C and C++ programs as a user would, and runs them.

use std::env::consts::EXE_EXTENSION;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::Duration;
use std::{env, fs};

use test_support::Child;

pub const PATIENCE: Duration = Duration::from_secs(120);

pub fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run scripts/test-ffi"))
}

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn installed(path: &str) -> PathBuf {
    Path::new(&variable("PINLANE_PREFIX")).join(path)
}

/// A path for what the tests make. A new installation starts without any of it.
pub fn scratch(name: &str) -> PathBuf {
    fs::create_dir_all(installed("scratch")).unwrap();
    installed("scratch").join(name)
}

pub fn pkg_config(options: &[&str]) -> Vec<String> {
    let mut command = Command::new("pkg-config");
    command.env("PKG_CONFIG_PATH", installed("lib/pkgconfig"));
    let words = run(command.args(options).arg("pinlane"));
    words.split_whitespace().map(Into::into).collect()
}

/// The compiler for a file, at its strictest.
pub fn compiler(file: &Path) -> Command {
    let (variable, usual, standard) = match file.extension().is_some_and(|it| it == "cpp") {
        true => ("CXX", "c++", "-std=c++17"),
        false => ("CC", "cc", "-std=c99"),
    };
    let mut command = Command::new(env::var(variable).unwrap_or(usual.into()));
    command.args([standard, "-pedantic", "-Wall", "-Wextra", "-Werror", "-g"]);
    command.args(pkg_config(&["--cflags"])).arg(file);
    command
}

/// Builds a file of this crate, once for all tests. Under Wine, which cannot run the compiler, it
/// must be there already.
pub fn build(path: impl AsRef<Path>) -> PathBuf {
    static BUILDING: Mutex<()> = Mutex::new(());
    let file = source(".").join(path);
    let program =
        scratch(file.file_stem().unwrap().to_str().unwrap()).with_extension(EXE_EXTENSION);
    let _turn = BUILDING
        .lock()
        .unwrap_or_else(|poisoned| poisoned.into_inner());
    if !program.exists() {
        let mut command = compiler(&file);
        command
            .arg("-o")
            .arg(&program)
            .args(pkg_config(&["--libs"]));
        if !file.iter().any(|folder| folder == "examples") {
            command.args([
                "-D_XOPEN_SOURCE=700",
                "-isystem",
                &variable("DLPACK_INCLUDE"),
            ]);
            command.args(
                cfg!(target_os = "linux")
                    .then_some(["-pthread", "-ldl", "-lrt"])
                    .into_iter()
                    .flatten(),
            );
        }
        if cfg!(unix) {
            command.arg(format!("-Wl,-rpath,{}", installed("lib").display()));
        } else if !scratch("pinlane.dll").exists() {
            fs::copy(installed("bin/pinlane.dll"), scratch("pinlane.dll")).unwrap();
        }
        run(&mut command);
    }
    program
}

/// A command that runs a file of this crate.
pub fn program(path: impl AsRef<Path>, arguments: &[&str]) -> Command {
    let mut command = test_support::program(build(path));
    // Cargo's own search path may hold another build of the library.
    command.args(arguments).env_remove("LD_LIBRARY_PATH");
    command
}

/// Requires success, and returns what was printed.
pub fn run(command: &mut Command) -> String {
    Child::spawn(command).output()
}
