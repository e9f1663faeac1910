//! The reading end of a broadcast, or of a sender's replies.

use std::ffi::{c_char, c_void};

use pinlane::{Result, Stream, Subscriber, SubscriberOptions};

use crate::batch::pinlane_batch;
use crate::boundary::{
    give, give_text, guard, need, read_or_default, release, text, versioned, write,
};
use crate::channel::{
    fence_stream, pinlane_interrupter, pinlane_receiver_options, pinlane_sender, pinlane_stats,
};
use crate::status::{pinlane_bool, pinlane_status, wait};

/// Reads a publisher's batches, or a sender's replies, where they lie. Tensors that others can read
/// too are read-only; see pinlane_tensor_is_read_only.
pub struct pinlane_subscriber(Subscriber);

/// How to connect a subscriber.
#[repr(C)]
pub struct pinlane_subscriber_options {
    /// The size of this struct.
    pub size: usize,
    /// Pins, uploads and heeds signals as a receiver with these options does. It may be NULL.
    pub delivery: *const pinlane_receiver_options,
    /// Makes each receive give the newest batch that this subscriber has not had, even one that was
    /// sent before it joined. It skips the others, and never holds the publisher up.
    pub latest: pinlane_bool,
    /// Makes a receive wait for the next publisher of the name, once this one is gone. The
    /// descriptor then changes, so ask for it after each receive.
    pub reconnect: pinlane_bool,
}
versioned!(pinlane_subscriber_options, reconnect);

/// # Safety
/// `options` is null or as the header describes it.
unsafe fn resolve(
    options: *const pinlane_subscriber_options,
    timeout_ns: i64,
) -> Result<SubscriberOptions> {
    // SAFETY: the caller's promise.
    unsafe {
        let options = read_or_default("options", options)?;
        let delivery = read_or_default("delivery", options.delivery)?;
        Ok(SubscriberOptions::new()
            .timeout(wait(timeout_ns))
            .latest(options.latest != 0)
            .reconnect(options.reconnect != 0)
            .interrupt_on_signal(delivery.interrupt_on_signal != 0)
            .delivery(delivery.resolve()?))
    }
}

/// Subscribes to the publisher of `name`, waiting for it to bind the name. Every batch that is sent
/// from now on arrives. `options` may be NULL.
///
/// Ownership: `*subscriber` is owned. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_subscriber_connect(
    name: *const c_char,
    options: *const pinlane_subscriber_options,
    timeout_ns: i64,
    subscriber: Option<&mut *mut pinlane_subscriber>,
) -> pinlane_status {
    guard(|| {
        need!(subscriber);
        // SAFETY: the header asks for a C string, and for options as it describes them.
        let (name, options) = unsafe { (text("name", name)?, resolve(options, timeout_ns)?) };
        *subscriber = give(pinlane_subscriber(options.connect(name)?));
        Ok(())
    })
}

/// Subscribes to what the channel's replier sends to this lane. Call it before the first request,
/// and again after a reconnection. `options` may be NULL, and only its `delivery` counts.
///
/// Ownership: `*subscriber` is owned. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_sender_replies(
    sender: Option<&mut pinlane_sender>,
    options: *const pinlane_subscriber_options,
    timeout_ns: i64,
    subscriber: Option<&mut *mut pinlane_subscriber>,
) -> pinlane_status {
    guard(|| {
        need!(sender, subscriber);
        // SAFETY: the header asks for options as it describes them.
        let options = unsafe { resolve(options, timeout_ns) }?;
        let connected = options.connect_replies(sender.batch.sender()?)?;
        *subscriber = give(pinlane_subscriber(connected));
        Ok(())
    })
}

/// The next batch. After the last, the status is PINLANE_CLOSED or PINLANE_PEER_DIED.
///
/// Ownership: `*batch` is owned. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_subscriber_recv(
    subscriber: Option<&mut pinlane_subscriber>,
    timeout_ns: i64,
    batch: Option<&mut *mut pinlane_batch>,
) -> pinlane_status {
    guard(|| {
        need!(subscriber, batch);
        *batch = give(pinlane_batch(subscriber.0.recv_within(wait(timeout_ns))?));
        Ok(())
    })
}

/// As pinlane_receiver_descriptor.
///
/// Ownership: `*descriptor` is borrowed from `subscriber`: only poll it. Threads: exclusive; polling
/// is free of that.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_subscriber_descriptor(
    subscriber: Option<&mut pinlane_subscriber>,
    descriptor: Option<&mut i64>,
) -> pinlane_status {
    guard(|| {
        need!(subscriber, descriptor);
        *descriptor = subscriber.0.raw_descriptor();
        Ok(())
    })
}

/// A handle that ends this subscriber's waits.
///
/// Ownership: `*interrupter` is owned. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_subscriber_interrupter(
    subscriber: Option<&mut pinlane_subscriber>,
    interrupter: Option<&mut *mut pinlane_interrupter>,
) -> pinlane_status {
    guard(|| {
        need!(subscriber, interrupter);
        *interrupter = give(pinlane_interrupter(Some(subscriber.0.interrupter())));
        Ok(())
    })
}

/// As pinlane_receiver_set_stream.
///
/// Ownership: `stream` must last until it is replaced or the subscriber is freed. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_subscriber_set_stream(
    subscriber: Option<&mut pinlane_subscriber>,
    stream: *mut c_void,
) -> pinlane_status {
    guard(|| {
        need!(subscriber);
        // SAFETY: the header asks for a stream that lives this long.
        subscriber.0.set_stream(unsafe { Stream::from_raw(stream) });
        Ok(())
    })
}

/// As pinlane_receiver_set_fence_stream.
///
/// Ownership: `stream` must last until it is replaced or the subscriber is freed. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_subscriber_set_fence_stream(
    subscriber: Option<&mut pinlane_subscriber>,
    on: pinlane_bool,
    stream: *mut c_void,
) -> pinlane_status {
    guard(|| {
        need!(subscriber);
        // SAFETY: the header asks for a stream that lives this long.
        (subscriber.0).set_fence_stream(unsafe { fence_stream(on, stream) });
        Ok(())
    })
}

/// As pinlane_receiver_set_deferred_cleanup.
///
/// Ownership: nothing changes hands. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_subscriber_set_deferred_cleanup(
    subscriber: Option<&mut pinlane_subscriber>,
    on: pinlane_bool,
) -> pinlane_status {
    guard(|| {
        need!(subscriber);
        subscriber.0.set_deferred_cleanup(on != 0);
        Ok(())
    })
}

/// As pinlane_receiver_route_reason.
///
/// Ownership: `*reason` is owned; see pinlane_string_free. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_subscriber_route_reason(
    subscriber: Option<&mut pinlane_subscriber>,
    reason: Option<&mut *mut c_char>,
) -> pinlane_status {
    guard(|| {
        need!(subscriber, reason);
        *reason = give_text(&subscriber.0.route_reason());
        Ok(())
    })
}

/// Fills `stats` with the counters of what it has received. Host arenas count at the publisher.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_subscriber_get_stats(
    subscriber: Option<&mut pinlane_subscriber>,
    stats: *mut pinlane_stats,
) -> pinlane_status {
    guard(|| {
        need!(subscriber);
        // SAFETY: the header asks for a struct that has its size.
        unsafe { write("stats", stats, || Ok(subscriber.0.stats().into())) }
    })
}

/// Leaves the broadcast. The batches that it handed out stay valid.
///
/// Ownership: takes `subscriber`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_subscriber_free(subscriber: Option<Box<pinlane_subscriber>>) {
    release(subscriber);
}
