//! Which putter of a limited queue may send next, as a pure state machine.

use crate::channel::LaneId;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

/// A putter that has not used its room for this long is stopped, and the next one gets the room too.
const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Room {
    /// The putters that wait, oldest first, each with the number of its request.
    waiting: VecDeque<(LaneId, i64)>,
    granted: Vec<(LaneId, Instant)>,
}

impl Room {
    pub fn ask(&mut self, lane: LaneId, request: i64) {
        self.retain(|other| other != lane);
        self.waiting.push_back((lane, request));
    }

    /// Forgets the asks and the room of the other lanes.
    pub fn retain(&mut self, keep: impl Fn(LaneId) -> bool) {
        self.waiting.retain(|&(lane, _)| keep(lane));
        self.granted.retain(|&(lane, _)| keep(lane));
    }

    /// Gives room to the oldest ask, if `free` places are more than have been promised.
    pub fn grant(&mut self, free: usize, now: Instant) -> Option<(LaneId, i64)> {
        self.granted.retain(|&(_, since)| now - since < PATIENCE);
        if free <= self.granted.len() {
            return None;
        }
        let (lane, request) = self.waiting.pop_front()?;
        self.granted.push((lane, now));
        Some((lane, request))
    }

    pub fn is_waiting(&self, lane: LaneId) -> bool {
        self.waiting.iter().any(|&(other, _)| other == lane)
    }

    pub fn has_asks(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether time alone can make room for an ask.
    pub fn has_deadline(&self) -> bool {
        self.has_asks() && !self.granted.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_goes_in_order_and_a_dead_or_stopped_putter_keeps_none() {
        let (mut room, now) = (Room::default(), Instant::now());
        let [dead, stopped, last] = [1, 2, 3].map(LaneId::from_raw);
        for lane in [dead, stopped, last] {
            room.ask(lane, 7);
        }
        assert_eq!(room.grant(0, now), None);
        assert_eq!(room.grant(1, now), Some((dead, 7)));
        assert_eq!(room.grant(1, now), None);
        room.retain(|lane| lane != dead);
        assert_eq!(room.grant(1, now), Some((stopped, 7)));
        assert_eq!(room.grant(1, now + PATIENCE / 2), None);
        assert_eq!(room.grant(1, now + PATIENCE), Some((last, 7)));
    }
}
