//! Which calls break a graph capture. Each answer ends with the result of ending the capture.

use std::thread;

use sim_harness::cuda::{self, Context, Event, Host, Result, Stream};

use super::{
    Check, MIB, PAGE, answer, can_register, code, first_byte, has_context_fence, start_with_memory,
};

const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

#[derive(Clone, Copy)]
struct Scene {
    context: Context,
    /// The stream that is capturing, in global mode.
    stream: Stream,
    /// Recorded on another stream, and complete.
    event: Event,
}

fn during_capture(action: impl FnOnce(Scene) -> Result) -> Result<String> {
    let (context, stream, event) = (
        cuda::start(0)?,
        cuda::side_stream()?,
        cuda::create_event(2)?,
    );
    cuda::record(event, cuda::side_stream()?)?;
    cuda::synchronize_context()?;
    cuda::begin_capture(stream, GLOBAL)?;
    answer!(
        code(action(Scene {
            context,
            stream,
            event
        })),
        code(cuda::end_capture(stream))
    )
}

fn from_another_thread(mode: u32, action: fn(Scene) -> Result) -> Result<String> {
    during_capture(|scene| {
        let thread = thread::spawn(move || {
            cuda::push(scene.context)?;
            cuda::exchange_capture_mode(mode)?;
            action(scene)
        });
        thread.join().expect("no panic")
    })
}

pub fn checks() -> Vec<Check> {
    vec![
        Check::new("capture: a fill of 5 over 1 does not run", "1 0", || {
            let (device, stream) = (start_with_memory(1)?, cuda::side_stream()?);
            cuda::begin_capture(stream, GLOBAL)?;
            cuda::fill(device, 5, 1, stream)?;
            let ended = code(cuda::end_capture(stream));
            answer!(first_byte(device, stream)?, ended)
        }),
        Check::new("capture: synchronise its stream", "900 901", || {
            during_capture(|scene| cuda::synchronize(scene.stream))
        }),
        Check::new(
            "capture: its stream waits for an earlier event",
            "905 901",
            || during_capture(|scene| cuda::wait_event(scene.stream, scene.event, 0)),
        ),
        Check::new(
            "capture: a relaxed thread synchronises the context",
            "900 901",
            || from_another_thread(RELAXED, |_| cuda::synchronize_context()),
        ),
        Check::new(
            "capture: a relaxed thread records the context",
            "900 901",
            || {
                from_another_thread(RELAXED, |scene| {
                    cuda::record_context(scene.context, scene.event)
                })
            },
        )
        .when(has_context_fence),
        Check::new("capture: a thread allocates", "900 901", || {
            from_another_thread(GLOBAL, |_| cuda::alloc(MIB).map(drop))
        }),
        Check::new("capture: a relaxed thread allocates", "0 0", || {
            from_another_thread(RELAXED, |_| cuda::alloc(MIB).map(drop))
        }),
        Check::new("capture: a relaxed thread frees", "0 0", || {
            from_another_thread(RELAXED, |_| cuda::free(cuda::alloc(MIB)?))
        }),
        Check::new("capture: ask for its stream's context", "0 0", || {
            during_capture(|scene| cuda::stream_context(scene.stream).map(drop))
        }),
        Check::new("capture: a thread queries an event", "900 901", || {
            from_another_thread(GLOBAL, |scene| cuda::query_event(scene.event))
        }),
        Check::new("capture: a relaxed thread queries an event", "0 0", || {
            from_another_thread(RELAXED, |scene| cuda::query_event(scene.event))
        }),
        Check::new(
            "capture: a relaxed thread registers and unregisters",
            "0 0",
            || from_another_thread(RELAXED, |_| Host::registered(PAGE, 0)?.unregister()),
        )
        .when(can_register),
        Check::new(
            "capture of a blocking stream: a fill on the legacy one",
            "906 901",
            || {
                let (device, stream) = (start_with_memory(0)?, cuda::create_stream(0)?);
                cuda::begin_capture(stream, GLOBAL)?;
                answer!(
                    code(cuda::fill(device, 0, 1, Stream::LEGACY)),
                    code(cuda::end_capture(stream))
                )
            },
        ),
    ]
}
