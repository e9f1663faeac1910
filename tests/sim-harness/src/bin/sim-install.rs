//! Lays out the simulator's libraries beside this executable and prints their directory.

use std::env;
use std::error::Error;

use sim_harness::{Profile, install};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = env::args().skip(1);
    let name = arguments.next().unwrap_or_else(|| "discrete".to_owned());
    let profile = Profile::named(&name).ok_or_else(|| {
        let names = Profile::ALL.map(|profile| profile.facts().name).join(", ");
        format!("usage: sim-cuda [PROFILE [MISSING_SYMBOL...]], where PROFILE is one of {names}")
    })?;
    let without: Vec<String> = arguments.collect();
    let folder = without
        .iter()
        .fold(name, |folder, symbol| format!("{folder}-{symbol}"));
    let directory = env::current_exe()?.with_file_name("simulated").join(folder);
    install(&directory, profile, &without)?;
    println!("{}", directory.display());
    Ok(())
}
