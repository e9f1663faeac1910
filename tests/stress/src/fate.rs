//! How and when a process ends or stops. It brings that upon itself, so that the moment does not
//! depend on when another process gets to run.

use crate::board::Seat;
use crate::random::{Draw, Rng};
use crate::system::{self, SIGKILL, SIGSTOP};
use crate::vandal::Target;
use pinlane::faults::{self, Step};
use serde::{Deserialize, Serialize};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Blow {
    None,
    /// It leaves by `Sender::abandon`.
    Abandon,
    /// A signal comes this long after that many batches.
    Timed {
        signal: i32,
        after: u64,
        micros: u64,
    },
    /// A signal comes when a step is reached for the `nth` time.
    AtStep {
        signal: i32,
        step: u8,
        nth: u64,
    },
    /// It writes garbage instead of leaving.
    Vandalise(Target),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Fate {
    pub blow: Blow,
    /// If it is still there after this many batches, it leaves.
    pub batches: u64,
}

impl Fate {
    pub const ENDLESS: Self = Self {
        blow: Blow::None,
        batches: u64::MAX,
    };

    /// A signal at any instruction. One in four comes during the start.
    pub fn timed(signal: i32, life: u64, rng: &mut Rng) -> Self {
        let (after, micros) = match rng.one_in(4) {
            true => (0, rng.any_scale(4000)),
            false => (1 + rng.below(life), rng.any_scale(500)),
        };
        Self {
            blow: Blow::Timed {
                signal,
                after,
                micros,
            },
            batches: if signal == SIGKILL {
                u64::MAX
            } else {
                after + life
            },
        }
    }

    pub fn at_step(step: Step, signal: i32, life: u64, rng: &mut Rng) -> Self {
        let nth = if rng.one_in(2) { 1 } else { 2 + rng.below(4) };
        Self {
            blow: Blow::AtStep {
                signal,
                step: step as u8,
                nth,
            },
            batches: life,
        }
    }

    /// Mostly a kill.
    pub fn random(life: u64, may_stop: bool, rng: &mut Rng) -> Self {
        let batches = rng.below(life);
        match rng.below(10) {
            0 => Self {
                blow: Blow::None,
                batches,
            },
            1 | 2 if may_stop => Self::timed(SIGSTOP, life, rng),
            _ => Self::timed(SIGKILL, life, rng),
        }
    }

    /// To be called with 0 at the very start, and then after each batch.
    #[inline]
    pub fn approach(&self, batches: u64, seat: &'static Seat) {
        seat.batches.set(batches);
        match self.blow {
            Blow::Timed {
                signal,
                after,
                micros,
            } if batches == after => {
                seat.struck_at.set(system::now() + 1000 * micros);
                system::signal_later(signal, Duration::from_micros(micros));
            }
            Blow::AtStep { .. } if batches == 0 => {
                ARMED.get_or_init(|| (self.blow, seat));
                faults::on_step(strike_if_due);
            }
            _ => {}
        }
    }
}

static ARMED: OnceLock<(Blow, &Seat)> = OnceLock::new();

fn strike_if_due(reached: Step) {
    static TIMES: AtomicU64 = AtomicU64::new(1);
    if let Some(&(Blow::AtStep { signal, step, nth }, seat)) = ARMED.get()
        && reached as u8 == step
        && TIMES.fetch_add(1, Relaxed) == nth
    {
        seat.struck_at.set(system::now());
        // SAFETY: the call takes an integer. Unlike `kill`, it stops this thread before it returns.
        unsafe { libc::raise(signal) };
    }
}

/// The kills and stops at steps that have yet to happen.
pub struct Checklist(Vec<(Step, i32)>);

impl Checklist {
    pub fn new(steps: &[Step], is_wanted: bool) -> Self {
        let both = |&step| [(step, SIGKILL), (step, SIGSTOP)];
        Self(steps.iter().flat_map(both).filter(|_| is_wanted).collect())
    }

    pub fn is_done(&self) -> bool {
        self.0.is_empty()
    }

    /// A process may never reach its step, so each stays on the list until it is ticked off.
    pub fn draw(&mut self, life: u64, rng: &mut Rng) -> Option<Fate> {
        let &(step, signal) = self.0.first()?;
        self.0.rotate_left(1);
        Some(Fate::at_step(step, signal, life, rng))
    }

    pub fn tick_off(&mut self, fate: &Fate, seat: &Seat) {
        if let Blow::AtStep { signal, step, .. } = fate.blow
            && seat.struck_at.is_set()
        {
            self.0
                .retain(|&(s, sent)| (s as u8, sent) != (step, signal));
        }
    }
}
