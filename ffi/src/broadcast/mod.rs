//! Publishers, repliers and subscribers.

mod publisher;

mod replier;

mod subscriber;
