//! The two ends of a channel.

mod interrupter;

mod options;

mod stats;

mod receiver;

mod lanes;

mod sender;

pub(crate) use interrupter::pinlane_interrupter;
pub(crate) use options::{backing_of, check_reserved, pinlane_backing, pinlane_receiver_options};
pub(crate) use receiver::fence_stream;
pub(crate) use receiver::pinlane_receiver;
pub(crate) use sender::pinlane_sender;
pub(crate) use stats::pinlane_stats;
