//! Registered memory must stay mapped, and stay registered while it is in use.

use std::ptr;

use sim_harness::cuda::{self, Host};
use sim_harness::{Process, Profile, Simulator};

use crate::{JUNK, MIB, PAGE, expect, expect_on, first_byte, start};

/// New shared pages, at `address` unless that is zero.
fn map(address: u64) -> Host {
    let flags =
        libc::MAP_SHARED | libc::MAP_ANONYMOUS | if address == 0 { 0 } else { libc::MAP_FIXED };
    // SAFETY: a fixed address is that of an earlier mapping made here, and only the driver touches these.
    unsafe {
        let pointer = libc::mmap(
            address as _,
            PAGE,
            libc::PROT_READ | libc::PROT_WRITE,
            flags,
            -1,
            0,
        );
        assert_ne!(pointer, libc::MAP_FAILED);
        Host::from_raw(pointer.cast(), PAGE)
    }
}

fn registered_mapping() -> Host {
    let host = map(0);
    host.register(1).unwrap();
    host
}

fn unmap(host: Host) {
    // SAFETY: the mapping comes from `map`, and the simulator looks before it touches.
    assert_eq!(unsafe { libc::munmap(host.address() as _, PAGE) }, 0);
}

#[test]
fn draining_then_unregistering_then_unmapping_is_accepted() {
    expect(&[], || {
        let ((device, stream), host) = (start(), registered_mapping());
        host.upload(device, stream).unwrap();
        cuda::synchronize_context().unwrap();
        host.unregister().unwrap();
        unmap(host);
        assert_eq!(first_byte(device, stream), 0);
    });
}

#[test]
fn unmapping_before_unregistering_is_caught() {
    expect(&["unmapped"], || {
        let (_, host) = (start(), registered_mapping());
        unmap(host);
        host.unregister().unwrap();
    });
}

#[test]
fn mapping_something_else_over_a_registration_is_caught_at_exit() {
    expect(&["unmapped"], || {
        let (_, host) = (start(), registered_mapping());
        map(host.address());
        assert_eq!(Process::current().violations, []);
    });
}

#[test]
fn unmapping_the_source_of_a_pending_copy_is_caught() {
    expect(&["unmapped"], || {
        let ((device, stream), host) = (start(), registered_mapping());
        host.upload(device, stream).unwrap();
        unmap(host);
        assert_eq!(first_byte(device, stream), JUNK);
        assert!(
            Process::current().violations[0]
                .message
                .contains("before the copy ran")
        );
    });
}

#[test]
fn unregistering_or_freeing_with_a_copy_pending_is_caught() {
    expect(&["work-pending"], || {
        let (device, stream) = start();
        let (registered, allocated) = (registered_mapping(), Host::pinned(PAGE, 0).unwrap());
        registered
            .upload(device, stream)
            .and(allocated.download(device, stream))
            .unwrap();
        registered.unregister().unwrap();
        // SAFETY: the simulator finishes the copy first, and nothing else uses the memory.
        unsafe { allocated.free() }.unwrap();
        assert_eq!(Process::current().violations.len(), 2);
    });
}

#[test]
fn only_mapped_host_memory_can_be_registered() {
    expect(&[], || {
        let (device, _) = start();
        for pointer in [ptr::null(), device as *const u8] {
            // SAFETY: the driver refuses the range without touching it.
            assert_eq!(unsafe { Host::from_raw(pointer, PAGE) }.register(1), Err(1));
        }
    });
}

#[test]
fn the_pin_budget_counts_only_live_registrations() {
    expect_on(Simulator::new(Profile::Wsl).pin_budget(MIB), &[], || {
        start();
        let (first, second) = (Host::registered(MIB, 0).unwrap(), Host::pageable(PAGE, 0));
        assert_eq!(second.register(1), Err(2));
        Host::pinned(MIB, 0).unwrap();
        first.unregister().unwrap();
        assert_eq!(second.register(1), Ok(()));
    });
}

#[test]
fn only_portable_memory_is_pinned_for_a_second_device() {
    expect_on(Profile::TwoGpus, &[], || {
        start();
        let (portable, local) = (
            Host::registered(PAGE, 0).unwrap(),
            Host::pageable(2 * PAGE, 0),
        );
        local.register(0).unwrap();
        cuda::start(1).unwrap();
        let (device, stream) = (cuda::alloc(MIB).unwrap(), cuda::side_stream().unwrap());
        portable
            .upload(device, stream)
            .and(local.upload(device, stream))
            .unwrap();
        let bytes = ["bytes.upload-pinned", "bytes.upload-pageable"]
            .map(|key| Process::current().counter(key));
        assert_eq!(bytes, [PAGE as u64, 2 * PAGE as u64]);
    });
}
