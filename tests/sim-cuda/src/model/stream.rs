//! Streams and events, and the order that the legacy stream imposes.

use std::collections::VecDeque;
use std::time::Instant;

use super::work::Operation;
use super::{Counters, Driver, Handle, Point};
use crate::code::{self, Result};

const LEGACY: Handle = 1;
const PER_THREAD: Handle = 2;

pub struct Stream {
    pub device: usize,
    /// Whether it takes part in the legacy stream's barrier.
    pub is_blocking: bool,
    /// A destroyed stream lingers until its work has run.
    pub is_destroyed: bool,
    pub polls: Polls,
    pub(super) queue: VecDeque<Operation>,
    /// Queued waits for interprocess events.
    pub(super) awaits: usize,
}

#[derive(Default)]
pub struct Event {
    pub device: usize,
    /// Its latest record.
    pub snapshot: Vec<Point>,
    /// The stream that began the capture in which it was last recorded.
    pub captured_in: Option<Handle>,
    pub shared: Option<Counters>,
    pub polls: Polls,
}

/// How often, and since when, pending work has been polled.
#[derive(Clone, Copy, Default)]
pub struct Polls(Option<(u32, Instant)>);

impl Driver {
    pub fn create_stream(&mut self, device: usize, is_blocking: bool) -> Handle {
        let handle = self.new_handle();
        let (queue, polls) = (VecDeque::new(), Polls::default());
        self.streams.insert(
            handle,
            Stream {
                device,
                is_blocking,
                is_destroyed: false,
                polls,
                queue,
                awaits: 0,
            },
        );
        handle
    }

    pub fn destroy_stream(&mut self, handle: Handle) {
        if let Some(stream) = self.streams.get_mut(&handle) {
            stream.is_destroyed = true;
            if stream.queue.is_empty() {
                self.streams.remove(&handle);
            }
        }
    }

    /// The stream that a caller's handle means. The default handles depend on the current context.
    pub fn stream(&mut self, handle: Handle) -> Result<Handle> {
        match handle {
            0 | LEGACY => self
                .current_device()
                .map(|device| self.contexts[device].legacy_stream),
            PER_THREAD => {
                let device = self.current_device()?;
                if let Some(&stream) = self.thread().streams.get(&device) {
                    return Ok(stream);
                }
                let stream = self.create_stream(device, true);
                self.thread().streams.insert(device, stream);
                Ok(stream)
            }
            _ if self
                .streams
                .get(&handle)
                .is_some_and(|stream| !stream.is_destroyed) =>
            {
                Ok(handle)
            }
            _ => Err(self.stale("stream", handle)),
        }
    }

    pub fn event(&mut self, handle: Handle) -> Result<&mut Event> {
        if handle != 0 && !self.events.contains_key(&handle) {
            return Err(self.stale("event", handle));
        }
        self.events.get_mut(&handle).ok_or(code::INVALID_HANDLE)
    }

    pub fn is_legacy(&self, stream: Handle) -> bool {
        self.contexts
            .iter()
            .any(|context| context.legacy_stream == stream)
    }

    pub fn end_of(&self, stream: Handle) -> Point {
        let last = self
            .streams
            .get(&stream)
            .and_then(|stream| stream.queue.back());
        Point {
            number: last.map_or(0, |operation| operation.number),
            stream,
        }
    }

    /// All work in a context.
    pub fn end_of_context(&self, device: usize) -> Vec<Point> {
        self.ends(|stream| stream.device == device)
    }

    /// Answers one query of `points`, and lets them pass once the caller has asked for long enough.
    pub fn poll(&mut self, points: &[Point], polls: &mut Polls) -> bool {
        let (count, since) = polls.0.unwrap_or_else(|| (0, Instant::now()));
        let is_due = count >= self.settings.polls
            || (count > 0 && since.elapsed() >= self.settings.poll_time);
        let passed = self.has_passed(points) || (is_due && self.advance(points));
        polls.0 = (!passed).then_some((count.saturating_add(1), since));
        passed
    }

    /// What new work on this stream must wait for, besides the stream itself.
    pub(super) fn barrier(&self, handle: Handle) -> Vec<Point> {
        let Some(&Stream {
            device,
            is_blocking: true,
            ..
        }) = self.streams.get(&handle)
        else {
            return Vec::new();
        };
        match self.contexts[device].legacy_stream {
            legacy if legacy == handle => {
                let mut ends = self.ends(|other| other.device == device && other.is_blocking);
                ends.retain(|point| point.stream != handle);
                ends
            }
            legacy => vec![self.end_of(legacy)],
        }
    }

    fn ends(&self, wanted: impl Fn(&Stream) -> bool) -> Vec<Point> {
        let busy = self
            .streams
            .iter()
            .filter(|(_, stream)| wanted(stream) && !stream.queue.is_empty());
        busy.map(|(&handle, _)| self.end_of(handle)).collect()
    }

    fn stale(&mut self, kind: &str, handle: Handle) -> i32 {
        self.violation(
            "stale-handle",
            &format!("{kind} {handle:#x} was destroyed, or never existed"),
        );
        code::INVALID_HANDLE
    }
}
