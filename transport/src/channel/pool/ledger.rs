//! Who has an arena on loan, and which of its blocks the consumer holds.

use super::Lane;
use crate::channel::lane::protocol::Term;
use crate::os::Segment;
use slab::Slab;
use std::sync::Arc;
use std::time::Instant;

pub(super) struct Ledger {
    pub state: State,
    /// The offset and length of each block that has been received and not released.
    pub held: Slab<(usize, usize)>,
    pub held_bytes: usize,
    /// Blocks received, ever.
    pub uses: u64,
    /// The bytes of this arena that the budget counts.
    pub charged: usize,
    /// A host arena's descriptor. It is closed when the arena leaves the pool, so that kept
    /// tensors cost no descriptors.
    pub segment: Option<Arc<Segment>>,
}

pub(super) enum State {
    Unlent,
    Lent(Loan),
    /// It will not be lent again, so each block's pages go with its release.
    Retired,
    /// It is retired, but a sender may still be writing, so its pages go only with the last mapping.
    Abandoned,
}

pub(super) struct Loan {
    pub lane: Arc<Lane>,
    pub slot: usize,
    pub term: Term,
    /// When it was made, until the sender acknowledges it.
    pub offered_at: Option<Instant>,
    /// The bytes received under this loan.
    pub received: u64,
}

impl Loan {
    /// The bytes that the sender is writing or has in flight.
    pub(super) fn outstanding(&self) -> u64 {
        self.lane.page.loans[self.slot].outstanding(self.received)
    }
}

impl Ledger {
    pub(super) fn lend(&mut self, lane: &Arc<Lane>, slot: usize, number: u16, term: Term) {
        lane.page.loans[slot].open(number);
        let (lane, offered_at) = (lane.clone(), Some(Instant::now()));
        self.state = State::Lent(Loan {
            lane,
            slot,
            term,
            offered_at,
            received: 0,
        });
    }

    #[inline]
    pub(super) fn loan_to(&mut self, lane: &Lane) -> Option<&mut Loan> {
        match &mut self.state {
            State::Lent(loan) if loan.lane.id == lane.id => Some(loan),
            _ => None,
        }
    }

    /// Ends the loan, if there is one. False if the sender has something outstanding.
    pub(super) fn recall(&mut self) -> bool {
        if let State::Lent(loan) = &self.state {
            if !loan.lane.page.loans[loan.slot].recall(loan.received) {
                return false;
            }
            self.state = State::Unlent;
        }
        true
    }

    /// Whether the arena is only waiting to be dropped.
    pub(super) fn is_leaving(&self) -> bool {
        matches!(self.state, State::Retired | State::Abandoned) && self.held.is_empty()
    }

    pub(super) fn held_ranges(&self) -> Vec<(usize, usize)> {
        self.held.iter().map(|(_, &range)| range).collect()
    }
}
