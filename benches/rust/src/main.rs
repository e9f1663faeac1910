//! pinlane beside its peers and the machine's limits. Linux only; `docs/performance.md` has the method.
//!
//! Usage: `pinlane-bench [--rounds N] [PART...]`. Each contender runs in fresh processes, the rounds
//! are interleaved, and every batch is checked.

mod child;
mod growth;
mod iceoryx;
mod idle;
mod images;
mod loader;
mod messages;
mod publish;
mod report;
mod usage;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
/// Runs for a number of rounds, and prints its table.
type Part = fn(usize) -> Result;

const PARTS: [(&str, Part); 6] = [
    ("loader", loader::compare),
    ("round-trip", messages::compare_round_trips),
    ("one-way", messages::compare_rates),
    ("publish", publish::compare),
    ("growth", growth::measure),
    ("idle", idle::measure),
];

fn main() -> Result {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let (rounds, wanted) = match &arguments[..] {
        ["child", role, rest @ ..] => return child::play(role, rest),
        ["--rounds", rounds, rest @ ..] => (rounds.parse::<std::num::NonZeroUsize>()?.get(), rest),
        rest => (5, rest),
    };
    if let Some(unknown) = wanted
        .iter()
        .find(|name| PARTS.iter().all(|part| part.0 != **name))
    {
        return Err(format!("{unknown} is none of {:?}", PARTS.map(|part| part.0)).into());
    }
    for (name, part) in PARTS {
        if wanted.is_empty() || wanted.contains(&name) {
            part(rounds)?;
        }
    }
    Ok(())
}
