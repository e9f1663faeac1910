//! Starting this program again, to play a part.

use crate::board::Board;
use crate::fate::Fate;
use crate::scenario::Scenario;
use crate::sender::Part;
use serde::{Deserialize, Serialize};
use std::env;
use std::process::Command;

const VARIABLE: &str = "PINLANE_STRESS_ROLE";

#[derive(Serialize, Deserialize)]
pub enum Role {
    Sender(Part),
    Receiver(Fate),
    Trainer(Fate),
    Worker,
}

/// What all processes of a run have in common.
pub struct Cast {
    pub scenario: &'static Scenario,
    pub board: &'static Board,
    pub channel: String,
    board_path: String,
}

impl Cast {
    pub fn new(scenario: &'static Scenario, board: &'static Board, board_path: String) -> Self {
        Self {
            scenario,
            board,
            channel: pinlane::unique_name(),
            board_path,
        }
    }

    /// None in the first process.
    pub fn inherited(scenario: &'static Scenario) -> Option<(Role, Self)> {
        let (role, channel, board_path): (_, _, String) =
            serde_json::from_str(&env::var(VARIABLE).ok()?).unwrap();
        let cast = Self {
            scenario,
            board: Board::open(&board_path),
            channel,
            board_path,
        };
        Some((role, cast))
    }

    pub fn command(&self, role: Role) -> Command {
        let orders = serde_json::to_string(&(role, &self.channel, &self.board_path)).unwrap();
        let mut command = Command::new("/proc/self/exe");
        command.args(env::args_os().skip(1)).env(VARIABLE, orders);
        command
    }
}

/// Returns the process id, for [`next_change`](crate::system::next_change) to report.
pub fn start(command: &mut Command) -> i32 {
    command.spawn().map(|child| child.id() as i32).unwrap()
}
