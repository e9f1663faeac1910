//! The writing end of a broadcast.

use std::ffi::{c_char, c_void};

use pinlane::{Publisher, PublisherOptions};

use crate::batch::{
    layout, lend_reserved, pinlane_batch_mut, pinlane_dtype, pinlane_tensor_mut, pinlane_value,
};
use crate::boundary::{
    give, guard, need, read_or_default, release, set, text, unless_zero, versioned, write,
};
use crate::channel::{
    backing_of, check_reserved, pinlane_backing, pinlane_interrupter, pinlane_stats,
};
use crate::status::{pinlane_bool, pinlane_status, wait};

/// Writes each batch once, for any number of subscribers to read. The slowest sets the pace, and
/// with none a send succeeds at once.
pub struct pinlane_publisher(pinlane_batch_mut<'static, 'static>);

/// How to bind a publisher or a replier.
#[repr(C)]
pub struct pinlane_publisher_options {
    /// The size of this struct.
    pub size: usize,
    /// How many batches a subscriber may have been sent and not have received; 4 by default.
    pub in_flight: usize,
    /// The most bytes in arenas. At the limit a reservation waits.
    pub memory_limit: usize,
    /// Does not keep the newest batch for a `latest` subscriber that joins later. This is the
    /// opposite of `keep_latest` in Rust and Python, so that zero is the default.
    pub forget_latest: pinlane_bool,
    /// Ends a wait with PINLANE_INTERRUPTED when a signal handler runs on its thread.
    pub interrupt_on_signal: pinlane_bool,
    /// What arenas are made of.
    pub backing: pinlane_backing,
    /// Must be zero.
    pub reserved: i32,
}
versioned!(pinlane_publisher_options, reserved);

impl pinlane_publisher_options {
    pub(super) fn resolve(&self) -> pinlane::Result<PublisherOptions> {
        check_reserved(self.reserved)?;
        let mut options = PublisherOptions::new()
            .backing(backing_of(self.backing)?)
            .keep_latest(self.forget_latest == 0)
            .interrupt_on_signal(self.interrupt_on_signal != 0);
        set!(options {
            in_flight: unless_zero(self.in_flight),
            memory_limit: unless_zero(self.memory_limit),
        });
        Ok(options)
    }
}

fn inner(publisher: Option<&mut pinlane_publisher>) -> pinlane::Result<&mut Publisher> {
    need!(publisher);
    publisher.0.publisher()
}

/// Binds `name` for subscribers. Names are as for pinlane_receiver_bind. `options` may be NULL.
///
/// Ownership: `*publisher` is owned. Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_publisher_bind(
    name: *const c_char,
    options: *const pinlane_publisher_options,
    publisher: Option<&mut *mut pinlane_publisher>,
) -> pinlane_status {
    guard(|| {
        need!(publisher);
        // SAFETY: the header asks for a C string, and for a struct that has its size.
        let (name, options) =
            unsafe { (text("name", name)?, read_or_default("options", options)?) };
        let bound = options.resolve()?.bind(name)?;
        *publisher = give(pinlane_publisher(pinlane_batch_mut::of_publisher(bound)));
        Ok(())
    })
}

/// How many subscribers there are.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_publisher_subscribers(
    publisher: Option<&mut pinlane_publisher>,
    count: Option<&mut usize>,
) -> pinlane_status {
    guard(|| {
        need!(count);
        *count = inner(publisher)?.subscribers();
        Ok(())
    })
}

/// Waits until there are at least `count` subscribers.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_publisher_wait_for_subscribers(
    publisher: Option<&mut pinlane_publisher>,
    count: usize,
    timeout_ns: i64,
) -> pinlane_status {
    guard(|| inner(publisher)?.wait_for_subscribers(count, wait(timeout_ns)))
}

/// As pinlane_sender_batch, once every subscriber has room for one more batch in flight.
///
/// Ownership: `*batch` is borrowed from `publisher`, which has just one. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_publisher_batch(
    publisher: Option<&mut pinlane_publisher>,
    timeout_ns: i64,
    batch: Option<&mut *mut pinlane_batch_mut<'static, 'static>>,
) -> pinlane_status {
    guard(|| {
        need!(publisher, batch);
        publisher.0.open(timeout_ns)?;
        *batch = &raw mut publisher.0;
        Ok(())
    })
}

/// As pinlane_sender_reserve.
///
/// Ownership: `*tensor` is owned, and `*data` is borrowed from it. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_publisher_reserve(
    publisher: Option<&mut pinlane_publisher>,
    dtype: pinlane_dtype,
    rank: usize,
    shape: *const usize,
    timeout_ns: i64,
    tensor: Option<&mut *mut pinlane_tensor_mut>,
    data: Option<&mut *mut c_void>,
) -> pinlane_status {
    lend_reserved(tensor, data, || {
        // SAFETY: the header asks for `rank` sizes.
        inner(publisher)?.reserve(unsafe { layout(dtype, rank, shape) }?, wait(timeout_ns))
    })
}

/// Publishes a received batch's value, or any value inside it. Host tensors from a receiver or a
/// loader are not copied, so do not write to them afterwards. All others are copied once.
///
/// Ownership: `value` stays the caller's. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_publisher_forward(
    publisher: Option<&mut pinlane_publisher>,
    value: Option<&pinlane_value>,
    timeout_ns: i64,
) -> pinlane_status {
    guard(|| {
        need!(value);
        inner(publisher)?.forward(&value.0, wait(timeout_ns))
    })
}

/// A descriptor for an event loop; on Windows, a HANDLE. It is readable when a call that gave up
/// waiting for subscribers, or for room in flight, is worth repeating.
///
/// Ownership: `*descriptor` is borrowed from `publisher`: only poll it. Threads: exclusive; polling
/// is free of that.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_publisher_descriptor(
    publisher: Option<&mut pinlane_publisher>,
    descriptor: Option<&mut i64>,
) -> pinlane_status {
    guard(|| {
        need!(descriptor);
        *descriptor = inner(publisher)?.raw_descriptor();
        Ok(())
    })
}

/// A handle that ends this publisher's waits.
///
/// Ownership: `*interrupter` is owned. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_publisher_interrupter(
    publisher: Option<&mut pinlane_publisher>,
    interrupter: Option<&mut *mut pinlane_interrupter>,
) -> pinlane_status {
    guard(|| {
        need!(interrupter);
        *interrupter = give(pinlane_interrupter(Some(inner(publisher)?.interrupter())));
        Ok(())
    })
}

/// Fills `stats` with the counters of the memory that the publisher writes.
///
/// Ownership: none. Threads: exclusive.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_publisher_get_stats(
    publisher: Option<&mut pinlane_publisher>,
    stats: *mut pinlane_stats,
) -> pinlane_status {
    // SAFETY: the header asks for a struct that has its size.
    guard(|| unsafe { write("stats", stats, || Ok(inner(publisher)?.stats().into())) })
}

/// Ends the stream. What was sent still arrives, and what was not is discarded.
///
/// Ownership: takes `publisher`, which may be NULL. Threads: exclusive.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_publisher_free(publisher: Option<Box<pinlane_publisher>>) {
    release(publisher);
}
