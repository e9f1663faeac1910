//! Windows has no fork, so every handle is in the process that made it.

use super::{Handle, Segment};
use crate::error::Result;
use crate::os::names;
use std::sync::OnceLock;

/// The process that made a handle.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Origin;

impl Origin {
    pub(crate) fn here() -> Self {
        Self
    }

    pub(crate) fn is_here(self) -> bool {
        true
    }

    pub(crate) fn check(self) -> Result<()> {
        Ok(())
    }
}

/// A number that tells this process from every other.
pub(crate) fn process_token() -> Result<u64> {
    static TOKEN: OnceLock<Result<u64>> = OnceLock::new();
    TOKEN.get_or_init(names::random).clone()
}

/// Says that user code can see a block.
pub(crate) struct UserHold;

impl UserHold {
    pub(crate) fn begin() -> Self {
        Self
    }

    pub(crate) fn end(self) -> Option<ForkMark> {
        None
    }
}

/// The children that were forked during one hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ForkMark {}

impl ForkMark {
    pub(crate) fn has_living_child(self) -> bool {
        match self {}
    }
}

/// A peer's mapping of a segment, which no child inherits.
pub(crate) struct MappingWatch;

impl MappingWatch {
    pub(crate) fn pass(segment: Segment, send: impl FnOnce(&Handle) -> Result<()>) -> Result<Self> {
        send(segment.handle()).map(|()| Self)
    }

    pub(crate) fn is_mapped(&self) -> bool {
        false
    }
}
