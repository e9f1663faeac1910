//! A batch while it is being written, for a sender or for a dataset.

use std::ffi::c_char;
use std::mem;

use pinlane::internal::{publisher_memory, replier_memory, sender_of};
use pinlane::{
    BatchMut, Device, Error, LaneId, Layout, Publisher, Replier, Result, Sender, Stream, TensorMut,
    Value, Wait,
};

use super::draft::Draft;
use crate::boundary::{fault, guard, need, optional_text};
use crate::status::{PINLANE_NEVER, pinlane_status, wait};

/// A batch to fill. A sender, a publisher or a replier lends one, and so does a loader to its
/// dataset. A call that fails leaves it as it was.
///
/// It starts as an empty map. Each item goes into the innermost container that has begun and not
/// ended. In a map it needs a `name` of its own; anywhere else `name` is NULL. If the very first
/// item has no name, it is the whole batch.
pub struct pinlane_batch_mut<'a, 'b> {
    /// Before `lender`, so that its tensors are freed while the sender can still hand arenas back.
    draft: Draft,
    is_open: bool,
    timeout_ns: i64,
    lender: Lender<'a, 'b>,
}

enum Lender<'a, 'b> {
    Sender(Sender),
    Publisher(Publisher),
    /// With the lane that the batch is for.
    Replier(Replier, LaneId),
    Loader(&'a mut BatchMut<'b>),
}

#[cold]
fn closed(lender: &Lender) -> Error {
    let next = match lender {
        Lender::Sender(_) => ": start the next with pinlane_sender_batch",
        Lender::Publisher(_) => ": start the next with pinlane_publisher_batch",
        Lender::Replier(..) => ": start the next with pinlane_replier_batch",
        Lender::Loader(_) => "",
    };
    fault!(InvalidInput, "the batch has been sent or discarded{next}")
}

impl<'a, 'b> pinlane_batch_mut<'a, 'b> {
    fn new(lender: Lender<'a, 'b>, is_open: bool) -> Self {
        Self {
            draft: Draft::new(),
            is_open,
            timeout_ns: PINLANE_NEVER,
            lender,
        }
    }

    /// The one batch that a sender uses again and again.
    pub(crate) fn of(sender: Sender) -> Self {
        Self::new(Lender::Sender(sender), false)
    }

    pub(crate) fn of_publisher(publisher: Publisher) -> Self {
        Self::new(Lender::Publisher(publisher), false)
    }

    pub(crate) fn of_replier(replier: Replier) -> Self {
        Self::new(Lender::Replier(replier, LaneId::from_raw(0)), false)
    }

    /// Lets `fill` write the whole of a loader's batch.
    pub(crate) fn fill(
        batch: &'a mut BatchMut<'b>,
        fill: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<()> {
        let mut lent = Self::new(Lender::Loader(batch), true);
        fill(&mut lent)?;
        if let Lender::Loader(batch) = lent.lender {
            batch.set(mem::take(lent.draft.finished()?));
        }
        Ok(())
    }

    pub(crate) fn publisher(&mut self) -> Result<&mut Publisher> {
        match &mut self.lender {
            Lender::Publisher(publisher) => Ok(publisher),
            _ => Err(fault!(InvalidInput, "the handle is no publisher")),
        }
    }

    pub(crate) fn replier(&mut self) -> Result<(&mut Replier, &mut LaneId)> {
        match &mut self.lender {
            Lender::Replier(replier, lane) => Ok((replier, lane)),
            _ => Err(fault!(InvalidInput, "the handle is no replier")),
        }
    }

    /// The sender whose memory the batch uses.
    #[inline]
    pub(crate) fn sender(&mut self) -> Result<&mut Sender> {
        match &mut self.lender {
            Lender::Sender(sender) => Ok(sender),
            Lender::Publisher(publisher) => Ok(publisher_memory(publisher)),
            Lender::Replier(replier, _) => Ok(replier_memory(replier)),
            Lender::Loader(_) => Err(fault!(InvalidInput, "a loader sends its own batches")),
        }
    }

    pub(crate) fn abandon(self) {
        drop(self.draft);
        if let Lender::Sender(sender) = self.lender {
            sender.abandon();
        }
    }

    /// Waits for room in flight, and starts afresh.
    #[inline]
    pub(crate) fn open(&mut self, timeout_ns: i64) -> Result<()> {
        let wait = wait(timeout_ns);
        match &mut self.lender {
            Lender::Publisher(publisher) => publisher.wait_for_room(wait)?,
            Lender::Replier(replier, lane) => replier.wait_for_room(*lane, wait)?,
            _ => drop(self.sender()?.batch_within(wait)?),
        }
        if self.is_open {
            self.draft.clear();
        }
        (self.is_open, self.timeout_ns) = (true, timeout_ns);
        Ok(())
    }

    #[inline]
    pub(super) fn draft(&mut self) -> Result<&mut Draft> {
        (self.is_open.then_some(&mut self.draft)).ok_or_else(|| closed(&self.lender))
    }

    #[inline(always)]
    pub(super) fn reserve(&mut self, layout: Layout) -> Result<TensorMut> {
        let timeout_ns = self.timeout_ns;
        match &mut self.lender {
            Lender::Loader(batch) => batch.reserve(layout),
            _ => self.sender()?.reserve(layout, wait(timeout_ns)),
        }
    }

    pub(super) fn reserve_on(
        &mut self,
        on: &Device,
        layout: Layout,
        stream: Stream,
    ) -> Result<TensorMut> {
        let wait = wait(self.timeout_ns);
        match &mut self.lender {
            Lender::Loader(batch) => batch.reserve_on(on, layout, stream),
            _ => self.sender()?.reserve_on(on, layout, stream, wait),
        }
    }

    /// The sender behind the batch, and how long it may wait.
    pub(super) fn channel(&mut self) -> Result<(&mut Sender, Wait)> {
        let why = "a device tensor needs a channel: give the loader a device or a worker";
        let wait = wait(self.timeout_ns);
        match &mut self.lender {
            Lender::Sender(sender) => Ok((sender, wait)),
            Lender::Publisher(publisher) => Ok((publisher_memory(publisher), wait)),
            Lender::Replier(replier, _) => Ok((replier_memory(replier), wait)),
            Lender::Loader(batch) => match sender_of(batch) {
                Some(sender) => Ok((sender, Wait::Forever)),
                None => Err(fault!(Unsupported, "{why}")),
            },
        }
    }
}

/// The body of a function that adds one item, which `make` builds.
///
/// # Safety
/// `name` is null or a C string.
#[inline(always)]
pub(super) unsafe fn add<'a, 'b>(
    batch: Option<&mut pinlane_batch_mut<'a, 'b>>,
    name: *const c_char,
    make: impl FnOnce(&mut pinlane_batch_mut<'a, 'b>) -> Result<Value<TensorMut>>,
) -> Result<()> {
    need!(batch);
    batch.draft()?;
    // SAFETY: the caller's promise.
    let name = unsafe { optional_text("name", name) }?;
    let item = make(batch)?;
    batch.draft.add(name, item)
}

/// Sends a batch that is not a dataset's, after waiting for the streams of its device tensors. From
/// here on it arrives even if this process is killed. After a failure it can be sent again.
///
/// Ownership: the addresses of its tensors are void from this call on, even if it fails.
/// Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_batch_mut_send(batch: Option<&mut pinlane_batch_mut>) -> pinlane_status {
    guard(|| {
        need!(batch);
        batch.draft()?;
        let (draft, wait) = (&mut batch.draft, wait(batch.timeout_ns));
        match &mut batch.lender {
            Lender::Sender(to) => draft.hand_to(|tree| to.send_within(tree, wait))?,
            Lender::Publisher(to) => draft.hand_to(|tree| to.send_within(tree, wait))?,
            Lender::Replier(to, lane) => draft.hand_to(|tree| to.send_within(*lane, tree, wait))?,
            Lender::Loader(_) => return batch.sender().map(drop),
        }
        batch.is_open = false;
        Ok(())
    })
}

/// Frees all that has been added. A sender's batch is then over, and a dataset's is empty again.
///
/// Ownership: the addresses of its tensors are void. Threads: exclusive, on its sender.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_batch_mut_discard(
    batch: Option<&mut pinlane_batch_mut>,
) -> pinlane_status {
    guard(|| {
        need!(batch);
        batch.draft.clear();
        batch.is_open = matches!(batch.lender, Lender::Loader(_));
        Ok(())
    })
}
