//! Initialisation, exports and contexts.

use std::thread;

use sim_harness::Facts;
use sim_harness::cuda::{self, Context};

use super::{Check, answer, code, has_context_fence};

pub fn checks() -> Vec<Check> {
    [initialisation(), contexts()]
        .into_iter()
        .flatten()
        .collect()
}

fn initialisation() -> Vec<Check> {
    let capabilities = |facts: &Facts| {
        format!(
            "{} 1 {}",
            i32::from(facts.integrated),
            i32::from(facts.can_register)
        )
    };
    let event_ipc = |facts: &Facts| {
        if facts.driver_version < 12000 {
            "Err(1)"
        } else {
            "Ok(1)"
        }
        .to_owned()
    };
    vec![
        Check::new(
            "before cuInit: count, version, current context",
            "3 0 3",
            || {
                answer!(
                    code(cuda::device_count()),
                    code(cuda::driver_version()),
                    code(cuda::current())
                )
            },
        ),
        Check::new("cuInit with flags 1, 0 and 0 again", "1 0 0", || {
            answer!(
                code(cuda::init(1)),
                code(cuda::init(0)),
                code(cuda::init(0))
            )
        }),
        Check::new("a context exists after device queries", "false", || {
            cuda::init(0)?;
            cuda::device_uuid(0)?;
            cuda::device_attribute(99, 0)?;
            answer!(cuda::is_active(0)?)
        }),
        Check::new("an unknown device; an unknown attribute", "101 1", || {
            cuda::init(0)?;
            answer!(
                code(cuda::retain(cuda::device_count()?)),
                code(cuda::device_attribute(9999, 0))
            )
        }),
        Check::by_profile(
            "integrated; unified addressing; registration",
            capabilities,
            || {
                cuda::init(0)?;
                answer!(
                    cuda::device_attribute(18, 0)?,
                    cuda::device_attribute(41, 0)?,
                    cuda::device_attribute(99, 0)?
                )
            },
        ),
        Check::by_profile("attribute 125", event_ipc, || {
            cuda::init(0)?;
            Ok(format!("{:?}", cuda::device_attribute(125, 0)))
        })
        .unused(),
        Check::by_profile(
            "cuCtxRecordEvent is exported",
            |facts| has_context_fence(facts).to_string(),
            || answer!(cuda::symbol("cuCtxRecordEvent").is_ok()),
        ),
        Check::new(
            "cuGetProcAddress finds: a call, one too new, nonsense",
            "true false false",
            || {
                let found =
                    |name, version| cuda::find(name, version).map(|address| !address.is_null());
                answer!(
                    found(c"cuMemHostRegister", 6050)?,
                    found(c"cuMemAllocAsync", 10000)?,
                    found(c"cuNonsense", 12000)?
                )
            },
        )
        .when(|facts| facts.driver_version >= 12000)
        .unused(),
    ]
}

fn contexts() -> Vec<Check> {
    vec![
        Check::new(
            "after retain: active; current; allocation",
            "true false 201",
            || {
                cuda::init(0)?;
                cuda::retain(0)?;
                answer!(
                    cuda::is_active(0)?,
                    cuda::current()? != Context(0),
                    code(cuda::alloc(1))
                )
            },
        ),
        Check::new("allocation on a thread with no context", "201", || {
            cuda::start(0)?;
            answer!(code(
                thread::spawn(|| cuda::alloc(1)).join().expect("no panic")
            ))
        }),
        Check::new("set, push, set; then three pops", "0 0 201", || {
            let context = cuda::start(0)?;
            cuda::push(context)?;
            cuda::set_current(context)?;
            answer!(code(cuda::pop()), code(cuda::pop()), code(cuda::pop()))
        }),
        Check::new(
            "after the last release: active; current; allocation; release",
            "false true 709 201",
            || {
                let context = cuda::start(0)?;
                cuda::release(0)?;
                answer!(
                    cuda::is_active(0)?,
                    cuda::current()? == context,
                    code(cuda::alloc(1)),
                    code(cuda::release(0))
                )
            },
        ),
        Check::new(
            "memory survives: a release; the last release",
            "true false",
            || {
                cuda::start(0)?;
                let address = cuda::alloc(1)?;
                cuda::retain(0)?;
                cuda::release(0)?;
                let survived = cuda::address_range(address).is_ok();
                cuda::release(0)?;
                cuda::start(0)?;
                answer!(survived, cuda::address_range(address).is_ok())
            },
        ),
        Check::new("an event of another context: record; wait", "400 0", || {
            cuda::start(0)?;
            let event = cuda::create_event(2)?;
            cuda::start(1)?;
            let stream = cuda::side_stream()?;
            answer!(
                code(cuda::record(event, stream)),
                code(cuda::wait_event(stream, event, 0))
            )
        })
        .when(|facts| facts.gpus() > 1),
        Check::new(
            "with no current context: query an event, a stream",
            "201 201",
            || {
                cuda::start(0)?;
                let (event, stream) = (cuda::create_event(2)?, cuda::side_stream()?);
                cuda::pop()?;
                answer!(
                    code(cuda::query_event(event)),
                    code(cuda::query_stream(stream))
                )
            },
        )
        .choice(),
        Check::new("with no context: exchange the capture mode", "201", || {
            cuda::init(0)?;
            answer!(code(cuda::exchange_capture_mode(2)))
        })
        .choice(),
    ]
}
