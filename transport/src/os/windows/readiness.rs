//! A sender's handle for event loops.

use super::{Bell, Exposed, Link};
use crate::error::Result;
use std::sync::Arc;

/// Signalled while a link is readable, and from [`raise`](Self::raise) until the owner has read the
/// link. Windows cannot join two handles into one, so this is the link's own event.
pub(crate) struct Readiness;

impl Readiness {
    pub(crate) fn new(_link: &Link, _bell: &Arc<Bell>) -> Result<Self> {
        Ok(Self)
    }

    pub(crate) fn raise(&self, link: &Link) {
        link.make_readable();
    }

    pub(crate) fn expose<'a>(&'a self, link: &'a Link) -> Exposed<'a> {
        link.expose()
    }
}
