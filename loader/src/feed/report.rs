//! The words for workers and orders in error messages.

use std::fmt;

use pinlane::Error;

use crate::worker::{Description, decode_indices};

/// Enough to find a bad sample in any usual batch.
const MAX_LISTED: usize = 1024;

/// What a worker is doing when it has this order.
pub(super) struct Doing<'a> {
    /// `None` until the workers have described it.
    pub dataset: Option<Description>,
    pub number: u64,
    pub order: &'a [u8],
}

impl Doing<'_> {
    /// The order's indices, if it has any. They end a message, so that they do not bury its cause.
    pub fn indices(&self) -> String {
        let indices = decode_indices(self.order);
        let unlisted = indices.len().saturating_sub(MAX_LISTED);
        let listed: Vec<usize> = indices.take(MAX_LISTED).collect();
        match unlisted {
            _ if listed.is_empty() => String::new(),
            0 => format!("; indices {listed:?}"),
            _ => format!("; indices {listed:?} and {unlisted} more"),
        }
    }

    /// Says that `who` failed at this with `error`.
    pub fn failure(&self, who: impl fmt::Display, error: &Error) -> Error {
        let message = format!("{who} failed while {self}: {error}{}", self.indices());
        Error::new(error.kind(), message)
    }
}

impl fmt::Display for Doing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dataset {
            None => f.write_str("starting"),
            Some(dataset) if dataset.is_stream() => f.write_str("reading its stream"),
            Some(_) => write!(f, "making batch {}", self.number),
        }
    }
}
