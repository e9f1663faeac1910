//! What orders work, and what does not. A gate stands in for a long kernel.

use std::sync::mpsc;

use sim_harness::cuda::{self, Gate, Host, Result, Stream};

use super::{Check, PAGE, answer, code, first_byte, has_context_fence, start_with_memory};

pub fn checks() -> Vec<Check> {
    [copies(), streams(), events()]
        .into_iter()
        .flatten()
        .collect()
}

/// Whether an event recorded on `observer` is ready while `busy` is held back: 0 or 600.
fn readiness(busy: Stream, observer: Stream) -> Result<i32> {
    let event = cuda::create_event(2)?;
    let gate = Gate::close(busy)?;
    cuda::record(event, observer)?;
    // A real driver needs a moment even when nothing is in the way.
    let ready = (0..100).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(2));
        cuda::query_event(event).is_ok()
    });
    let result = if ready {
        0
    } else {
        code(cuda::query_event(event)).0
    };
    drop(gate);
    cuda::synchronize_context().map(|()| result)
}

fn copies() -> Vec<Check> {
    vec![
        Check::new(
            "a pinned source goes from 1 to 2 before the copy runs",
            "2",
            || {
                let (device, stream) = (start_with_memory(0)?, cuda::side_stream()?);
                let host = Host::pinned(PAGE, 1)?;
                let gate = Gate::close(stream)?;
                host.upload(device, stream)?;
                host.fill(2);
                drop(gate);
                answer!(first_byte(device, stream)?)
            },
        ),
        Check::new(
            "a pageable source goes from 1 to 2 after the call",
            "1",
            || {
                let (device, stream) = (start_with_memory(0)?, cuda::side_stream()?);
                let host = Host::pageable(PAGE, 1);
                host.upload(device, stream)?;
                host.fill(2);
                answer!(first_byte(device, stream)?)
            },
        )
        .choice(),
        Check::new(
            "a pinned target: before the copy runs; after",
            "1 7",
            || {
                let (device, stream) = (start_with_memory(7)?, cuda::side_stream()?);
                let host = Host::pinned(PAGE, 1)?;
                let gate = Gate::close(stream)?;
                host.download(device, stream)?;
                let before = host.to_vec()[0];
                drop(gate);
                cuda::synchronize(stream)?;
                answer!(before, host.to_vec()[0])
            },
        ),
        Check::new(
            "the legacy stream after cuMemcpyHtoD from pageable memory",
            "600",
            || {
                cuda::write(start_with_memory(0)?, &[1; 64])?;
                answer!(code(cuda::query_stream(Stream::LEGACY)))
            },
        )
        .choice(),
    ]
}

fn streams() -> Vec<Check> {
    vec![
        Check::new(
            "the legacy stream behind: blocking; per-thread; non-blocking",
            "600 600 0",
            || {
                cuda::start(0)?;
                let behind = |busy| readiness(busy, Stream::LEGACY);
                answer!(
                    behind(cuda::create_stream(0)?)?,
                    behind(Stream::PER_THREAD)?,
                    behind(cuda::side_stream()?)?
                )
            },
        ),
        Check::new(
            "behind the legacy stream: blocking; non-blocking",
            "600 0",
            || {
                cuda::start(0)?;
                let behind = |observer| readiness(Stream::LEGACY, observer);
                answer!(
                    behind(cuda::create_stream(0)?)?,
                    behind(cuda::side_stream()?)?
                )
            },
        ),
        Check::new(
            "destroy a busy stream; its fill of 5 still runs",
            "0 5",
            || {
                let (device, stream) = (start_with_memory(0)?, cuda::side_stream()?);
                let gate = Gate::close(stream)?;
                cuda::fill(device, 5, 1, stream)?;
                let destroyed = code(cuda::destroy_stream(stream));
                drop(gate);
                cuda::synchronize_context()?;
                answer!(destroyed, first_byte(device, Stream::LEGACY)?)
            },
        ),
        Check::new(
            "a host function allocates, with nobody waiting for it",
            "800",
            || {
                let context = cuda::start(0)?;
                let (sender, receiver) = mpsc::channel();
                cuda::launch(Stream::LEGACY, move || {
                    _ = sender.send(cuda::push(context).and_then(|()| cuda::alloc(1)))
                })?;
                answer!(code(receiver.recv().expect("the function runs")))
            },
        )
        .choice(),
    ]
}

fn events() -> Vec<Check> {
    vec![
        Check::new(
            "query a new event; create with flag 4 but not 2",
            "0 1",
            || {
                cuda::start(0)?;
                answer!(
                    code(cuda::query_event(cuda::create_event(2)?)),
                    code(cuda::create_event(4))
                )
            },
        ),
        Check::new(
            "a wait keeps the record it saw: waiter; new record; data",
            "600 0 5",
            || {
                let device = start_with_memory(0)?;
                let (busy, waiter, idle) = (
                    cuda::side_stream()?,
                    cuda::side_stream()?,
                    cuda::side_stream()?,
                );
                let event = cuda::create_event(2)?;
                let gate = Gate::close(busy)?;
                cuda::fill(device, 5, 1, busy)?;
                cuda::record(event, busy)?;
                cuda::wait_event(waiter, event, 0)?;
                cuda::record(event, idle)?;
                let (waiting, recorded) = (
                    code(cuda::query_stream(waiter)),
                    code(cuda::synchronize_event(event)),
                );
                drop(gate);
                answer!(waiting, recorded, first_byte(device, waiter)?)
            },
        ),
        Check::new(
            "a context's event: behind a side stream; afterwards",
            "600 0",
            || {
                let context = cuda::start(0)?;
                let (event, gate) = (cuda::create_event(2)?, Gate::close(cuda::side_stream()?)?);
                cuda::record_context(context, event)?;
                let behind = code(cuda::query_event(event));
                drop(gate);
                answer!(behind, code(cuda::synchronize_event(event)))
            },
        )
        .when(has_context_fence),
    ]
}
