//! A sender's process.

use crate::board::Seat;
use crate::fate::{Blow, Fate};
use crate::random::{self, Draw};
use crate::role::Cast;
use crate::scenario::Kind;
use crate::{content, system, vandal};
use pinlane::{Error, ErrorKind, Result, Sender, SenderOptions};
use serde::{Deserialize, Serialize};
use std::time::{Duration, Instant};
use test_support::PATIENCE;

/// A sender that is refused this often in a row leaves, and so makes room.
const TRIES: u32 = 5;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Part {
    /// Its lane's label.
    pub number: u64,
    pub seat: usize,
    pub fate: Fate,
}

pub fn play(cast: &Cast, part: Part) {
    system::die_with_parent();
    let seat = &cast.board.senders[part.seat];
    part.fate.approach(0, seat);
    let Some(mut sender) = connect(cast, part.number) else {
        return;
    };
    seat.connected.set(1);
    let mut rng = random::derive(cast.scenario.seed, part.number);
    let fork_at = (cast.scenario.forks && rng.one_in(3)).then(|| rng.below(cast.scenario.life));
    let (mut sent, mut tries) = (0, 0);
    while sent < part.fate.batches && tries < TRIES {
        if fork_at == Some(sent) && tries == 0 {
            let mut inherited = Some(sender);
            system::fork(|| linger(cast, inherited.take(), seat, part.number));
            sender = inherited.expect("only the child takes it");
        }
        match send(cast, &mut sender, part.number, sent) {
            Ok(()) => {
                (sent, tries) = (sent + 1, 0);
                part.fate.approach(sent, seat);
            }
            Err(error) if is_refusal(cast, &error) => tries += 1,
            Err(error) => return expect_end(cast, &error),
        }
    }
    seat.leaving.set(1);
    match part.fate.blow {
        Blow::Abandon => sender.abandon(),
        Blow::Vandalise(target) => vandal::run(sender, target, &mut rng),
        _ => {}
    }
}

fn connect(cast: &Cast, number: u64) -> Option<Sender> {
    let options = SenderOptions::new().label(number.to_string());
    let options = options.wait_for_bind(false).timeout(pinlane::Wait::Forever);
    while !cast.board.over.is_set() {
        match options.connect(&cast.channel) {
            Ok(sender) => return Some(sender),
            Err(error) if error.kind() == ErrorKind::NotFound => pause(),
            Err(error) => assert!(is_refusal(cast, &error), "{error:?}"),
        }
    }
    None
}

#[inline]
fn send(cast: &Cast, sender: &mut Sender, number: u64, index: u64) -> Result<()> {
    let mut batch = sender.batch()?;
    let key = content::key(cast.scenario, number, index);
    content::write(cast.scenario, key, &mut batch)?;
    batch.send()
}

fn pause() {
    std::thread::sleep(Duration::from_millis(1));
}

fn is_refusal(cast: &Cast, error: &Error) -> bool {
    let is_short = matches!(
        error.kind(),
        ErrorKind::OutOfMemory | ErrorKind::ResourceLimit
    );
    let is_refusal = is_short && cast.scenario.refusals > 0;
    if is_refusal {
        cast.board.refusals.bump();
        pause();
    }
    is_refusal
}

fn expect_end(cast: &Cast, error: &Error) {
    let is_expected = match (cast.scenario.kind, error.kind()) {
        (Kind::Storm, ErrorKind::Closed) => cast.board.over.is_set(),
        (Kind::Upheaval, ErrorKind::Closed | ErrorKind::PeerDied) => true,
        // The receiver's death takes its device memory from under the sender.
        (Kind::Upheaval, ErrorKind::Device) => cast.scenario.device_made,
        _ => false,
    };
    assert!(is_expected, "a sender failed: {error:?}");
}

/// In a forked child: stays until the parent's end has been reported, which it must not delay.
fn linger(cast: &Cast, sender: Option<Sender>, seat: &Seat, number: u64) {
    let mut sender = sender.expect("the child has its own copy");
    assert_eq!(sender.batch().unwrap_err().kind(), ErrorKind::Forked);
    // Dropping it must not end the parent's lane, nor keeping it prolong that.
    let _kept = number.is_multiple_of(2).then_some(sender);
    let start = Instant::now();
    while seat.number.get() == number && !cast.board.over.is_set() && start.elapsed() < 2 * PATIENCE
    {
        std::thread::sleep(Duration::from_millis(10));
    }
}
