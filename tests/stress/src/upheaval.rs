//! Receivers die or stop, alone or with their whole group, and the next one binds the same name.

use crate::census::Delays;
use crate::content;
use crate::fate::{Blow, Checklist, Fate};
use crate::holders::Holders;
use crate::random::{self, Draw, Rng};
use crate::role::{self, Cast, Role};
use crate::sender::Part;
use crate::system::{self, Change, SIGCONT, SIGKILL, SIGSTOP};
use pinlane::faults::Step;
use pinlane::{Event, ReceiverOptions, Wait};
use std::collections::HashMap;
use std::os::unix::process::CommandExt;
use std::time::Instant;
use test_support::{eventually, linux};

pub fn play_receiver(cast: &Cast, fate: Fate) {
    system::die_with_parent();
    let (scenario, seat) = (cast.scenario, &cast.board.consumer);
    fate.approach(0, seat);
    let mut receiver = scenario
        .configure(ReceiverOptions::new())
        .bind(&cast.channel)
        .unwrap();
    let (mut holders, mut lanes, mut batches) = (Holders::start(scenario), HashMap::new(), 0);
    while batches < fate.batches {
        match receiver.next_event(Wait::Forever).unwrap() {
            Event::Joined(lane) => {
                let number: u64 = receiver.lane(lane).unwrap().label().parse().unwrap();
                lanes.insert(lane, (number, 0));
            }
            Event::Batch(batch) => {
                let (number, received) = lanes.get_mut(&batch.lane()).unwrap();
                holders.check(content::key(scenario, *number, *received), &batch);
                (*received, batches) = (*received + 1, batches + 1);
                fate.approach(batches, seat);
            }
            // The kernel kills a group one process at a time.
            Event::Lost(..) if seat.struck_at.is_set() && fate.blow == Blow::None => {}
            event => panic!("a sender gave up on a living receiver: {event:?}"),
        }
    }
    drop(receiver);
    holders.finish();
}

pub fn run(cast: &Cast) {
    let (scenario, board, start) = (cast.scenario, cast.board, Instant::now());
    let mut checklist = Checklist::new(Step::RECEIVER, scenario.every_step);
    let (mut rounds, mut kills, mut batches, mut delays) = (0, 0, 0, Delays::default());
    while kills < scenario.kills
        || batches < scenario.batches
        || !checklist.is_done()
        || start.elapsed().as_secs() < scenario.seconds
    {
        rounds += 1;
        let rng = &mut random::derive(scenario.seed, rounds);
        let fate = checklist
            .draw(scenario.life, rng)
            .or_else(|| (!rng.one_in(3)).then(|| Fate::random(scenario.life, true, rng)));
        kills += u64::from(round(cast, rounds, fate, rng));
        if let Some(fate) = fate {
            checklist.tick_off(&fate, &board.consumer);
            if let Blow::Timed {
                signal: SIGKILL, ..
            } = fate.blow
            {
                delays.add(board.consumer.struck_at.get(), system::now());
            }
        }
        batches += board.consumer.batches.get();
        board.progress.bump();
        if scenario.own_shm {
            // A kill may leave the name of an empty file, which the next bind removes.
            assert_eq!(
                linux::shm_bytes(),
                0,
                "{fate:?} left {:?}",
                linux::shm_names()
            );
        }
    }
    drop(pinlane::Receiver::bind(&cast.channel).unwrap());
    println!(
        "{batches} batches in {:.1?}, by {rounds} receivers: {kills} kills",
        start.elapsed()
    );
    delays.report("senders gone after", scenario.within_ms);
}

/// With no fate, the whole group is struck. Returns whether the receiver was killed.
fn round(cast: &Cast, round: u64, fate: Option<Fate>, rng: &mut Rng) -> bool {
    let (scenario, board) = (cast.scenario, cast.board);
    board.over.set(0);
    board.consumer.give_to(round);
    let mut command = cast.command(Role::Receiver(fate.unwrap_or(Fate::ENDLESS)));
    let receiver = role::start(command.process_group(0));
    for seat in 0..scenario.senders {
        let (number, fate) = (round << 8 | seat as u64, Fate::ENDLESS);
        board.senders[seat].give_to(number);
        let mut command = cast.command(Role::Sender(Part { number, seat, fate }));
        role::start(command.process_group(receiver));
    }
    if fate.is_none() {
        strike_group(cast, receiver, rng);
    }
    let mut was_killed = false;
    while let Some((pid, change)) = system::next_change() {
        match change {
            Change::Stopped if fate.is_some() => {
                std::thread::sleep(scenario.pause());
                system::send(pid, SIGCONT);
            }
            Change::Stopped | Change::Exited(0) => {}
            Change::Killed => assert!(pid == receiver || fate.is_none()),
            Change::Exited(code) => {
                panic!("a process ended with code {code}, in a round of {fate:?}")
            }
        }
        if pid == receiver && change != Change::Stopped {
            was_killed = change == Change::Killed;
            board.over.set(1);
        }
    }
    was_killed
}

fn strike_group(cast: &Cast, group: i32, rng: &mut Rng) {
    let (scenario, seat) = (cast.scenario, &cast.board.consumer);
    let after = rng.any_scale(scenario.life);
    eventually(|| seat.batches.get() >= after);
    if rng.one_in(2) {
        system::send(-group, SIGSTOP);
        std::thread::sleep(scenario.pause());
        let goal = seat.batches.get() + (2 * scenario.senders * scenario.in_flight) as u64;
        system::send(-group, SIGCONT);
        eventually(|| seat.batches.get() > goal);
    }
    seat.struck_at.set(system::now());
    system::send(-group, SIGKILL);
}
