//! The two ends of a lane as threads. A [`Block`] stands for a tensor's bytes: loom fails any two
//! accesses to it that nothing orders.

use super::atomic::AtomicU64;
use super::loan_word::LoanWord;
use super::ring::{Consumer, Corrupt, Producer, Ring};
use super::sleep::SleepFlag;
use loom::cell::UnsafeCell;
use loom::sync::Mutex;
use loom::thread::{self, JoinHandle};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

const LOAN: u16 = 7;
const BYTES: usize = 64;
const ROOM: u32 = 1;
const MEMORY: u32 = 2;

#[derive(Default)]
struct Block(UnsafeCell<u8>);

impl Block {
    fn write(&self, value: u8) {
        // SAFETY: loom runs one thread at a time, and panics on a race before the access.
        self.0.with_mut(|byte| unsafe { *byte = value });
    }

    fn read(&self) -> u8 {
        // SAFETY: as above.
        self.0.with(|byte| unsafe { *byte })
    }
}

#[derive(Default)]
struct Shared {
    head: AtomicU64,
    tail: AtomicU64,
    words: [AtomicU64; 4],
}

fn intact<T>(outcome: Result<T, Corrupt>) -> T {
    outcome.unwrap_or_else(|Corrupt { what, value }| panic!("{what} is {value}"))
}

impl Shared {
    fn ring(&self) -> Ring<'_> {
        Ring {
            head: &self.head,
            tail: &self.tail,
            words: &self.words,
        }
    }

    fn push(&self, producer: &mut Producer, bytes: &[u8]) {
        while !intact(producer.push(self.ring(), bytes, bytes.len() % 2 == 1)) {
            thread::yield_now();
        }
    }

    fn try_pop(&self, consumer: &mut Consumer) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        let mark = intact(consumer.pop(self.ring(), &mut bytes))?;
        assert_eq!(mark, bytes.len() % 2 == 1);
        Some(bytes)
    }

    fn pop(&self, consumer: &mut Consumer) -> Vec<u8> {
        loop {
            match self.try_pop(consumer) {
                Some(bytes) => return bytes,
                None => thread::yield_now(),
            }
        }
    }
}

#[derive(Default)]
struct Lane {
    batches: Shared,
    returns: Shared,
    outbox: Mutex<Producer>,
    asleep: SleepFlag,
    /// Not loom's, so that it orders nothing. A real bell stays rung too.
    bell: AtomicBool,
    loan: LoanWord,
    blocks: [Block; 2],
}

impl Lane {
    fn on_loan() -> Arc<Self> {
        #[expect(
            clippy::arc_with_non_send_sync,
            reason = "loom's threads share one real thread"
        )]
        let lane = Arc::new(Self::default());
        lane.loan.open(LOAN);
        lane
    }

    fn spawn<T: 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> T + 'static,
    ) -> JoinHandle<T> {
        let lane = self.clone();
        thread::spawn(move || work(&lane))
    }

    fn wake(&self, reason: u32) {
        if self.asleep.claim_wake(reason) {
            self.bell.store(true, SeqCst);
        }
    }
}

pub fn frames_arrive_whole_and_in_order_across_the_wrap() {
    const FRAMES: [&[u8]; 3] = [&[1; 9], &[2; 8], &[]];
    let lane = Lane::on_loan();
    lane.spawn(|lane| {
        let mut producer = Producer::default();
        FRAMES
            .iter()
            .for_each(|frame| lane.batches.push(&mut producer, frame));
    });
    let mut consumer = Consumer::default();
    for frame in FRAMES {
        assert_eq!(lane.batches.pop(&mut consumer), frame);
    }
}

/// Two threads of the consumer release a block each, through the one producer of the return ring.
pub fn a_block_is_written_again_only_after_its_release() {
    let lane = Lane::on_loan();
    for index in 0..2 {
        lane.blocks[usize::from(index)].write(1);
        lane.spawn(move |lane| {
            assert_eq!(lane.blocks[usize::from(index)].read(), 1);
            lane.returns
                .push(&mut lane.outbox.lock().unwrap(), &[index]);
        });
    }
    let mut consumer = Consumer::default();
    for _ in 0..2 {
        if let Some(release) = lane.returns.try_pop(&mut consumer) {
            lane.blocks[usize::from(release[0])].write(2);
        }
    }
}

pub fn a_sleeping_receiver_is_woken_by_a_post() {
    let lane = Lane::on_loan();
    let sender = lane.spawn(|lane| {
        lane.batches.push(&mut Producer::default(), &[1]);
        lane.wake(ROOM);
    });
    // An earlier wait, which ended by itself.
    lane.asleep.raise(ROOM);
    lane.asleep.lower();
    lane.asleep.raise(ROOM);
    let sleeps = Consumer::default().is_empty(lane.batches.ring());
    sender.join().unwrap();
    assert!(!sleeps || lane.bell.load(SeqCst), "the wake-up was lost");
}

/// A delivery, for which the sender is not waiting, must not use up the flag.
pub fn a_sleeping_sender_is_woken_for_its_own_reason() {
    let lane = Lane::on_loan();
    let delivery = lane.spawn(|lane| assert!(!lane.asleep.claim_wake(ROOM)));
    let release = lane.spawn(|lane| {
        lane.returns.push(&mut Producer::default(), &[1]);
        lane.wake(MEMORY);
    });
    lane.asleep.raise(MEMORY);
    let sleeps = lane.returns.try_pop(&mut Consumer::default()).is_none();
    delivery.join().unwrap();
    release.join().unwrap();
    assert!(!sleeps || lane.bell.load(SeqCst), "the wake-up was lost");
}

/// The sender writes a block and drops it unsent, while the receiver lends the arena to another.
pub fn a_recalled_arena_has_no_writer() {
    let lane = Lane::on_loan();
    lane.spawn(|lane| {
        for _ in 0..2 {
            if lane.loan.claim(LOAN, BYTES) {
                lane.blocks[0].write(1);
                lane.loan.unclaim(BYTES);
            }
        }
    });
    if lane.loan.recall(0) {
        lane.loan.open(LOAN + 1);
        lane.blocks[0].write(2);
    }
}

pub fn a_recall_waits_for_the_batch_in_flight() {
    let lane = Lane::on_loan();
    lane.spawn(|lane| {
        if lane.loan.claim(LOAN, BYTES) {
            lane.blocks[0].write(1);
            lane.batches.push(&mut Producer::default(), &[0]);
        }
    });
    let arrived = lane.batches.try_pop(&mut Consumer::default()).is_some();
    let received = if arrived { BYTES as u64 } else { 0 };
    let recalled = lane.loan.recall(received);
    assert!(recalled || !arrived);
    if recalled {
        lane.blocks[0].write(2);
    }
}

pub fn a_revoked_loan_allows_no_claim_and_keeps_its_count() {
    let lane = Lane::on_loan();
    let sender = lane.spawn(|lane| {
        if lane.loan.claim(LOAN, BYTES) {
            lane.blocks[0].write(1);
            lane.loan.unclaim(BYTES);
        }
        lane.loan.claim(LOAN, BYTES)
    });
    lane.loan.revoke();
    if lane.loan.recall(0) {
        lane.blocks[0].write(2);
    }
    let kept = if sender.join().unwrap() {
        BYTES as u64
    } else {
        0
    };
    assert_eq!(lane.loan.outstanding(0), kept);
    assert!(!lane.loan.claim(LOAN, BYTES));
}
