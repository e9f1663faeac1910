//! iceoryx2's side of the message benchmarks: publish-subscribe with loaned slices and
//! back-pressure, and its events for sleeping.

use crate::Result;
use crate::child::Children;
use crate::messages::{self, Endpoint, QUEUE, SMALL_LEN};
use crate::publish::{Case, Figures, check};
use iceoryx2::port::{listener::Listener, notifier::Notifier};
use iceoryx2::port::{publisher::Publisher, subscriber::Subscriber};
use iceoryx2::prelude::*;
use iceoryx2::service::port_factory::publish_subscribe;

type Ipc = ipc::Service;
type Topic = publish_subscribe::PortFactory<Ipc, [u8], ()>;

fn node() -> Result<Node<Ipc>> {
    set_log_level(LogLevel::Error);
    Ok(NodeBuilder::new()
        .signal_handling_mode(SignalHandlingMode::Disabled)
        .create()?)
}

fn topic(
    node: &Node<Ipc>,
    name: &str,
    subscribers: usize,
    publishers: usize,
    queue: usize,
) -> Result<Topic> {
    let builder = node
        .service_builder(&name.try_into()?)
        .publish_subscribe::<[u8]>();
    let builder = builder
        .max_publishers(publishers)
        .max_subscribers(subscribers)
        .history_size(0);
    Ok(builder
        .subscriber_max_buffer_size(queue)
        .enable_safe_overflow(false)
        .open_or_create()?)
}

/// Waits for the subscriber, since what is published before it is there is dropped.
fn publisher(topic: &Topic, len: usize) -> Result<Publisher<Ipc, [u8], ()>> {
    while topic.dynamic_config().number_of_subscribers() == 0 {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    let builder = topic.publisher_builder().initial_max_slice_len(len);
    Ok(builder
        .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
        .create()?)
}

#[inline]
fn send_number(publisher: &Publisher<Ipc, [u8], ()>, len: usize, number: u64) -> Result {
    loop {
        let mut sample = publisher.loan_slice_uninit(len)?;
        sample.payload_mut()[..8].write_copy_of_slice(&number.to_ne_bytes());
        // SAFETY: the receiver reads only those eight bytes.
        let receivers = unsafe { sample.assume_init() }.send()?;
        // A full queue drops a message, until the subscriber has noticed this publisher.
        if receivers > 0 {
            return Ok(());
        }
    }
}

#[inline]
fn receive_number(
    subscriber: &Subscriber<Ipc, [u8], ()>,
    mut wait: impl FnMut() -> Result,
) -> Result<u64> {
    loop {
        match subscriber.receive()? {
            Some(sample) => return Ok(u64::from_ne_bytes(sample.payload()[..8].try_into()?)),
            None => wait()?,
        }
    }
}

struct Iceoryx {
    publisher: Publisher<Ipc, [u8], ()>,
    subscriber: Subscriber<Ipc, [u8], ()>,
    events: Option<(Notifier<Ipc>, Listener<Ipc>)>,
    len: usize,
}

impl Iceoryx {
    fn open(node: &Node<Ipc>, own: &str, other: &str, len: usize, mode: &str) -> Result<Self> {
        let event = |name: &str| -> Result<_> {
            Ok(node
                .service_builder(&name.try_into()?)
                .event()
                .open_or_create()?)
        };
        let events = (
            event(other)?.notifier_builder().create()?,
            event(own)?.listener_builder().create()?,
        );
        Ok(Self {
            subscriber: topic(node, own, 1, 1, 1)?.subscriber_builder().create()?,
            publisher: publisher(&topic(node, other, 1, 1, 1)?, len)?,
            events: (mode == "sleeping").then_some(events),
            len,
        })
    }
}

impl Endpoint for Iceoryx {
    fn send(&mut self, number: u64) -> Result {
        send_number(&self.publisher, self.len, number)?;
        if let Some((notifier, _)) = &self.events {
            notifier.notify()?;
        }
        Ok(())
    }

    fn receive(&mut self) -> Result<u64> {
        receive_number(&self.subscriber, || {
            if let Some((_, listener)) = &self.events {
                listener.blocking_wait(|_| {})?;
            }
            Ok(())
        })
    }
}

pub fn echo(name: &str, len: usize, mode: &str) -> Result {
    messages::answer_round_trips(&mut Iceoryx::open(
        &node()?,
        &format!("{name}-echo"),
        name,
        len,
        mode,
    )?)
}

pub fn round_trip(len: usize, mode: &str) -> Result<f64> {
    let (name, node) = (pinlane::unique_name(), node()?);
    let echo = Children::start(1, "iceoryx-echo", &[&name, &len.to_string(), mode])?;
    let mut end = Iceoryx::open(&node, &name, &format!("{name}-echo"), len, mode)?;
    let time = messages::time_round_trips(&mut end)?;
    echo.finish().map(|()| time)
}

pub fn flood(name: &str, count: u64) -> Result {
    let node = node()?;
    let topic = topic(&node, name, 1, 1, QUEUE)?;
    let publisher = publisher(&topic, SMALL_LEN)?;
    (0..count).try_for_each(|number| send_number(&publisher, SMALL_LEN, number))?;
    // Its memory must outlast the messages that are still queued.
    while topic.dynamic_config().number_of_subscribers() > 0 {
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    Ok(())
}

pub fn rate(senders: usize, each: u64) -> Result<f64> {
    let (name, node) = (pinlane::unique_name(), node()?);
    let subscriber = topic(&node, &name, 1, senders, QUEUE)?
        .subscriber_builder()
        .create()?;
    let children = Children::start(senders, "iceoryx-flood", &[&name, &each.to_string()])?;
    // With more processes than cores, an empty queue is best met by giving way.
    let wait = || {
        if senders > 1 {
            std::thread::yield_now();
        }
        Ok(())
    };
    let rate = messages::time_flood(senders, each, || receive_number(&subscriber, wait))?;
    drop(subscriber);
    children.finish().map(|()| rate)
}

pub fn subscribe(name: &str, count: u64, queue: usize, subscribers: usize) -> Result {
    let node = node()?;
    let topic = topic(&node, name, subscribers, 1, queue)?;
    // The publisher is there first, so that this subscriber is connected from its creation on.
    let subscriber = topic.subscriber_builder().create()?;
    for number in 0..count {
        let sample = loop {
            match subscriber.receive()? {
                Some(sample) => break sample,
                // It polls for small batches. For large ones that would slow its publisher down.
                None if queue < QUEUE => std::thread::sleep(std::time::Duration::from_millis(1)),
                None if subscribers > 1 => std::thread::yield_now(),
                None => std::hint::spin_loop(),
            }
        };
        check(sample.payload(), number)?;
    }
    Ok(())
}

pub fn publish(case: Case) -> Result<Figures> {
    let (name, node) = (pinlane::unique_name(), node()?);
    let before = crate::usage::shared_memory()?;
    let topic = topic(&node, &name, case.subscribers, 1, case.in_flight)?;
    let publisher = (topic.publisher_builder().initial_max_slice_len(case.len))
        .backpressure_strategy(BackpressureStrategy::RetryUntilDelivered)
        .create()?;
    let children = case.start("iceoryx-subscribe", &name)?;
    while topic.dynamic_config().number_of_subscribers() < case.subscribers {
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    let figures = case.time(before, |byte| {
        let mut sample = publisher.loan_slice_uninit(case.len)?;
        sample.payload_mut().fill(std::mem::MaybeUninit::new(byte));
        // SAFETY: every byte has just been written.
        match unsafe { sample.assume_init() }.send()? {
            reached if reached == case.subscribers => Ok(()),
            reached => Err(format!("iceoryx2 reached only {reached} subscribers").into()),
        }
    })?;
    children.finish().map(|()| figures)
}
