//! What pinlane's own crates need beyond the public API. Any release may change it, which is why
//! those crates depend on one exact version of this one.
//!
//! A type or function is re-exported here and nowhere else. A method of a public type stays
//! `pub(crate)`, and gets a function here that calls it.

// Processes, and batches in ordinary memory.

pub use crate::arena::Heap;
pub use crate::os::process;

/// A batch in ordinary memory, for a loader that has no workers.
pub fn heap_batch(heap: &mut Heap) -> crate::BatchMut<'_> {
    crate::BatchMut::private(heap)
}

/// Finishes a [`heap_batch`].
pub fn finish_heap_batch(batch: crate::BatchMut<'_>) -> crate::Result<crate::Batch> {
    batch.into_batch()
}

/// The sender whose memory a batch uses. A [`heap_batch`] has none.
#[inline]
pub fn sender_of<'b>(batch: &'b mut crate::BatchMut<'_>) -> Option<&'b mut crate::Sender> {
    batch.sender()
}

// Values and dtypes.

// Tensors and devices.

pub use crate::device::{Fencer, RelaxedCapture};

// Channels and errors.

pub use crate::channel::ReceiverWatch;

/// Lets another thread wait for the end of a sender's lane.
pub fn watch_receiver(sender: &crate::Sender) -> crate::Result<ReceiverWatch> {
    sender.watch()
}

/// As `Sender::send_within`, with a number that the batch carries. Lower ones are uploaded first.
#[inline]
pub fn send_ticket(
    sender: &mut crate::Sender,
    value: &mut crate::Value<crate::TensorMut>,
    ticket: u64,
    wait: impl Into<crate::Wait>,
) -> crate::Result<()> {
    sender.send_ticket(value, ticket, wait)
}

/// The number that [`send_ticket`] gave a batch, or zero.
#[inline]
pub fn ticket(batch: &crate::Batch) -> u64 {
    batch.ticket()
}

/// Keeps the receiver's descriptor quiet about batches that its latest receive did not ask for.
pub fn poll_selectively(receiver: &mut crate::Receiver) {
    receiver.polls_selectively = true;
}

/// Makes the descriptor of the interrupter's receiver readable, and ends no wait.
pub fn wake(interrupter: &crate::Interrupter) {
    interrupter.wake();
}

// Broadcasts and the queue.

pub use crate::broadcast::{Putter, Queue, queue_getter};

/// The same tensor with another hint in its layout.
pub fn with_hint(tensor: crate::Tensor, hint: u8) -> crate::Tensor {
    tensor.with_hint(hint)
}

/// Where a publisher's tensors are reserved. Send nothing on it.
pub fn publisher_memory(publisher: &mut crate::Publisher) -> &mut crate::Sender {
    publisher.memory()
}

/// Where a replier's tensors are reserved. Send nothing on it.
pub fn replier_memory(replier: &mut crate::Replier) -> &mut crate::Sender {
    replier.memory()
}

// The store.

pub use crate::store::{Audit, ListBuilder, SharedList};

/// A batch that came through no channel.
pub fn batch_of(value: crate::Value<crate::Tensor>) -> crate::Batch {
    crate::Batch::local(value)
}
