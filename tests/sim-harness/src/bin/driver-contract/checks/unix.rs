//! Forks, faults, and the kinds of mapping that can be registered.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::{process, ptr};

use libc::{MAP_ANONYMOUS, MAP_SHARED, PROT_READ, PROT_WRITE};
use sim_harness::cuda::{self, Host, Result};

use super::{Check, PAGE, answer, can_register, code, start_with_memory};

const READ_WRITE: i32 = PROT_READ | PROT_WRITE;

/// The result code of `action` in a forked child.
fn in_fork(action: impl FnOnce() -> Result) -> i32 {
    let mut status = 0;
    // SAFETY: the child makes one call, and ends without running the parent's exit handlers.
    unsafe {
        match libc::fork() {
            -1 => panic!("cannot fork"),
            0 => libc::_exit(code(action()).0.min(255)),
            child => libc::waitpid(child, &raw mut status, 0),
        }
    };
    if libc::WIFEXITED(status) {
        libc::WEXITSTATUS(status)
    } else {
        -libc::WTERMSIG(status)
    }
}

/// A shared mapping that is never unmapped, of a new file in `directory` or of no file.
fn map(protection: i32, directory: Option<&Path>) -> Host {
    let file = directory.map(|directory| {
        let path = directory.join(format!("driver-contract-{}", process::id()));
        let file = File::options()
            .read(true)
            .write(true)
            .create_new(true)
            .open(&path)
            .expect("create a file");
        fs::remove_file(path)
            .and_then(|()| file.set_len(PAGE as u64))
            .expect("prepare the file");
        file
    });
    let (flags, descriptor) = file
        .as_ref()
        .map_or((MAP_ANONYMOUS, -1), |file| (0, file.as_raw_fd()));
    // SAFETY: the kernel chooses the address, and the mapping stays.
    unsafe {
        let pointer = libc::mmap(
            ptr::null_mut(),
            PAGE,
            protection,
            MAP_SHARED | flags,
            descriptor,
            0,
        );
        assert_ne!(pointer, libc::MAP_FAILED, "cannot map");
        Host::from_raw(pointer.cast(), PAGE)
    }
}

pub fn checks() -> Vec<Check> {
    let mut checks = vec![
        Check::new("cuInit in a fork made after harmless calls", "0", || {
            let _ = (cuda::driver_version(), cuda::device_count());
            answer!(in_fork(|| cuda::init(0)))
        }),
        Check::new("in a fork made after cuInit: cuInit; count", "3 3", || {
            cuda::init(0)?;
            answer!(
                in_fork(|| cuda::init(0)),
                in_fork(|| cuda::device_count().map(drop))
            )
        }),
        Check::new("the host reads a device address", "signal 11", || {
            let device = start_with_memory(7)?;
            // SAFETY: this only keeps the crash from dumping a whole GPU process.
            unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0_usize) };
            // SAFETY: the read faults, or else the platform lets the host read this memory.
            answer!(unsafe { (device as *const u8).read_volatile() })
        })
        .unused(),
    ];
    checks.extend(mappings().into_iter().map(|check| check.when(can_register)));
    checks
}

fn mappings() -> Vec<Check> {
    vec![
        Check::new(
            "register: POSIX shared memory; anonymous shared memory",
            "0 0",
            || {
                cuda::start(0)?;
                answer!(
                    code(map(READ_WRITE, Some(Path::new("/dev/shm"))).register(1)),
                    code(map(READ_WRITE, None).register(1))
                )
            },
        ),
        Check::new("a forked child maps registered memory", "false", || {
            cuda::start(0)?;
            let host = map(READ_WRITE, Some(Path::new("/dev/shm")));
            host.register(1)?;
            // SAFETY: this kind of msync only checks the range.
            let check = || unsafe { libc::msync(host.address() as _, PAGE, libc::MS_ASYNC) };
            answer!(in_fork(|| (check() == 0).then_some(()).ok_or(1)) == 0)
        })
        .choice(),
        // A choice, because the directory need not be on a disk.
        Check::new("register a shared file in /var/tmp", "1", || {
            cuda::start(0)?;
            answer!(code(
                map(READ_WRITE, Some(Path::new("/var/tmp"))).register(1)
            ))
        })
        .choice(),
        Check::new(
            "register read-only memory: without flag 8; with it",
            "1 0",
            || {
                cuda::start(0)?;
                answer!(
                    code(map(PROT_READ, None).register(1)),
                    code(map(PROT_READ, None).register(1 | 8))
                )
            },
        )
        .unused(),
        Check::new("register inaccessible memory", "1", || {
            cuda::start(0)?;
            answer!(code(map(libc::PROT_NONE, None).register(1)))
        }),
        Check::new(
            "register new memory where a registered mapping was",
            "712",
            || {
                cuda::start(0)?;
                let host = map(READ_WRITE, None);
                host.register(1)?;
                // SAFETY: this replaces only the mapping made above.
                unsafe {
                    libc::mmap(
                        host.address() as _,
                        PAGE,
                        READ_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS | libc::MAP_FIXED,
                        -1,
                        0,
                    )
                };
                answer!(code(host.register(1)))
            },
        ),
    ]
}
