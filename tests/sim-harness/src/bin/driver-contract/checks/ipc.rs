//! Memory and events shared with a second process.

use sim_harness::cuda::{self, Result, Stream};
use sim_harness::{Facts, MemoryIpc, Peer};
use test_support::this_program;

use super::{Check, MIB, answer, code, first_byte, start_with_memory};

fn peer() -> Result<Peer> {
    let mut peer = Peer::spawn(this_program().arg("--peer"));
    peer.start().map(|_| peer)
}

fn works(facts: &Facts) -> bool {
    facts.memory_ipc == MemoryIpc::Works && facts.compute_mode == 0
}

pub fn checks() -> Vec<Check> {
    let memory = |facts: &Facts| match facts.memory_ipc {
        _ if facts.compute_mode != 0 => "Err(46)".to_owned(),
        MemoryIpc::Works => "Ok(7)".to_owned(),
        MemoryIpc::Zeros => "Ok(0)".to_owned(),
        MemoryIpc::Fails(code) => format!("Err({code})"),
    };
    let mut checks = vec![
        Check::by_profile("another process reads memory full of 7", memory, || {
            let handle = cuda::export(start_with_memory(7)?)?;
            Ok(format!(
                "{:?}",
                peer().and_then(|mut peer| peer.open(handle).and_then(|_| peer.read()))
            ))
        }),
        Check::new(
            "another process's event: pending; waited for",
            "600 0",
            || {
                cuda::start(0)?;
                let mut peer = peer()?;
                peer.export(0)?;
                let event = cuda::open_event(peer.write_behind_gate(1)?)?;
                let pending = code(cuda::query_event(event));
                peer.open_gate()?;
                answer!(pending, code(cuda::synchronize_event(event)))
            },
        )
        .when(|facts| facts.event_ipc && facts.compute_mode == 0)
        .unused(),
    ];
    checks.extend(
        exports()
            .into_iter()
            .chain(imports())
            .map(|check| check.when(works)),
    );
    checks
}

fn exports() -> Vec<Check> {
    vec![
        Check::new(
            "export an inner pointer: the peer reads the base's 7, not 1",
            "7",
            || {
                let device = start_with_memory(1)?;
                cuda::fill(device, 7, 1, Stream::LEGACY)?;
                cuda::synchronize_context()?;
                let mut peer = peer()?;
                peer.open(cuda::export(device + 4096)?)?;
                answer!(peer.read()?)
            },
        ),
        Check::new("export: pool memory; managed memory", "1 1", || {
            cuda::start(0)?;
            let (pool, managed) = (
                cuda::alloc_async(2 * MIB, Stream::LEGACY)?,
                cuda::alloc_managed(2 * MIB, 1)?,
            );
            answer!(code(cuda::export(pool)), code(cuda::export(managed)))
        })
        .unused(),
        Check::new("attribute 10 of: plain memory; pool memory", "1 0", || {
            let (plain, pool) = (
                start_with_memory(0)?,
                cuda::alloc_async(2 * MIB, Stream::LEGACY)?,
            );
            answer!(
                cuda::pointer_attribute(10, plain)?,
                cuda::pointer_attribute(10, pool)?
            )
        })
        .unused(),
        Check::new(
            "the handle is the same after a free and a new allocation",
            "false",
            || {
                let device = start_with_memory(0)?;
                let first = cuda::export(device)?;
                cuda::free(device)?;
                answer!(cuda::export(cuda::alloc(2 * MIB)?)? == first)
            },
        ),
        Check::new("open in the exporter", "201", || {
            answer!(code(cuda::open(cuda::export(start_with_memory(0)?)?, 1)))
        }),
        Check::new("the importer is killed: read; free", "7 0", || {
            let device = start_with_memory(7)?;
            peer()?.open(cuda::export(device)?)?;
            answer!(
                first_byte(device, Stream::LEGACY)?,
                code(cuda::free(device))
            )
        }),
    ]
}

fn imports() -> Vec<Check> {
    vec![
        Check::new(
            "open twice: same address; then three closes",
            "true 0 0 1",
            || {
                let (handle, mut peer) = (cuda::export(start_with_memory(0)?)?, peer()?);
                answer!(
                    peer.open(handle)? == peer.open(handle)?,
                    code(peer.close()),
                    code(peer.close()),
                    code(peer.close())
                )
            },
        ),
        Check::new("the importer's address is the exporter's", "false", || {
            let device = start_with_memory(0)?;
            answer!(peer()?.open(cuda::export(device)?)? == device)
        })
        .choice(),
        Check::new(
            "a stream waits for the importer's event, and reads its 9",
            "9",
            || {
                let (device, mut peer) = (start_with_memory(0)?, peer()?);
                peer.open(cuda::export(device)?)?;
                cuda::wait_event(
                    Stream::LEGACY,
                    cuda::open_event(peer.write_behind_gate(9)?)?,
                    0,
                )?;
                peer.open_gate()?;
                answer!(first_byte(device, Stream::LEGACY)?)
            },
        ),
        Check::new(
            "open after the exporter has: freed; been killed",
            "400 400",
            || {
                cuda::start(0)?;
                let mut peer = peer()?;
                let (kept, freed) = (peer.export(0)?, peer.export(0)?);
                peer.free()?;
                let after_free = code(cuda::open(freed, 1));
                drop(peer);
                answer!(after_free, code(cuda::open(kept, 1)))
            },
        )
        .choice(),
        Check::new(
            "read memory full of 7 after its exporter was killed",
            "Err(700)",
            || {
                cuda::start(0)?;
                let mut peer = peer()?;
                let device = cuda::open(peer.export(7)?, 1)?;
                drop(peer);
                Ok(format!("{:?}", first_byte(device, Stream::LEGACY)))
            },
        )
        .choice(),
    ]
}
