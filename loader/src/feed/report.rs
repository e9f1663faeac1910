//! The words for workers and orders in error messages.

use std::fmt;

use crate::worker::{Description, decode_indices};

/// Enough to find a bad sample in any usual batch.
const MAX_LISTED: usize = 1024;

/// A worker by number and process id.
pub(super) struct Who(pub usize, pub Option<u32>);

impl fmt::Display for Who {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "worker {}", self.0)?;
        self.1.map_or(Ok(()), |pid| write!(f, " (pid {pid})"))
    }
}

/// What a worker is doing when it has this order.
pub(super) struct Doing<'a> {
    /// `None` until the workers have described it.
    pub dataset: Option<Description>,
    pub number: u64,
    pub order: &'a [u8],
}

impl fmt::Display for Doing<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.dataset {
            None => f.write_str("starting"),
            Some(dataset) if dataset.is_stream() => f.write_str("reading its stream"),
            Some(_) => {
                let indices = decode_indices(self.order);
                let unlisted = indices.len().saturating_sub(MAX_LISTED);
                let listed: Vec<usize> = indices.take(MAX_LISTED).collect();
                write!(f, "making batch {} of indices {listed:?}", self.number)?;
                match unlisted {
                    0 => Ok(()),
                    _ => write!(f, " and {unlisted} more"),
                }
            }
        }
    }
}
