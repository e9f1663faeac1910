//! Finding the next event, and waiting for one.

use super::Receiver;
use super::inbound::Inbound;
use crate::batch::Value;
use crate::channel::lane::reason;
use crate::channel::pool::Awaited;
use crate::channel::{Event, LaneId};
use crate::delivery::Need;
use crate::error::{Result, bail};
use crate::os::Woken;
use crate::wait::{Sleeper, Wait, Waiter, keep_trying, sooner};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

/// The shortest sleep that a poller can time.
const POLLER_TICK: Duration = Duration::from_millis(1);
/// How many batches of a lane are read ahead, and how many of all lanes are uploaded ahead.
const AHEAD_PER_LANE: usize = 2;
const UPLOADS_AHEAD: usize = 3;
/// A manifest buffer that has grown past this is not kept for the next batch.
const KEPT_CAPACITY: usize = 1 << 20;

/// The lanes whose batches a receive takes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum From {
    Any,
    Lane(LaneId),
    None,
}

/// An event in a form that is cheap to pass along.
pub(super) enum Found {
    /// It lies in [`Receiver::taken`].
    Batch,
    Change(Box<Event>),
}

impl Receiver {
    #[inline]
    pub(super) fn next(&mut self, from: From, wait: Wait) -> Result<Option<Found>> {
        self.origin.check()?;
        let outcome = match self.poll(from) {
            Ok(None) => self.wait_for(from, wait),
            outcome => outcome,
        };
        if self.polled.load(Relaxed) {
            let watched = if self.polls_selectively {
                from
            } else {
                From::Any
            };
            self.update_descriptor(watched, from == watched && matches!(outcome, Ok(None)));
            // At a limit the pool serves a lane only while it is awaited, which takes another call.
            if matches!((from, &outcome), (From::Lane(_), Ok(Some(_)))) {
                self.shared.receiver_bell.ring();
            }
        }
        outcome
    }

    fn wait_for(&mut self, from: From, wait: Wait) -> Result<Option<Found>> {
        let awaited = match from {
            From::Any => Some(Awaited::Any),
            From::Lane(lane) if self.find(lane).is_none() => bail!(NotFound, "{lane} is not open"),
            From::Lane(lane) => Some(Awaited::Lane(lane.0)),
            From::None => None,
        };
        if awaited.is_some_and(|awaited| self.shared.set_awaited(awaited)) {
            self.shared.nudge();
        }
        if wait == Wait::Never {
            return Ok(None);
        }
        let outcome = keep_trying(self, wait, |receiver| receiver.poll(from));
        self.stats.waits += 1;
        self.stats.wait += self.waiter.waited();
        outcome
    }

    /// Never waits.
    #[inline]
    fn poll(&mut self, from: From) -> Result<Option<Found>> {
        if self.shared.has_new_lanes() {
            self.admit_lanes();
        }
        if let Some(lane) = self.joined.pop_front() {
            return Ok(Some(Found::Change(Box::new(Event::Joined(lane)))));
        }
        self.devices.advance_fences()?;
        let mut event = None;
        // Each turn starts after the lane that had the last, so that none starves the others.
        let mut index = self.turn;
        for _ in 0..self.lanes.len() {
            index = if index < self.lanes.len() { index } else { 0 };
            if from == From::Any || from == From::Lane(self.lanes[index].id()) {
                self.lanes[index].prefetch();
                if self.take_batch(index, from)? {
                    self.turn = index + 1;
                    event = Some(Found::Batch);
                    break;
                }
            }
            if self.lanes[index].is_over() {
                let end = self.remove_lane(index).last_event();
                return Ok(Some(Found::Change(Box::new(end))));
            }
            index += 1;
        }
        if self.devices.uploads() {
            self.upload_ahead();
        }
        if event.is_none()
            && self.lanes.is_empty()
            && self.expected.is_some_and(|n| self.ended >= n)
        {
            bail!(
                Closed,
                "the stream is over: all {} lanes have ended",
                self.ended
            );
        }
        Ok(event)
    }

    #[cold]
    fn admit_lanes(&mut self) {
        for lane in self.shared.take_new_lanes() {
            self.joined.push_back(LaneId(lane.id));
            // The receiver may be on its way to sleep, with the other lanes' flags up already.
            lane.page.receiver_asleep.raise(reason::ANY);
            self.lanes.push(Inbound::new(lane));
        }
    }

    pub(super) fn find(&self, lane: LaneId) -> Option<usize> {
        self.lanes.binary_search_by_key(&lane, Inbound::id).ok()
    }

    pub(super) fn remove_lane(&mut self, index: usize) -> Inbound {
        let mut inbound = self.lanes.remove(index);
        for mut arrival in inbound.ahead.drain(..) {
            arrival.set_read_ahead(false, &self.shared.resources);
        }
        self.joined.retain(|&lane| lane != inbound.id());
        self.shared.bells.remove(&inbound.lane.bell);
        inbound.lane.finished.store(true, SeqCst);
        self.shared.service_bell.ring();
        self.ended += 1;
        inbound
    }

    #[inline]
    fn take_batch(&mut self, index: usize, from: From) -> Result<bool> {
        let inbound = &mut self.lanes[index];
        let Some(mut arrival) = inbound
            .ahead
            .pop_front()
            .or_else(|| inbound.read(&mut self.spare))
        else {
            return Ok(false);
        };
        if self.devices.has_work_for(&arrival) {
            let later = self.lanes.iter().flat_map(|lane| &lane.ahead);
            let ready = self.devices.make_ready(
                &mut arrival,
                later.map(|later| later.uploaded_bytes()).sum(),
            );
            if !matches!(ready, Ok(true)) {
                arrival.set_read_ahead(true, &self.shared.resources);
                let inbound = &mut self.lanes[index];
                inbound.ahead.push_front(arrival);
                if ready.is_err() {
                    // It may never fit, and the other lanes must have their turns.
                    self.turn = index + 1;
                }
                return ready.map_err(|error| error.context(&inbound.lane));
            }
        }
        arrival.set_read_ahead(false, &self.shared.resources);
        let (lanes, inbound) = (self.lanes.len(), &mut self.lanes[index]);
        if let Err(error) = self.devices.open(&mut arrival, &mut self.taken) {
            self.taken.value = Value::None;
            inbound.fail(error);
            for mut later in inbound.ahead.drain(..) {
                later.set_read_ahead(false, &self.shared.resources);
            }
            return Ok(false);
        }
        self.taken.lane = inbound.id();
        // Before the count, or the pool would take the lane for empty and still awaited.
        let awaited = if from == From::Any {
            Awaited::Any
        } else {
            Awaited::Unknown
        };
        self.shared.set_awaited(awaited);
        inbound.count_delivery(self.in_flight, lanes);
        inbound.prefetch();
        self.stats.count(&self.taken);
        self.shared.batches.store(self.stats.batches, Relaxed);
        self.shared.nudge();
        if arrival.manifest.capacity() <= KEPT_CAPACITY {
            self.spare = Some(arrival);
        }
        Ok(true)
    }

    /// Starts the uploads of the batches that are likely to be received next.
    fn upload_ahead(&mut self) {
        let (mut started, mut candidates) = (0, Vec::new());
        let lanes = self.lanes.len();
        for (index, inbound) in self.lanes.iter_mut().enumerate() {
            while inbound.ahead.len() < AHEAD_PER_LANE
                && let Some(mut arrival) = inbound.read(&mut self.spare)
            {
                arrival.set_read_ahead(true, &self.shared.resources);
                inbound.ahead.push_back(arrival);
            }
            let turn = (index + lanes - self.turn % lanes) % lanes;
            for (depth, arrival) in inbound.ahead.iter().enumerate() {
                match arrival.is_started() {
                    true => started += 1,
                    false => candidates.push((arrival.ticket(), depth, turn, index)),
                }
            }
        }
        candidates.sort_unstable();
        for (_, depth, _, index) in candidates
            .into_iter()
            .take(UPLOADS_AHEAD.saturating_sub(started))
        {
            // A failure is met again, and reported, when the batch is due.
            if !matches!(
                self.devices
                    .start(&mut self.lanes[index].ahead[depth], Need::Ahead),
                Ok(true)
            ) {
                break;
            }
        }
    }

    /// Leaves the descriptor readable exactly if a receive from `watched` would find something.
    fn update_descriptor(&mut self, watched: From, found_nothing: bool) {
        let _ = self.shared.bells.wait(Some(Duration::ZERO));
        self.set_asleep(true);
        // A batch that was read and not delivered waits for device memory. To report it would make
        // the event loop spin, so the service thread calls it back.
        let is_watched = |lane: &Inbound| watched == From::Any || watched == From::Lane(lane.id());
        let is_held_up = |lane: &Inbound| {
            found_nothing
                && is_watched(lane)
                && lane.ahead.front().is_some_and(|next| !next.is_started())
        };
        if self.lanes.iter().any(is_held_up) {
            self.shared.wants_reminder.store(true, SeqCst);
            self.shared.service_bell.ring();
        }
        let has_event = |lane: &Inbound| {
            !is_held_up(lane) && ((is_watched(lane) && lane.has_batch()) || lane.is_over())
        };
        if self.shared.has_new_lanes()
            || !self.joined.is_empty()
            || self.shared.resources.release_queue.needs_fence()
            || self.lanes.iter().any(has_event)
            || (self.lanes.is_empty() && self.expected.is_some_and(|lanes| self.ended >= lanes))
        {
            self.shared.receiver_bell.ring();
        }
    }
}

impl Sleeper for Receiver {
    fn waiter(&mut self) -> &mut Waiter {
        &mut self.waiter
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.shared
            .resources
            .release_queue
            .set_receiver_asleep(asleep);
        for inbound in &self.lanes {
            match asleep {
                true => inbound.lane.page.receiver_asleep.raise(reason::ANY),
                false => inbound.lane.page.receiver_asleep.lower(),
            }
        }
    }

    fn sleep(&mut self, timeout: Option<Duration>) -> Result<Woken> {
        let look = self.devices.next_look();
        if let Some(moment) = look.filter(|&look| look < POLLER_TICK) {
            std::thread::sleep(moment);
            return self.shared.bells.wait(Some(Duration::ZERO));
        }
        self.shared.bells.wait(sooner(timeout, look))
    }
}
