//! One receiver goes on while its senders are killed, stopped and replaced.

mod helpers;
mod life;

use crate::census::{Delays, Trend};
use crate::content;
use crate::fate::{Blow, Checklist, Fate};
use crate::holders::Holders;
use crate::random::{self, Draw, Rng};
use crate::role::{self, Cast, Role};
use crate::sender::Part;
use crate::system::{self, Change, SIGCONT, SIGKILL};
use crate::vandal::Target;
use life::Life;
use pinlane::faults::Step;
use pinlane::{Batch, Error, ErrorKind, Event, LaneId, Receiver, ReceiverOptions, Wait};
use std::time::{Duration, Instant};
use test_support::{PATIENCE, linux};

/// How often stopped senders are looked after.
const TICK: Duration = Duration::from_millis(2);
const SAMPLE_EVERY: Duration = Duration::from_millis(250);

struct Storm<'a> {
    cast: &'a Cast,
    receiver: Receiver,
    holders: Holders,
    /// One for each seat.
    lives: Vec<Life>,
    started: u64,
    rng: Rng,
    checklist: Checklist,
    /// Where garbage has yet to cost a lane an error.
    unpunished: Vec<Target>,
    batches: u64,
    /// Of honest senders only: a forged manifest may claim a download.
    downloads: u64,
    kills: u64,
    stops: u64,
    vandals: u64,
    delays: Delays,
}

pub fn run(cast: &Cast) {
    let (scenario, board) = (cast.scenario, cast.board);
    let receiver = scenario
        .configure(ReceiverOptions::new())
        .bind(&cast.channel)
        .unwrap();
    let changes = helpers::watch_children(board, receiver.interrupter());
    let hog = scenario
        .hog
        .then(|| helpers::hog(board, Rng::new(scenario.seed)));
    if let Some(count) = scenario.descriptors {
        linux::limit_descriptors(count);
    }
    let targets = scenario.vandals_targets();
    let must_notice = |target: &Target| scenario.vandals > 0 && target.is_checked();
    let mut storm = Storm {
        cast,
        receiver,
        holders: Holders::start(scenario),
        lives: Vec::new(),
        started: 0,
        rng: Rng::new(scenario.seed),
        checklist: Checklist::new(Step::SENDER, scenario.every_step),
        unpunished: targets.iter().copied().filter(must_notice).collect(),
        batches: 0,
        downloads: 0,
        kills: 0,
        stops: 0,
        vandals: 0,
        delays: Delays::default(),
    };
    storm.lives = (0..scenario.senders)
        .map(|seat| storm.start_sender(seat))
        .collect();

    let (start, mut trend) = (Instant::now(), Trend::default());
    let mut sampled = start;
    while !storm.has_met_targets(start) {
        storm.receive_some();
        for (pid, change) in changes.try_iter() {
            storm.note(pid, change);
        }
        storm.look_after_senders();
        if scenario.flat && sampled.elapsed() >= SAMPLE_EVERY {
            trend.sample(storm.receiver.stats().arena_bytes);
            sampled = Instant::now();
        }
    }
    storm.report(start);
    storm
        .delays
        .report("death reported after", scenario.within_ms);
    if scenario.flat {
        trend.assert_flat();
    }

    // The receiver closes on senders that are in the middle of anything.
    board.over.set(1);
    drop(storm.receiver);
    storm.holders.finish();
    hog.into_iter().for_each(|hog| hog.join().unwrap());
    let stopped = storm.lives.iter().filter(|life| life.stopped.is_some());
    let stopped = stopped.map(|life| (life.pid, Change::Stopped));
    // Forks that came after the watch had ended are left for last.
    let late = std::iter::from_fn(system::next_change);
    for (pid, change) in stopped.chain(changes).chain(late) {
        match change {
            Change::Stopped => system::send(pid, SIGCONT),
            _ => assert!(
                matches!(change, Change::Killed | Change::Exited(0)),
                "{change:?}"
            ),
        }
    }
}

impl Storm<'_> {
    fn start_sender(&mut self, seat: usize) -> Life {
        self.started += 1;
        let (number, fate) = (self.started, self.draw_fate(seat));
        self.cast.board.senders[seat].give_to(number);
        let part = Part { number, seat, fate };
        Life {
            number,
            pid: role::start(&mut self.cast.command(Role::Sender(part))),
            fate,
            lane: None,
            received: 0,
            stopped: None,
            exit: None,
            end: None,
            heard: (Instant::now(), 0),
        }
    }

    /// The first seat is honest and never stops, so there is always a lane that must go on.
    fn draw_fate(&mut self, seat: usize) -> Fate {
        let scenario = self.cast.scenario;
        let rng = &mut random::derive(scenario.seed.rotate_left(7), self.started);
        let batches = rng.below(scenario.life);
        if seat > 0 && scenario.vandals > 0 && !rng.one_in(4) {
            let targets = scenario.vandals_targets();
            let blow = Blow::Vandalise(targets[rng.index(targets.len())]);
            return Fate { blow, batches };
        }
        if seat > 0
            && let Some(fate) = self.checklist.draw(scenario.life, rng)
        {
            return fate;
        }
        match rng.one_in(20) {
            true => Fate {
                blow: Blow::Abandon,
                batches,
            },
            false => Fate::random(scenario.life, seat > 0, rng),
        }
    }

    fn has_met_targets(&self, start: Instant) -> bool {
        let scenario = self.cast.scenario;
        self.batches >= scenario.batches
            && self.kills >= scenario.kills
            && self.vandals >= scenario.vandals
            && self.cast.board.refusals.get() >= scenario.refusals
            && self.checklist.is_done()
            && self.unpunished.is_empty()
            && start.elapsed().as_secs() >= scenario.seconds
    }

    /// Up to the next thing that is not a batch.
    fn receive_some(&mut self) {
        let any_stopped = self.lives.iter().any(|life| life.stopped.is_some());
        let wait = if any_stopped {
            TICK.into()
        } else {
            Wait::Forever
        };
        for _ in 0..256 {
            match self.receiver.next_event(wait) {
                Ok(Event::Batch(batch)) => {
                    self.check(&batch);
                    continue;
                }
                Ok(Event::Joined(lane)) => self.greet(lane),
                Ok(Event::Ended(lane)) => self.bury(lane, None),
                Ok(Event::Lost(lane, error)) => self.bury(lane, Some(error)),
                Err(error)
                    if matches!(error.kind(), ErrorKind::Timeout | ErrorKind::Interrupted) => {}
                other => panic!("{other:?}"),
            }
            break;
        }
    }

    fn seat_of(&self, lane: LaneId) -> Option<usize> {
        self.lives.iter().position(|life| life.lane == Some(lane))
    }

    fn greet(&mut self, lane: LaneId) {
        let number: u64 = self.receiver.lane(lane).unwrap().label().parse().unwrap();
        if let Some(life) = self.lives.iter_mut().find(|life| life.number == number) {
            assert_eq!(life.lane.replace(lane), None, "{life:?} joined twice");
        }
    }

    fn bury(&mut self, lane: LaneId, error: Option<Error>) {
        let Some(seat) = self.seat_of(lane) else {
            // Its sender was killed in the handshake, and has been replaced already.
            return assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::PeerDied));
        };
        let earlier = self.lives[seat].end.replace((system::now(), error));
        assert!(earlier.is_none(), "{lane} ended twice");
    }

    #[inline]
    fn check(&mut self, batch: &Batch) {
        let seat = self
            .seat_of(batch.lane())
            .expect("only a connected sender sends");
        let life = &mut self.lives[seat];
        assert!(life.end.is_none(), "a batch came after the end of {life:?}");
        if life.target().is_some() {
            // Whatever passes the validator must be safe to read.
            batch
                .value()
                .for_each_tensor(|tensor| drop(tensor.to_bytes()));
        } else {
            let key = content::key(self.cast.scenario, life.number, life.received);
            self.holders.check(key, batch);
            self.batches += 1;
            self.downloads += u64::from(batch.was_downloaded());
        }
        life.received += 1;
    }

    fn note(&mut self, pid: i32, change: Change) {
        let is_it = |life: &&mut Life| life.pid == pid && life.exit.is_none();
        match self.lives.iter_mut().find(is_it) {
            Some(life) if change == Change::Stopped => {
                life.stopped = Some((Instant::now(), self.batches));
                self.stops += 1;
            }
            Some(life) => life.exit = Some(change),
            None => assert_eq!(change, Change::Exited(0), "a forked child failed"),
        }
    }

    fn look_after_senders(&mut self) {
        let (scenario, board, now) = (self.cast.scenario, self.cast.board, Instant::now());
        board.progress.set(self.batches);
        for index in 0..self.lives.len() {
            let (life, seat) = (&mut self.lives[index], &board.senders[index]);
            // Only once the others have sent more than can have been in flight.
            let in_flight = (scenario.senders * scenario.in_flight) as u64;
            let is_due = |&mut (since, before): &mut (Instant, u64)| {
                self.batches > before + 2 * in_flight && now - since >= scenario.pause()
            };
            if life.stopped.take_if(is_due).is_some() {
                system::send(life.pid, if self.rng.one_in(4) { SIGKILL } else { SIGCONT });
            }
            if life.received != life.heard.1 {
                life.heard = (now, life.received);
            }
            assert!(now - life.heard.0 < 2 * PATIENCE, "a lane hangs: {life:?}");
            if life.is_over(seat) {
                self.settle(index);
                self.lives[index] = self.start_sender(index);
            }
        }
    }

    fn settle(&mut self, index: usize) {
        let (life, seat) = (&self.lives[index], &self.cast.board.senders[index]);
        life.audit(seat);
        self.checklist.tick_off(&life.fate, seat);
        self.kills += u64::from(life.exit == Some(Change::Killed));
        self.vandals += u64::from(life.is_suspect(seat));
        if life.error_kind() == Some(ErrorKind::Protocol) {
            self.unpunished
                .retain(|&target| Some(target) != life.target());
        }
        if let (
            Blow::Timed {
                signal: SIGKILL, ..
            },
            Some((at, Some(_))),
        ) = (life.fate.blow, &life.end)
        {
            self.delays.add(seat.struck_at.get(), *at);
        }
    }

    fn report(&self, start: Instant) {
        let (scenario, stats) = (self.cast.scenario, self.receiver.stats());
        println!(
            "{} batches of {} bytes in {:.1?}, from {} senders: {} kills, {} stops, {} vandals, {} refusals",
            self.batches,
            stats.bytes,
            start.elapsed(),
            self.started,
            self.kills,
            self.stops,
            self.vandals,
            self.cast.board.refusals.get(),
        );
        println!("peak arena bytes: {}", stats.peak_arena_bytes);
        let reason = self.receiver.route_reason();
        assert!(
            stats.batches_by(scenario.route) > 0,
            "wrong route: {reason}"
        );
        let downloads = scenario.device_made && scenario.route != pinlane::Route::Ipc;
        assert_eq!(self.downloads > 0, downloads, "{reason}");
        if scenario.vandals == 0 {
            assert_eq!(stats.downloaded, self.downloads);
        }
    }
}
