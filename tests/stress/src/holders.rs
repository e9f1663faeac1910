//! Threads that keep tensors for a while, check them again, and release them in any order.

use crate::content::{self, Item};
use crate::random::{self, Draw, Rng};
use crate::scenario::Scenario;
use crate::system;
use pinlane::{Batch, Tensor};
use std::sync::mpsc::{self, RecvTimeoutError, SyncSender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

const THREADS: u64 = 3;
/// The most that one thread holds.
const HANDFUL: usize = 12;
/// Small tensors that are kept until the channel has closed.
const KEEPSAKES: usize = 8;

type Held = (Tensor, Item);

pub struct Holders {
    scenario: &'static Scenario,
    rng: Rng,
    threads: Vec<(SyncSender<Held>, JoinHandle<()>)>,
    keepsakes: Vec<Held>,
}

impl Holders {
    pub fn start(scenario: &'static Scenario) -> Self {
        let start = |index| {
            let (give, take) = mpsc::sync_channel(HANDFUL);
            let rng = random::derive(!scenario.seed, index);
            (give, thread::spawn(move || hold(scenario, &take, rng)))
        };
        Self {
            scenario,
            rng: random::derive(!scenario.seed, THREADS),
            threads: (0..THREADS).map(start).collect(),
            keepsakes: Vec::new(),
        }
    }

    /// Checks a batch, and may hold its tensors.
    pub fn check(&mut self, key: u64, batch: &Batch) {
        let holds = self.rng.one_in(self.scenario.hold_one_in);
        content::check(self.scenario, key, batch.value(), |tensor, item| {
            if !holds {
                return;
            }
            if self.rng.one_in(64) && tensor.layout().byte_len() <= 256 {
                if self.keepsakes.len() == KEEPSAKES {
                    release_one(&mut self.keepsakes, &mut self.rng);
                }
                return self.keepsakes.push((tensor.clone(), item));
            }
            let (give, _) = &self.threads[self.rng.index(self.threads.len())];
            // A thread that is behind misses one.
            let _ = give.try_send((tensor.clone(), item));
        });
    }

    /// To be called once the channel has closed.
    pub fn finish(self) {
        for (give, thread) in self.threads {
            drop(give);
            thread.join().unwrap();
        }
        for (tensor, item) in self.keepsakes {
            item.check(&tensor);
        }
    }
}

fn release_one(held: &mut Vec<Held>, rng: &mut Rng) {
    let (tensor, item) = held.swap_remove(rng.index(held.len()));
    item.check(&tensor);
}

fn hold(scenario: &Scenario, tensors: &mpsc::Receiver<Held>, mut rng: Rng) {
    let mut held = Vec::new();
    loop {
        // At a memory limit, no more come until some are released.
        let patience = if held.is_empty() {
            Duration::MAX
        } else {
            Duration::from_millis(2)
        };
        let keep = match tensors.recv_timeout(patience) {
            Ok((tensor, item)) if scenario.release_early => {
                check_after_release(tensor, item);
                continue;
            }
            Ok(tensor) => {
                held.push(tensor);
                HANDFUL
            }
            Err(RecvTimeoutError::Timeout) => held.len() / 2,
            Err(RecvTimeoutError::Disconnected) if held.is_empty() => return,
            Err(RecvTimeoutError::Disconnected) => 0,
        };
        if scenario.forks && rng.one_in(64) {
            hand_to_child(std::mem::take(&mut held), rng.any_scale(20_000));
        }
        while held.len() > keep {
            release_one(&mut held, &mut rng);
        }
    }
}

/// The parent drops the tensors at once, and the child reads them later.
fn hand_to_child(held: Vec<Held>, micros: u64) {
    system::fork(|| {
        thread::sleep(Duration::from_micros(micros));
        for (tensor, item) in held {
            if tensor.device().is_cpu() {
                item.check(&tensor);
            }
        }
    });
}

/// The fault that the checks exist to catch: a block goes back while it is still being read.
fn check_after_release(tensor: Tensor, item: Item) {
    let bytes = std::ptr::from_ref(tensor.as_bytes().unwrap());
    drop(tensor);
    thread::sleep(Duration::from_millis(5));
    // SAFETY: none, on purpose. The arena stays mapped while it is not idle.
    item.check_bytes(unsafe { &*bytes });
}
