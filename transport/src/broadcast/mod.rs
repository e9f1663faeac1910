//! Blocks that several processes hold: publishing, replies and the queue.
//!
//! ```text
//! sender --lane--> owner of the pool --reader lane--> subscriber   maps the same arena
//!                  keeps a hold for each reader <--release--       or its death releases them all
//! ```
//!
//! All three are one mechanism. They differ only in which readers are offered a batch.

mod lane;
mod owner;
mod publisher;
mod queue;
mod replier;
mod subscriber;

pub use publisher::{Publisher, PublisherOptions};
pub use queue::{Putter, Queue, queue_getter};
pub use replier::Replier;
pub use subscriber::{Subscriber, SubscriberOptions};
