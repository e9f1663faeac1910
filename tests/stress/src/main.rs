//! The `stress` command.

#[cfg(all(pinlane_faults, target_os = "linux"))]
use stress_tests::main;

#[cfg(not(all(pinlane_faults, target_os = "linux")))]
fn main() -> Result<(), &'static str> {
    Err("this needs Linux and the fault hooks: use scripts/test-stress or scripts/soak")
}
