//! What the engine and its workers say to each other.
//!
//! Messages go to a worker as a tag byte, little-endian words and trailing bytes. Replies come back
//! as batches, and a batch's ticket says what it answers and how.

use pinlane::Result;

use crate::error::fault;

/// A message to a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Message<'a> {
    /// Earlier orders are stale, and later ones belong to this epoch.
    Epoch {
        run: u64,
        epoch: u64,
        batches: u64,
        setup: &'a [u8],
        state: Option<&'a [u8]>,
    },
    /// Later orders are guesses of this epoch. Earlier ones still come first.
    NextEpoch {
        run: u64,
        epoch: u64,
        setup: &'a [u8],
    },
    Order {
        number: u64,
        order: &'a [u8],
    },
    /// Leave. The process will be given this long to exit once it has closed its lane.
    Stop {
        exit_millis: u64,
    },
}

impl<'a> Message<'a> {
    pub fn encode(&self, out: &mut Vec<u8>) {
        out.clear();
        let mut put = |tag: u8, words: &[u64], tails: &[&[u8]]| {
            out.push(tag);
            words.iter().for_each(|word| out.extend(word.to_le_bytes()));
            tails.iter().for_each(|tail| out.extend_from_slice(tail));
        };
        match *self {
            Self::Epoch {
                run,
                epoch,
                batches,
                setup,
                state,
            } => put(
                u8::from(state.is_some()),
                &[run, epoch, batches, setup.len() as u64],
                &[setup, state.unwrap_or_default()],
            ),
            Self::Order { number, order } => put(2, &[number], &[order]),
            Self::Stop { exit_millis } => put(3, &[exit_millis], &[]),
            Self::NextEpoch { run, epoch, setup } => put(4, &[run, epoch], &[setup]),
        }
    }

    pub fn decode(bytes: &'a [u8]) -> Result<Self> {
        Self::parse(bytes).ok_or_else(|| {
            let len = bytes.len();
            fault!(Protocol, "the loader sent a malformed {len}-byte message")
        })
    }

    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (&tag, mut rest) = bytes.split_first()?;
        let mut word = || {
            let (word, tail) = rest.split_first_chunk()?;
            rest = tail;
            Some(u64::from_le_bytes(*word))
        };
        Some(match tag {
            0 | 1 => {
                let [run, epoch, batches, setup_len] = [word()?, word()?, word()?, word()?];
                let (setup, state) = rest.split_at_checked(setup_len.try_into().ok()?)?;
                Self::Epoch {
                    run,
                    epoch,
                    batches,
                    setup,
                    state: (tag == 1).then_some(state),
                }
            }
            2 => Self::Order {
                number: word()?,
                order: rest,
            },
            3 => Self::Stop {
                exit_millis: word()?,
            },
            4 => Self::NextEpoch {
                run: word()?,
                epoch: word()?,
                setup: rest,
            },
            _ => return None,
        })
    }
}

/// What a reply holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Answer {
    Batch,
    Failed,
    Ended,
    /// The worker's state after the reply that follows.
    State,
}

/// From the top: 30 bits of the run, 32 of the order's number, and 2 for the [`Answer`]. A run is
/// one start of an epoch, so an epoch that is started again does not accept its earlier replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Ticket(pub u64);

impl Ticket {
    pub fn new(run: u64, number: u64, answer: Answer) -> Self {
        Self(run << 34 | u64::from(number as u32) << 2 | answer as u64)
    }

    pub fn answer(self) -> Answer {
        [Answer::Batch, Answer::Failed, Answer::Ended, Answer::State][self.0 as usize & 3]
    }

    pub fn is_of_run(self, run: u64) -> bool {
        self.0 >> 34 == run << 34 >> 34
    }

    pub fn is_for_order(self, number: u64) -> bool {
        (self.0 >> 2) as u32 == number as u32
    }
}

/// Where a worker finds its loader and who it is there: `worker.serial@channel`.
pub(super) struct Address<'a> {
    pub worker: usize,
    /// What the worker's lane is called. The serial number tells a replacement from its predecessor.
    pub label: &'a str,
    pub channel: &'a str,
}

impl<'a> Address<'a> {
    pub fn label(worker: usize, serial: u64) -> String {
        format!("{worker}.{serial}")
    }

    pub fn join(label: &str, channel: &str) -> String {
        format!("{label}@{channel}")
    }

    pub fn parse(text: &'a str) -> Result<Self> {
        let parts = text.split_once('@').and_then(|(label, channel)| {
            let worker = label.split_once('.')?.0.parse().ok()?;
            Some(Self {
                worker,
                label,
                channel,
            })
        });
        parts.ok_or_else(|| fault!(InvalidInput, "{text:?} is not a worker's address"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn messages_survive_the_trip_and_their_prefixes_do_not_panic() {
        let epoch = |state| Message::Epoch {
            run: 1,
            epoch: u64::MAX,
            batches: 3,
            setup: b"setup",
            state,
        };
        let order = Message::Order {
            number: 9,
            order: b"order",
        };
        let states = [None, Some(&b""[..]), Some(b"state")];
        let mut bytes = Vec::new();
        let next = Message::NextEpoch {
            run: 2,
            epoch: 4,
            setup: b"setup",
        };
        let others = [order, next, Message::Stop { exit_millis: 7 }];
        for message in states.map(epoch).into_iter().chain(others) {
            message.encode(&mut bytes);
            assert_eq!(Message::decode(&bytes).unwrap(), message);
            for len in 0..bytes.len() {
                assert_ne!(Message::decode(&bytes[..len]).ok(), Some(message));
            }
        }
    }

    #[test]
    fn a_ticket_matches_its_run_and_order_however_large() {
        let (run, number) = ((1 << 40) + 5, (1 << 50) + 7);
        let ticket = Ticket::new(run, number, Answer::Ended);
        assert!(ticket.is_of_run(run) && !ticket.is_of_run(run + 1));
        assert!(ticket.is_for_order(number) && !ticket.is_for_order(number + 1));
        assert_eq!(ticket.answer(), Answer::Ended);
    }
}
