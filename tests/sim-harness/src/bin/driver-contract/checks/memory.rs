//! Registration, allocation and the bounds of copies.

use sim_harness::Facts;
use sim_harness::cuda::{self, Host, Stream};

use super::{Check, MIB, PAGE, answer, can_register, code, start_with_memory};

pub fn checks() -> Vec<Check> {
    let support = |facts: &Facts| if facts.can_register { "0" } else { "801" }.to_owned();
    let mut checks = vec![Check::by_profile("register heap memory", support, || {
        cuda::start(0)?;
        answer!(code(Host::registered(PAGE, 0)))
    })];
    checks.extend(
        registration()
            .into_iter()
            .map(|check| check.when(can_register)),
    );
    checks.extend(allocation());
    checks
}

fn registration() -> Vec<Check> {
    vec![
        Check::new(
            "register: no bytes; twice; overlapping; adjacent",
            "1 712 712 0",
            || {
                cuda::start(0)?;
                let host = Host::pageable(3 * PAGE, 0);
                let register = |offset, len| code(host.part(offset, len).register(1));
                host.part(0, 2 * PAGE).register(1)?;
                answer!(
                    register(2 * PAGE, 0),
                    register(0, 2 * PAGE),
                    register(PAGE, 2 * PAGE),
                    register(2 * PAGE, PAGE)
                )
            },
        ),
        Check::new("register two ranges that share only a page", "0 0", || {
            cuda::start(0)?;
            let host = Host::pageable(PAGE, 0);
            answer!(
                code(host.part(0, 64).register(1)),
                code(host.part(128, 64).register(1))
            )
        })
        .choice(),
        Check::new(
            "unregister: the inside; the base; the base again",
            "713 0 713",
            || {
                cuda::start(0)?;
                let host = Host::registered(2 * PAGE, 0)?;
                answer!(
                    code(host.part(PAGE, PAGE).unregister()),
                    code(host.unregister()),
                    code(host.unregister())
                )
            },
        ),
        Check::new(
            "copy across: two registrations; a registration's end",
            "1 1",
            || {
                let device = start_with_memory(0)?;
                let host = Host::pageable(3 * PAGE, 0);
                host.part(0, PAGE).register(1)?;
                host.part(PAGE, PAGE).register(1)?;
                let upload =
                    |offset| code(host.part(offset, 2 * PAGE).upload(device, Stream::LEGACY));
                answer!(upload(0), upload(PAGE))
            },
        ),
        Check::new(
            "memory type of: registered; device; pageable memory",
            "Ok(1) Ok(2) Err(1)",
            || {
                let device = start_with_memory(0)?;
                let kind = |address| format!("{:?}", cuda::pointer_attribute(2, address));
                answer!(
                    kind(Host::registered(PAGE, 0)?.address()),
                    kind(device),
                    kind(Host::pageable(PAGE, 0).address())
                )
            },
        ),
    ]
}

fn allocation() -> Vec<Check> {
    vec![
        Check::new(
            "allocate: no bytes; a petabyte; then a byte",
            "1 2 0",
            || {
                cuda::start(0)?;
                answer!(
                    code(cuda::alloc(0)),
                    code(cuda::alloc(1 << 50)),
                    code(cuda::alloc(1))
                )
            },
        ),
        Check::new(
            "free: the inside; the base; the base again",
            "1 0 1",
            || {
                let device = start_with_memory(0)?;
                answer!(
                    code(cuda::free(device + 256)),
                    code(cuda::free(device)),
                    code(cuda::free(device))
                )
            },
        ),
        Check::new("past an allocation's end: copy; fill", "1 1", || {
            let last = start_with_memory(0)? + 2 * MIB as u64 - 1;
            answer!(
                code(cuda::write(last, &[0; 2])),
                code(cuda::fill(last, 0, 2, Stream::LEGACY))
            )
        }),
        Check::new("an inner pointer's range is its allocation", "true", || {
            let device = start_with_memory(0)?;
            answer!(cuda::address_range(device + 1000)? == (device, 2 * MIB))
        }),
        Check::new(
            "fill with words; at an odd address",
            "[0, 1, 2, 0] 1",
            || {
                let device = start_with_memory(0)?;
                cuda::fill_words(
                    device + 4,
                    u32::from_ne_bytes([1, 2, 0, 0]),
                    1,
                    Stream::LEGACY,
                )?;
                let bytes = cuda::read(device + 3, 4, Stream::LEGACY)?;
                answer!(
                    format!("{bytes:?}"),
                    code(cuda::fill_words(device + 1, 0, 1, Stream::LEGACY))
                )
            },
        ),
        Check::new("new device memory is zero", "false", || {
            cuda::start(0)?;
            answer!(cuda::read(cuda::alloc(MIB)?, 64, Stream::LEGACY)? == [0; 64])
        })
        .choice(),
    ]
}
