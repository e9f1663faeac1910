//! The steps of the protocol at which the stress tests kill or stop a process.
//!
//! Without `--cfg pinlane_faults`, reaching one compiles to nothing.

macro_rules! steps {
    ($($side:ident: [$($(#[$doc:meta])* $step:ident,)+])+) => {
        /// What a process has just done.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Step {
            $($($(#[$doc])* $step,)+)+
        }

        #[cfg(pinlane_faults)]
        impl Step {
            $(
                /// The steps of this end of a lane.
                pub const $side: &[Self] = &[$(Self::$step),+];
            )+
        }
    };
}

steps! {
    SENDER: [
        /// Opened the link, and sent nothing.
        Connected,
        /// Sent the hello.
        Greeted,
        /// Asked for an arena.
        Asked,
        /// Claimed a lent arena, and not opened it.
        LoanClaimed,
        /// Opened a host arena, whose pages may not exist yet.
        ArenaOpened,
        /// Mapped an arena, and not acknowledged it.
        ArenaMapped,
        /// Sent the acknowledgement, and kept the claim.
        Acknowledged,
        /// Found room for a block, and not claimed it.
        BlockFound,
        /// Written a batch and its manifest, and not published it.
        BatchWritten,
        /// Published a batch, and neither counted it nor woken the receiver.
        BatchPublished,
        /// Taken a release off the return ring.
        ReleaseRead,
        /// Raised its sleep flag.
        SenderSleeping,
        /// Handed its arenas back, and not closed the link.
        HandedBack,
    ]
    RECEIVER: [
        /// Accepted a link.
        Accepted,
        /// Made a lane, and not welcomed its sender.
        LaneMade,
        /// Created a host arena, and not lent it.
        ArenaCreated,
        /// Opened a loan, and not announced it.
        LoanOpened,
        /// Taken a manifest off the ring.
        ManifestRead,
        /// Counted a delivery, and not woken the sender.
        Delivered,
        /// Struck a block off its ledger, and not told the sender.
        Releasing,
        /// Written to the return ring, and not woken the sender.
        Returned,
        /// Taken an arena out of the pool, and not told its senders.
        Retiring,
        /// Closed its lanes, and not its pool.
        Closing,
    ]
    OWNER: [
        /// Made a reader's lane, and not welcomed the reader.
        ReaderMade,
        /// Passed an arena to a reader, and not counted it.
        ArenaPassed,
        /// Taken holds for a reader, and not offered the batch.
        Offering,
        /// Offered a batch, and not woken the reader.
        Offered,
        /// Read a reader's release, and not dropped the hold.
        HoldDropping,
        /// Told its readers of its end, and freed its name.
        OwnerClosing,
    ]
    READER: [
        /// Asked a queue for an item, and not woken it.
        ItemAsked,
        /// Copied an offer, and not taken it.
        OfferRead,
        /// Taken an offer, and not woken the owner.
        OfferTaken,
        /// Posted a release, and not woken the owner.
        Released,
        /// Said that it takes no more, and not woken the owner.
        Left,
    ]
    STORE: [
        /// Created a store's segment, and not attached it.
        #[allow(dead_code, reason = "only Linux has this step")]
        StoreCreated,
        /// Proposed a segment for a name, and not chosen it.
        #[allow(dead_code, reason = "only Linux has this step")]
        StoreProposed,
        /// Committed more pages, and not counted them.
        StoreReserved,
        /// Claimed space for an entry, and not written it.
        StoreClaimed,
        /// Written an entry, and not published it.
        StoreWritten,
        /// Published an entry, and not counted it.
        StorePublished,
    ]
}

#[cfg(pinlane_faults)]
static HOOK: std::sync::OnceLock<fn(Step)> = std::sync::OnceLock::new();

/// Has this process call `hook` at each step. Only the first hook counts.
#[cfg(pinlane_faults)]
pub fn on_step(hook: fn(Step)) {
    HOOK.get_or_init(|| hook);
}

impl Step {
    #[inline(always)]
    pub(crate) fn reached(self) {
        #[cfg(pinlane_faults)]
        if let Some(hook) = HOOK.get() {
            hook(self);
        }
    }
}
