//! Queued work. Nothing runs until something needs it, and then only what that depends on.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use super::span::overlap;
use super::{Driver, Handle, Memory, Span};
use crate::code;

/// All of a stream's work up to one operation.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Point {
    /// Operations are numbered in the order of their calls, across all streams.
    pub number: u64,
    pub stream: Handle,
}

/// The shared state of an interprocess event.
#[derive(Clone)]
pub struct Counters(pub Arc<Memory>);

impl Counters {
    pub const LEN: usize = 16;

    pub fn recorded(&self) -> &AtomicU64 {
        &self.both()[0]
    }

    pub fn has_passed(&self, record: u64) -> bool {
        self.passed().load(Ordering::Acquire) >= record
    }

    fn passed(&self) -> &AtomicU64 {
        &self.both()[1]
    }

    fn both(&self) -> &[AtomicU64; 2] {
        // SAFETY: the segment is page-aligned, `LEN` long, and only used through these atomics.
        unsafe { &*(self.0.segment.pages.address() as *const [AtomicU64; 2]) }
    }
}

pub enum Action {
    /// Only carries dependencies.
    Nothing,
    Copy {
        target: Span,
        source: Span,
    },
    /// A copy whose source was staged at the call.
    Write {
        target: Span,
        bytes: Vec<u8>,
    },
    Fill {
        target: Span,
        pattern: [u8; 4],
    },
    /// A stream-ordered free.
    Free {
        target: Span,
    },
    /// Passes once a host function has returned.
    Gate(Arc<AtomicBool>),
    /// Marks a record of an interprocess event as passed.
    Signal(Counters, u64),
    /// Passes once that has happened, in any process.
    Await(Counters, u64),
}

impl Action {
    /// What it writes, and what it reads.
    fn spans(&self) -> (Option<&Span>, Option<&Span>) {
        match self {
            Self::Copy { target, source } => (Some(target), Some(source)),
            Self::Write { target, .. } | Self::Fill { target, .. } | Self::Free { target } => {
                (Some(target), None)
            }
            _ => (None, None),
        }
    }

    fn is_blocked(&self) -> bool {
        match self {
            Self::Gate(open) => !open.load(Ordering::Acquire),
            Self::Await(counters, record) => {
                !counters.has_passed(*record) && !counters.0.is_orphaned()
            }
            _ => false,
        }
    }
}

pub struct Operation {
    pub number: u64,
    symbol: &'static str,
    after: Vec<Point>,
    action: Action,
    /// Of a copy's source, at the call.
    fingerprint: Option<u64>,
}

pub struct Touched {
    stream: Handle,
    symbol: &'static str,
    writes: Range<usize>,
    reads: Range<usize>,
}

impl Driver {
    /// Adds work to a stream. It also runs after `after`, and after what the legacy barrier demands.
    pub fn enqueue(&mut self, stream: Handle, action: Action, mut after: Vec<Point>) -> Point {
        after.extend(self.barrier(stream));
        after.retain(|&point| self.next_before(point).is_some());
        if let (Action::Nothing, []) = (&action, &after[..]) {
            return self.end_of(stream);
        }
        let (number, symbol) = (self.next_number(), self.symbol);
        let mut fingerprint = None;
        if let (Some(target), source) = action.spans() {
            let reads = source.map_or(0..0, |source| source.bytes.clone());
            // Earlier work, here or in another process, may rightly change the source.
            if !self
                .touched
                .values()
                .any(|other| overlap(&other.writes, &reads))
                && !self.awaits_a_peer()
            {
                fingerprint = source.map(Span::fingerprint);
            }
            self.touched.insert(
                number,
                Touched {
                    stream,
                    symbol,
                    writes: target.bytes.clone(),
                    reads,
                },
            );
        }
        if let Some(stream) = self.streams.get_mut(&stream) {
            stream.awaits += usize::from(matches!(action, Action::Await(..)));
            stream.queue.push_back(Operation {
                number,
                symbol,
                after,
                action,
                fingerprint,
            });
        }
        Point { number, stream }
    }

    pub fn has_passed(&self, points: &[Point]) -> bool {
        points
            .iter()
            .all(|&point| self.next_before(point).is_none())
    }

    /// Runs work up to `points`. False if some of it is blocked for now.
    pub fn advance(&mut self, points: &[Point]) -> bool {
        // The newest work goes first, which is the order most likely to expose a missing wait.
        let mut goals = points.to_vec();
        goals.sort_unstable();
        while let Some(&goal) = goals.last() {
            let Some(operation) = self.next_before(goal) else {
                goals.pop();
                continue;
            };
            if let Some(&first) = operation
                .after
                .iter()
                .find(|&&point| self.next_before(point).is_some())
            {
                goals.push(first);
            } else if operation.action.is_blocked() && self.failure.is_none() {
                return false;
            } else if let Some(operation) = self.dequeue(goal.stream) {
                self.run(operation);
            }
        }
        true
    }

    /// Flags pending work on memory that is about to go, and returns that work.
    pub fn check_idle(&mut self, span: &Span) -> Vec<Point> {
        let users = self.touched.iter().filter(|(_, touched)| {
            overlap(&touched.writes, &span.bytes) || overlap(&touched.reads, &span.bytes)
        });
        let points: Vec<Point> = users
            .map(|(&number, touched)| Point {
                number,
                stream: touched.stream,
            })
            .collect();
        if let Some(first) = points.first() {
            let symbol = self.touched[&first.number].symbol;
            self.violation(
                "work-pending",
                &format!("a {symbol} that uses {span} has not been waited for"),
            );
        }
        points
    }

    fn awaits_a_peer(&self) -> bool {
        self.streams.values().any(|stream| stream.awaits > 0)
    }

    fn next_before(&self, point: Point) -> Option<&Operation> {
        self.streams
            .get(&point.stream)?
            .queue
            .front()
            .filter(|operation| operation.number <= point.number)
    }

    fn dequeue(&mut self, handle: Handle) -> Option<Operation> {
        let stream = self.streams.get_mut(&handle)?;
        let operation = stream.queue.pop_front()?;
        stream.awaits -= usize::from(matches!(operation.action, Action::Await(..)));
        if stream.is_destroyed && stream.queue.is_empty() {
            self.streams.remove(&handle);
        }
        Some(operation)
    }

    fn run(&mut self, operation: Operation) {
        let Operation {
            number,
            symbol,
            action,
            fingerprint,
            ..
        } = operation;
        let touched = self.touched.remove(&number);
        let (target, source) = action.spans();
        if self.failure.is_some()
            || !target
                .into_iter()
                .chain(source)
                .all(|span| self.check_usable(span, symbol))
        {
            return;
        }
        if let (Some(touched), Some(target)) = (touched, target) {
            self.check_order(number, &touched, target);
        }
        match &action {
            Action::Copy { target, source } => {
                if fingerprint.is_some_and(|before| before != source.fingerprint()) {
                    self.report.violation(
                        "source-changed",
                        &format!("{symbol}: {source} changed before the copy ran"),
                    );
                }
                target.copy_from(source);
            }
            Action::Write { target, bytes } => target.write(bytes, 0),
            Action::Fill { target, pattern } => target.fill(*pattern),
            Action::Signal(counters, record) => {
                counters.passed().fetch_max(*record, Ordering::AcqRel);
            }
            Action::Nothing | Action::Free { .. } | Action::Gate(_) | Action::Await(..) => {}
        }
    }

    fn check_usable(&mut self, span: &Span, symbol: &str) -> bool {
        if !span.is_mapped() {
            self.report.violation(
                "unmapped",
                &format!("{symbol}: {span} were unmapped before the copy ran"),
            );
            return false;
        }
        if span
            .memory
            .as_ref()
            .is_some_and(|memory| memory.is_orphaned())
        {
            self.report.violation(
                "exporter-gone",
                &format!("{symbol}: the exporter of {span} freed them or ended"),
            );
            self.fail(code::ILLEGAL_ADDRESS);
            return false;
        }
        true
    }

    /// All that this operation depends on has run, so older work that is still pending is unordered.
    fn check_order(&mut self, number: u64, touched: &Touched, target: &Span) {
        let clash = self.touched.range(..number).find(|(_, older)| {
            overlap(&older.writes, &touched.writes)
                || overlap(&older.reads, &touched.writes)
                || overlap(&older.writes, &touched.reads)
        });
        if let Some((_, older)) = clash {
            let message = format!(
                "{} into {target} on stream {:#x} overtook a {} on stream {:#x} that uses the same bytes",
                touched.symbol, touched.stream, older.symbol, older.stream
            );
            self.report.violation("race", &message);
        }
    }
}
