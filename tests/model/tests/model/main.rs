//! The shipping ring, sleep flag and loan word on loom's atomics, in every interleaving and with
//! every reordering that loom knows.
//!
//! They are built once as they are, and once for each ordering with that ordering weakened. Each
//! weakening must break the models that rely on it, or those would prove nothing.

#![expect(clippy::duplicate_mod, reason = "each build has its own atomics")]

macro_rules! build {
    ($name:ident: $acquire:ident, $release:ident, $acq_rel:ident, $seq_cst:ident) => {
        #[path = "."]
        mod $name {
            #[expect(
                non_snake_case,
                non_upper_case_globals,
                reason = "it stands in for an enum"
            )]
            mod atomic {
                pub use loom::sync::atomic::{AtomicU32, AtomicU64, fence};

                pub mod Ordering {
                    use std::sync::atomic::Ordering;

                    pub const Relaxed: Ordering = Ordering::Relaxed;
                    pub const Acquire: Ordering = Ordering::$acquire;
                    pub const Release: Ordering = Ordering::$release;
                    pub const AcqRel: Ordering = Ordering::$acq_rel;
                    pub const SeqCst: Ordering = Ordering::$seq_cst;
                }
            }

            #[path = "../../../../transport/src/channel/lane/loan_word.rs"]
            mod loan_word;
            #[allow(dead_code, reason = "the models prefetch nothing")]
            #[path = "../../../../transport/src/channel/lane/ring.rs"]
            mod ring;
            #[path = "../../../../transport/src/channel/lane/sleep.rs"]
            mod sleep;

            #[allow(
                dead_code,
                reason = "a weakened build runs only the models that it breaks"
            )]
            pub mod models;
        }
    };
}

build!(shipping: Acquire, Release, AcqRel, SeqCst);
build!(weak_acquire: Relaxed, Release, AcqRel, SeqCst);
build!(weak_release: Acquire, Relaxed, AcqRel, SeqCst);
build!(weak_exchange: Acquire, Release, Relaxed, SeqCst);
build!(weak_fence: Acquire, Release, AcqRel, AcqRel);

macro_rules! check {
    ($($model:ident: $($weakened:ident),*;)+) => {$(
        mod $model {
            #[test]
            fn holds() {
                loom::model(crate::shipping::models::$model);
            }

            $(
                #[test]
                #[should_panic]
                fn $weakened() {
                    loom::model(crate::$weakened::models::$model);
                }
            )*
        }
    )+};
}

check! {
    frames_arrive_whole_and_in_order_across_the_wrap: weak_acquire, weak_release;
    a_block_is_written_again_only_after_its_release: weak_acquire, weak_release;
    a_sleeping_receiver_is_woken_by_a_post: weak_fence;
    a_sleeping_sender_is_woken_for_its_own_reason: weak_fence;
    a_recalled_arena_has_no_writer: weak_release, weak_exchange;
    a_recall_waits_for_the_batch_in_flight: weak_release;
    a_revoked_loan_allows_no_claim_and_keeps_its_count: weak_release;
}
