//! Which lane belongs to which worker.

use pinlane::{Error, LaneId};

use super::message::Address;

/// Where a worker is in its life.
pub(super) enum Status {
    Starting,
    Joined(LaneId),
    Dead { tries: u32, cause: Error },
}

/// A worker's place, which outlasts the process or thread that fills it.
pub(super) struct Seat {
    pub label: String,
    pub status: Status,
    pub pid: Option<u32>,
    pub had_joined: bool,
    /// A state that came ahead of the reply that it belongs to.
    pub state: Option<Vec<u8>>,
}

#[derive(Default)]
pub(super) struct Roster {
    pub seats: Vec<Seat>,
    /// Lanes of earlier generations that have not ended yet.
    pub leaving: Vec<LaneId>,
    serial: u64,
}

impl Roster {
    fn vacant(&mut self, worker: usize) -> Seat {
        self.serial += 1;
        Seat {
            label: Address::label(worker, self.serial),
            status: Status::Starting,
            pid: None,
            had_joined: false,
            state: None,
        }
    }

    /// Makes seats for a new generation.
    pub fn open(&mut self, workers: usize) {
        self.seats = (0..workers).map(|worker| self.vacant(worker)).collect();
    }

    /// Gives `worker` a new label, so that nothing of its forerunner can be mistaken for it.
    pub fn reopen(&mut self, worker: usize) {
        self.seats[worker] = self.vacant(worker);
    }

    /// Empties the seats.
    pub fn dismiss(&mut self) {
        for seat in self.seats.drain(..) {
            if let Status::Joined(lane) = seat.status {
                self.leaving.push(lane);
            }
        }
    }

    pub fn lane_of(&self, worker: usize) -> Option<LaneId> {
        match self.seats.get(worker)?.status {
            Status::Joined(lane) => Some(lane),
            _ => None,
        }
    }

    pub fn worker_on(&self, lane: LaneId) -> Option<usize> {
        (0..self.seats.len()).find(|&worker| self.lane_of(worker) == Some(lane))
    }

    /// The worker that is expected to connect under `label`.
    pub fn expecting(&self, label: &str) -> Option<usize> {
        let expects = |seat: &Seat| matches!(seat.status, Status::Starting) && seat.label == label;
        self.seats.iter().position(expects)
    }
}
