//! The queue's thread: it takes items from putters, and offers them to getters.
//!
//! An offer is only a loan until the getter takes it. So a lone getter is offered many items ahead,
//! and they are recalled when another getter asks.

use super::room::Room;
use super::{Answer, IN_FLIGHT, getters_name, ticket, timestamp};
use crate::broadcast::lane::{Role, reason};
use crate::broadcast::owner::{OwnPool, Packed, Packer, Reader, Readers, Service};
use crate::channel::{Batch, LaneId, Receiver, ReceiverOptions, SenderOptions, Wait};
use crate::error::{ErrorKind, Result};
use crate::os::Woken;
use crate::wait::{Sleeper, Waiter, keep_trying, sooner};
use smallvec::SmallVec;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

/// How many items a lone getter is offered ahead.
const AHEAD: usize = 256;
/// A getter that asked and has left its offer for this long is stopped.
const PATIENCE: Duration = Duration::from_millis(100);
const TICK: Duration = Duration::from_millis(20);

pub struct Server {
    /// First, so that the getters' holds go before the pools close.
    service: Service,
    items: Items,
    receiver: Receiver,
    packer: Packer,
    /// For long manifests, from the first one on.
    own_pool: Option<OwnPool>,
    /// Items that an earlier one may still overtake, or that there was no memory to pack.
    arrived: VecDeque<Batch>,
    limit: usize,
    room: Room,
    /// The requests to answer once all that was put before them has been received.
    requests: Vec<(LaneId, u64, i64)>,
}

/// The items that nobody has been offered, and the getters that want them.
#[derive(Default)]
struct Items {
    queued: VecDeque<Arc<Packed>>,
    /// The ids of the getters that wait, oldest first.
    asking: VecDeque<u64>,
    getters: BTreeMap<u64, Getter>,
    last_served: u64,
    /// A getter waits for offers that another has not taken.
    is_contested: bool,
}

struct Getter {
    /// Its count of asks when last read.
    ask: u64,
    served_at: Instant,
}

impl Items {
    fn put_back(&mut self, items: impl IntoIterator<Item = Arc<Packed>>) {
        for item in items {
            let place = self.queued.partition_point(|it| it.number < item.number);
            self.queued.insert(place, item);
        }
    }

    fn note_asks(&mut self, readers: &mut Readers) {
        self.put_back(readers.returned.drain(..));
        for reader in readers.present() {
            let ask = reader.page.ask.load(SeqCst);
            let getter = self.getters.entry(reader.id).or_insert_with(|| Getter {
                ask: 0,
                served_at: Instant::now(),
            });
            if std::mem::replace(&mut getter.ask, ask) != ask {
                self.asking.retain(|&id| id != reader.id);
                self.asking.extend((ask % 2 == 1).then_some(reader.id));
            }
        }
        if self.getters.len() > readers.present().count() {
            (self.getters).retain(|&id, _| readers.present().any(|reader| reader.id == id));
            self.asking.retain(|id| self.getters.contains_key(id));
        }
    }

    /// Takes back what other getters are not about to take, so that items go out in order.
    fn recall_for_askers(&mut self, readers: &mut Readers) {
        self.is_contested = false;
        for reader in &mut readers.all {
            if self.asking.iter().all(|&id| id == reader.id) {
                continue;
            }
            let getter = self.getters.get(&reader.id);
            let is_due = |it: &Getter| it.ask % 2 == 1 && it.served_at.elapsed() < PATIENCE;
            match reader.in_flight() {
                0 => {}
                1 if getter.is_some_and(is_due) && reader.is_present() => self.is_contested = true,
                _ => {
                    self.put_back(reader.recall());
                    // It may be asleep on an ask that its offers had answered.
                    reader.wake(reason::OFFERED);
                }
            }
        }
    }

    /// Returns whether any item was offered.
    fn serve(&mut self, readers: &mut Readers) -> bool {
        let before = self.queued.len();
        for id in std::mem::take(&mut self.asking) {
            let Some(reader) = readers.present().find(|reader| reader.id == id) else {
                continue;
            };
            if reader.in_flight() == 0 && !self.offer(reader, 1) {
                self.asking.push_back(id);
                continue;
            }
            (self.getters.entry(id)).and_modify(|getter| getter.served_at = Instant::now());
            self.last_served = id;
        }
        let is_alone =
            |(&id, getter): (&u64, &Getter)| id == self.last_served || getter.ask % 2 == 0;
        if self.asking.is_empty()
            && self.getters.iter().all(is_alone)
            && let Some(reader) = readers.present().find(|it| it.id == self.last_served)
        {
            while self.offer(reader, AHEAD) {}
        }
        self.queued.len() < before
    }

    fn offer(&mut self, reader: &mut Reader, limit: usize) -> bool {
        let has_room = !self.queued.is_empty() && reader.has_room(limit);
        let item = has_room.then(|| self.queued.pop_front()).flatten();
        item.map(|item| reader.offer(item, true)).is_some()
    }

    /// Tells the getters that still wait that the queue is empty.
    fn answer_askers(&self, readers: &mut Readers) {
        for reader in readers.present().filter(|it| self.asking.contains(&it.id)) {
            let ask = self.getters.get(&reader.id).map_or(0, |getter| getter.ask);
            if self.queued.is_empty() && reader.page.empty_at.swap(ask, SeqCst) != ask {
                reader.wake(reason::ANSWERED);
            }
        }
    }

    fn len(&self, readers: &mut Readers) -> usize {
        let offered: usize = readers.all.iter_mut().map(Reader::in_flight).sum();
        self.queued.len() + readers.returned.len() + offered
    }
}

impl Server {
    pub fn new(mut receiver: Receiver, limit: usize) -> Result<Self> {
        let (name, bell) = (
            getters_name(receiver.name()),
            receiver.waiter().bell().clone(),
        );
        Ok(Self {
            service: Service::start(&name, |role| role == Role::Getter, bell)?,
            items: Items::default(),
            receiver,
            packer: Packer::default(),
            own_pool: None,
            arrived: VecDeque::new(),
            limit,
            room: Room::default(),
            requests: Vec::new(),
        })
    }

    pub fn run(mut self, must_stop: &AtomicBool) {
        while !must_stop.load(SeqCst) {
            let outcome = match self.step() {
                Ok(None) => keep_trying(&mut self, Wait::Forever, Self::step),
                outcome => outcome,
            };
            if let Err(error) = outcome
                && error.kind() != ErrorKind::Interrupted
            {
                tracing::warn!(%error, "the queue's thread is held up");
                std::thread::sleep(TICK);
            }
        }
    }

    /// Does whatever has become possible. Yields if that was anything.
    fn step(&mut self) -> Result<Option<()>> {
        // In this order, so that an answer takes in every put that returned before the question.
        self.items.note_asks(&mut *self.service.readers()?);
        let asked_before = self.requests.len();
        let (received, is_drained) = self.receive();
        let mut guard = self.service.readers()?;
        let readers = &mut *guard;
        self.items.put_back(readers.returned.drain(..));
        self.items.recall_for_askers(readers);
        let has_offered = self.items.serve(readers);
        if has_offered {
            readers.collect_releases();
            self.service.note_offers(readers);
        }
        if is_drained && self.arrived.is_empty() {
            self.items.answer_askers(readers);
        }
        let has_questions = !self.requests.is_empty() || self.room.has_asks();
        let size = has_questions.then(|| self.items.len(readers) + self.arrived.len());
        drop(guard);
        if let Some(size) = size {
            self.answer_putters(size, asked_before);
        }
        Ok((received > 0 || has_offered || asked_before > 0).then_some(()))
    }

    /// Receives at least all that was put before now. Returns how many batches came, and whether
    /// they were all.
    fn receive(&mut self) -> (usize, bool) {
        let (started, held_over) = (timestamp(), self.arrived.len());
        let (mut count, mut lanes) = (0, SmallVec::<[LaneId; 8]>::new());
        // Lanes take turns, so this many batches include all that each had in flight.
        let is_drained = loop {
            match self.receiver.try_recv() {
                Ok(Some(batch)) => {
                    if !lanes.contains(&batch.lane()) {
                        lanes.push(batch.lane());
                    }
                    self.sort_in(batch);
                }
                Ok(None) => break true,
                // A putter has died. Its items have arrived, and its room is taken back later.
                Err(_) => {}
            }
            count += 1;
            if count > (IN_FLIGHT + 1) * lanes.len().max(1) {
                break false;
            }
        };
        let settled = match is_drained {
            true => self.arrived.len(),
            false => (self.arrived.partition_point(|it| it.ticket() < started)).max(held_over),
        };
        if let Err(error) = (0..settled).try_for_each(|_| self.enqueue_first()) {
            tracing::warn!(%error, "an item waits for memory");
        }
        (count, is_drained)
    }

    fn sort_in(&mut self, batch: Batch) {
        let (lane, request) = (batch.lane(), batch.value().as_int().unwrap_or(0));
        match batch.ticket() {
            ticket::SIZE => self.requests.push((lane, ticket::SIZE, request)),
            ticket::ROOM => {
                self.room.ask(lane, request);
                self.requests.push((lane, ticket::ROOM, request));
            }
            ticket::WITHDRAW => self.room.retain(|other| other != lane),
            time => {
                self.room.retain(|other| other != lane);
                let before = self.arrived.iter().rposition(|it| it.ticket() <= time);
                self.arrived.insert(before.map_or(0, |it| it + 1), batch);
            }
        }
    }

    fn enqueue_first(&mut self) -> Result<()> {
        let packed = self.packer.pack(self.arrived[0].value(), &mut |part| {
            let pool = match &mut self.own_pool {
                Some(pool) => pool,
                none => none.insert(OwnPool::new(
                    &ReceiverOptions::new(),
                    &SenderOptions::new(),
                )?),
            };
            part.copy_into(pool, Wait::Forever)
        })?;
        // Before any getter can see the item, so that this process has no view of it left.
        self.arrived.pop_front();
        self.items.queued.push_back(Arc::new(packed));
        Ok(())
    }

    /// Grants room, and answers the first `due` requests. Newer ones wait for the next step, which
    /// receives what other lanes put before them.
    fn answer_putters(&mut self, size: usize, due: usize) {
        let (receiver, now) = (&mut self.receiver, Instant::now());
        self.room.retain(|lane| receiver.lane(lane).is_some());
        let mut send = |lane, request, has_room: bool| {
            let answer = Answer {
                request,
                has_room: has_room.into(),
                size: size as u64,
                limit: self.limit as u64,
            };
            // A putter that has gone needs no answer.
            let _ = receiver.send_message(lane, bytemuck::bytes_of(&answer));
        };
        while let Some((lane, request)) = self.room.grant(self.limit.saturating_sub(size), now) {
            send(lane, request, true);
        }
        for (lane, ticket, request) in self.requests.drain(..due) {
            if ticket == ticket::SIZE || self.room.is_waiting(lane) {
                send(lane, request, false);
            }
        }
    }
}

impl Sleeper for Server {
    fn waiter(&mut self) -> &mut Waiter {
        self.receiver.waiter()
    }

    fn set_asleep(&mut self, asleep: bool) {
        self.receiver.set_asleep(asleep);
        let taken = if self.room.has_asks() {
            reason::TAKEN
        } else {
            0
        };
        if let Ok(mut readers) = self.service.readers() {
            readers.wake_owner_for(if asleep { reason::ASKED | taken } else { 0 });
        }
    }

    fn sleep(&mut self, timeout: Option<Duration>) -> Result<Woken> {
        let is_stuck = !self.items.asking.is_empty() && !self.items.queued.is_empty();
        let must_tick = is_stuck
            || self.items.is_contested
            || self.room.has_deadline()
            || !self.arrived.is_empty();
        self.receiver
            .sleep(sooner(timeout, must_tick.then_some(TICK)))
    }
}
