//! Tells whether a peer's mapping of a segment lives on in the children that it has forked.

use super::flock::try_lock;
use super::{Handle, Segment};
use crate::error::Result;

/// The peer maps the segment through a locked descriptor of its own. On Linux that lock lasts as long
/// as the mapping, in any process. Elsewhere the mapping counts as gone.
pub(crate) struct MappingWatch(Option<Segment>);

impl MappingWatch {
    /// Has `send` pass the segment to the peer.
    pub(crate) fn pass(segment: Segment, send: impl FnOnce(&Handle) -> Result<()>) -> Result<Self> {
        #[cfg(target_os = "linux")]
        {
            use std::os::fd::{AsFd, AsRawFd};
            // A duplicate of the descriptor would share its lock, so the file is opened again.
            let path = format!("/proc/self/fd/{}", segment.handle().as_fd().as_raw_fd());
            let open = || std::fs::File::options().read(true).write(true).open(path);
            if let Ok(theirs) = Handle::open(|| open().map(Into::into))
                && try_lock(&theirs)
            {
                return send(&theirs).map(|()| Self(Some(segment)));
            }
        }
        send(segment.handle()).map(|()| Self(None))
    }

    pub(crate) fn is_mapped(&self) -> bool {
        (self.0.as_ref()).is_some_and(|segment| !try_lock(segment.handle()))
    }
}
