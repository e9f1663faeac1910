//! A sender's descriptor for event loops.

use super::{Bell, BellSet, Exposed, Link};
use crate::error::Result;
use std::sync::Arc;

/// Readable while a link is, and from [`raise`](Self::raise) until the owner has cleared the bell
/// and read the link.
pub(crate) struct Readiness {
    set: BellSet,
    bell: Arc<Bell>,
}

impl Readiness {
    pub(crate) fn new(link: &Link, bell: &Arc<Bell>) -> Result<Self> {
        // Nobody waits on the set itself, so it reports each member for as long as that is readable.
        let set = BellSet::new()?;
        set.add(bell)?;
        set.add_source(link.source())?;
        let bell = bell.clone();
        Ok(Self { set, bell })
    }

    pub(crate) fn raise(&self, _link: &Link) {
        self.bell.ring();
    }

    pub(crate) fn expose<'a>(&'a self, _link: &'a Link) -> Exposed<'a> {
        self.set.expose()
    }
}
