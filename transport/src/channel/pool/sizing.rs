//! How large a new arena is.

use super::exported::NONCE_ROOM;
use crate::arena::DEVICE_GRANULE;
use crate::channel::lane::protocol::{BIG_BLOCK, Class};

/// What the size depends on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Demand {
    pub class: Class,
    /// The block that is asked for.
    pub bytes: usize,
    /// The bytes in arenas of this class that would take such a block.
    pub pooled: usize,
    /// The lanes that share the pool.
    pub lanes: usize,
    /// Whether slightly smaller blocks came before, so that slightly larger ones may follow.
    pub is_rising: bool,
    pub limit: usize,
    pub page: usize,
}

impl Demand {
    fn round(&self, bytes: usize) -> usize {
        match self.class {
            Class::Device(_) => (bytes + NONCE_ROOM).next_multiple_of(DEVICE_GRANULE),
            _ => bytes.next_multiple_of(self.page),
        }
    }

    /// The smallest arena that holds the block.
    pub(super) fn least(&self) -> usize {
        self.round(self.bytes)
    }

    /// A sixth of the pool: 60 arenas then reach gigabytes, and less than a quarter lies unused.
    pub(super) fn preferred(&self) -> usize {
        let floor = if self.class == Class::Small {
            256 << 10
        } else {
            1 << 20
        };
        // Each lane needs an arena of its own, however empty the others are. With a sixth for each
        // of many lanes, the pool would grow exponentially with their number.
        let share = self.pooled / self.lanes.div_ceil(8).max(1);
        let target = (share / 6).max(share.min(2 << 20)).max(floor);
        // Under a limit, no lane gets so much that the others must wait.
        let target = target.min(self.limit / 16);
        let block = match self.is_rising && self.bytes >= BIG_BLOCK / 8 {
            true => self.bytes + self.bytes / 8,
            false => self.bytes,
        };
        self.round((target / block).max(1) * block)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn demand(class: Class, bytes: usize, pooled: usize) -> Demand {
        Demand {
            class,
            bytes,
            pooled,
            lanes: 1,
            is_rising: false,
            limit: usize::MAX,
            page: 4096,
        }
    }

    #[test]
    fn a_large_block_gets_an_arena_of_its_own_size() {
        let bytes = 259 << 19;
        assert_eq!(demand(Class::Large, bytes, 0).preferred(), bytes);
        assert_eq!(demand(Class::Large, bytes, 5 * bytes).preferred(), bytes);
    }

    #[test]
    fn few_arenas_reach_any_size_and_waste_under_a_quarter() {
        for bytes in [64, 40 << 10, 3 << 20, 38_535_168] {
            let (mut pooled, mut arenas) = (0, 0);
            while pooled < 16 << 30 {
                let size = demand(Class::for_host(bytes), bytes, pooled).preferred();
                assert!(size >= bytes && (pooled < 8 * bytes.max(2 << 20) || size <= pooled / 4));
                (pooled, arenas) = (pooled + size, arenas + 1);
            }
            assert!(arenas < 64, "{arenas} arenas for blocks of {bytes}");
        }
    }
}
