//! The queue: each item goes to whichever reader asks first.
//!
//! Putters are the senders of a channel, so an item that was put outlives its putter. A thread of the
//! process that made the queue receives the items, and offers them to getters on reader lanes.

mod putter;
mod room;
mod server;

pub use putter::Putter;

use super::lane::Role;
use super::{Subscriber, SubscriberOptions};
use crate::channel::{Interrupter, ReceiverOptions};
use crate::device::Route;
use crate::error::Result;
use crate::os::{self, Origin};
use server::Server;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::JoinHandle;
use std::time::{Duration, SystemTime};

/// The time that the queue's thread gets to answer a caller who would rather not wait at all.
pub(super) const ANSWER_TIME: Duration = Duration::from_secs(2);

/// How many batches each putter may have sent that the queue's thread has not received.
const IN_FLIGHT: usize = 512;

/// The ticket of an item that is put now. It orders the items of different putters.
fn timestamp() -> u64 {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    (time.as_nanos() as u64).max(ticket::SIZE + 1)
}

/// The tickets of a putter's requests, whose value is their number. Any other batch is an item.
mod ticket {
    /// Asks for room for one item.
    pub const ROOM: u64 = 1;
    /// Gives up that ask, or the room that it got.
    pub const WITHDRAW: u64 = 2;
    pub const SIZE: u64 = 3;
}

/// A message to a putter.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Answer {
    request: i64,
    /// 1 if the putter may send an item. After a 0 for room, a 1 follows when there is room.
    has_room: u64,
    size: u64,
    limit: u64,
}

fn getters_name(queue: &str) -> String {
    format!("{queue}.getters")
}

/// Keeps a queue going. Dropping it ends the queue, with the items that nobody has got.
#[derive(Debug)]
pub struct Queue {
    origin: Origin,
    is_closing: Arc<AtomicBool>,
    interrupter: Interrupter,
    thread: Option<JoinHandle<()>>,
}

impl Queue {
    /// Makes a queue of at most `limit` items, where 0 means any number.
    pub fn create(name: &str, limit: usize) -> Result<Self> {
        let options = ReceiverOptions::new()
            .in_flight(IN_FLIGHT)
            .route(Route::Shared);
        let receiver = options.bind(name)?;
        let (interrupter, is_closing) = (receiver.interrupter(), Arc::<AtomicBool>::default());
        let (server, must_stop) = (Server::new(receiver, limit)?, is_closing.clone());
        let thread = os::spawn_quiet("pinlane-queue", move || server.run(&must_stop))?;
        Ok(Self {
            origin: Origin::here(),
            is_closing,
            interrupter,
            thread: Some(thread),
        })
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.origin.is_here() {
            return std::mem::forget(thread);
        }
        self.is_closing.store(true, SeqCst);
        self.interrupter.interrupt();
        let _ = thread.map(JoinHandle::join);
    }
}

/// Joins a queue as a getter. Each receive takes one item, and one that fails takes none.
pub fn queue_getter(name: &str, interrupt_on_signal: bool) -> Result<Subscriber> {
    let options = SubscriberOptions::new().wait_for_bind(false);
    let options = options.delivery(ReceiverOptions::new().route(Route::Shared));
    (options.interrupt_on_signal(interrupt_on_signal)).connect_as(&getters_name(name), Role::Getter)
}
