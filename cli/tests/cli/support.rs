use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// The command with these arguments, among the files that NumPy and safetensors wrote.
pub fn pinlane(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pinlane"));
    let fixtures = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/loader/fixtures");
    command
        .args(arguments.split_whitespace())
        .current_dir(fixtures);
    command
}

/// The output of a run that must succeed and say nothing on standard error.
#[track_caller]
pub fn stdout(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(
        output.status.success() && output.stderr.is_empty(),
        "{output:?}"
    );
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn json(command: &mut Command) -> Value {
    serde_json::from_str(&stdout(command.arg("--json"))).unwrap()
}

#[track_caller]
pub fn assert_fails(command: &mut Command, code: i32, phrases: &[&str]) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(code) && output.stdout.is_empty(),
        "{output:?}"
    );
    assert!(phrases.iter().all(|it| message.contains(it)), "{message}");
}
