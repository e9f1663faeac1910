//! How large a new arena is, and how large the pool.

use super::Case;
use super::snapshot::{Arena, History, Snapshot};
use crate::arena::DEVICE_GRANULE;
use crate::channel::lane::protocol::{Ask, BIG_BLOCK, Class, NONCE_ROOM, suits};

/// The history of the ask's account, once the ask has been met.
pub fn history_after(pool: &Snapshot, ask: &Ask) -> History {
    let account = pool.account(ask.class);
    let arenas = pool.arenas.iter().filter(|arena| arena.class == ask.class);
    let in_use: usize = arenas.clone().map(|it| it.held + it.outstanding()).sum();
    // A consumer that is between two batches is about to hold one, of a usual size.
    let usual = arenas.clone().map(|it| it.unit).sum::<usize>() / arenas.count().max(1);
    let soon_held = ask.bytes.min(usual).saturating_sub(account.held);
    History {
        peak_demand: account
            .history
            .peak_demand
            .max(in_use + ask.bytes + soon_held),
        largest_batch: account.history.largest_batch.max(ask.holding + ask.bytes),
    }
}

impl Case<'_> {
    /// Whether growing would leave the pool a quarter above what its blocks have ever needed at once.
    pub(super) fn would_be_oversized(&self) -> bool {
        let total: usize = self.of_class().map(|arena| arena.len).sum();
        let peak = history_after(self.pool, &self.waiting.ask).peak_demand;
        total + self.least_len() > peak + peak / 4
    }

    /// Whether an arena was made for single blocks a little smaller than the one asked for.
    pub(super) fn has_outgrown(&self, arena: &Arena) -> bool {
        let ask = &self.waiting.ask;
        arena.class == ask.class && arena.len < ask.bytes && arena.unit > ask.bytes - ask.bytes / 4
    }

    /// The smallest arena that holds the block.
    pub(super) fn least_len(&self) -> usize {
        self.round(self.waiting.ask.bytes)
    }

    /// A sixth of the pool: 60 arenas then reach gigabytes, and less than a quarter lies unused.
    /// It is no more than `most`, unless the block is.
    pub(super) fn new_len(&self, most: usize) -> usize {
        let (ask, lanes) = (&self.waiting.ask, self.pool.lanes.len());
        let floor = if ask.class == Class::Small {
            256 << 10
        } else {
            1 << 20
        };
        let suited = self.of_class().filter(|arena| suits(arena.unit, ask.bytes));
        // Each lane needs an arena of its own, however empty the others are. With a sixth for each
        // of many lanes, the pool would grow exponentially with their number.
        let share = suited.map(|arena| arena.len).sum::<usize>() / lanes.div_ceil(8);
        let target = (share / 6).max(share.min(2 << 20)).max(floor);
        // Under a limit, the open share has room for two arenas of each lane.
        let target = target.min(self.pool.account(ask.class).limit / (8 * lanes.max(2)));
        // Where sizes rise, slightly larger blocks are likely to follow.
        let is_rising =
            ask.bytes >= BIG_BLOCK / 8 && self.of_class().any(|it| self.has_outgrown(it));
        let block = ask.bytes + if is_rising { ask.bytes / 8 } else { 0 };
        let len = self.round((target.min(most / 2) / block).max(1) * block);
        match len <= most && self.waiting.device_full_at.is_none() {
            true => len,
            false => self.least_len(),
        }
    }

    fn of_class(&self) -> impl Iterator<Item = &Arena> {
        let class = self.waiting.ask.class;
        self.pool
            .arenas
            .iter()
            .filter(move |arena| arena.class == class)
    }

    fn round(&self, bytes: usize) -> usize {
        match self.waiting.ask.class {
            Class::Device(_) => (bytes + NONCE_ROOM).next_multiple_of(DEVICE_GRANULE),
            _ => bytes.next_multiple_of(self.pool.page_size),
        }
    }
}
