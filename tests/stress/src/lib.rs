//! Seeded stress runs across processes. `docs/reliability.md` is the manual.
//!
//! Whatever goes wrong panics, and so fails the run.

#![cfg(all(pinlane_faults, target_os = "linux"))]

mod board;
mod census;
mod content;
mod fate;
pub mod fuzz;
mod holders;
mod loading;
pub mod random;
mod role;
mod scenario;
mod sender;
mod storm;
mod system;
mod upheaval;
mod vandal;

use board::Board;
use clap::Parser;
use role::{Cast, Role};
use scenario::{Kind, Scenario};
use std::sync::LazyLock;

/// Runs the scenario on the command line, or plays a part in it.
pub fn main() {
    static SCENARIO: LazyLock<Scenario> = LazyLock::new(Scenario::parse);
    let scenario = &*SCENARIO;
    // A panic on any thread is a failure, also on one of the library's.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        pinlane::internal::process::exit_now(101)
    }));
    let Some((role, cast)) = Cast::inherited(scenario) else {
        return direct(scenario);
    };
    match role {
        Role::Sender(part) => sender::play(&cast, part),
        Role::Receiver(fate) => upheaval::play_receiver(&cast, fate),
        Role::Trainer(fate) => loading::play_trainer(&cast, fate),
        Role::Worker => loading::play_worker(&cast),
    }
}

fn direct(scenario: &'static Scenario) {
    system::adopt_orphans();
    let (board, path) = Board::create();
    board.fail_without_progress();
    let cast = Cast::new(scenario, board, path);
    let before = census::Census::take();
    match scenario.kind {
        Kind::Storm => storm::run(&cast),
        Kind::Upheaval => upheaval::run(&cast),
        Kind::Loader => loading::run_with_deaths(&cast),
        Kind::Orphans => loading::run_orphans(&cast),
        Kind::Corpus => return fuzz::write_corpus(),
    }
    before.assert_nothing_left(scenario.own_shm);
}
