//! Memory and events shared between real processes.

use std::{fs, mem};

use sim_harness::cuda::{self, Host, Stream};
use sim_harness::{Profile, Report, Simulator};

use crate::{JUNK, MIB, driver_call, expect, expect_on, first_byte, out, peer, peer_with, start};

#[test]
fn freeing_after_the_last_close_is_accepted() {
    expect(&[], || {
        let ((device, _), mut peer) = (start(), peer());
        peer.open(cuda::export(device).unwrap()).unwrap();
        assert_eq!(Report::current().process(peer.id()).live("import"), 1);
        peer.close().unwrap();
        cuda::free(device).unwrap();
    });
}

#[test]
fn freeing_before_the_last_close_is_caught() {
    expect(&["free-before-close"], || {
        let ((device, _), mut peer) = (start(), peer());
        let handle = cuda::export(device).unwrap();
        peer.open(handle).and(peer.open(handle)).unwrap();
        peer.close().unwrap();
        cuda::free(device).unwrap();
    });
}

#[test]
fn releasing_the_context_before_a_close_is_caught() {
    expect(&["free-before-close"], || {
        let ((device, _), mut peer) = (start(), peer());
        peer.open(cuda::export(device).unwrap()).unwrap();
        cuda::release(0).unwrap();
    });
}

#[test]
fn a_killed_importer_counts_as_closed_before_it_is_reaped() {
    expect(&[], || {
        let ((device, _), mut peer) = (start(), peer());
        peer.open(cuda::export(device).unwrap()).unwrap();
        // SAFETY: the peer is this test's child, and `waitid` leaves it to be reaped on drop.
        unsafe {
            libc::kill(peer.id() as i32, libc::SIGKILL);
            assert_eq!(
                libc::waitid(
                    libc::P_PID,
                    peer.id(),
                    &mut mem::zeroed(),
                    libc::WEXITED | libc::WNOWAIT
                ),
                0
            );
        }
        cuda::free(device).unwrap();
    });
}

#[test]
fn using_memory_after_its_exporter_died_is_caught_and_permanent() {
    expect(&["exporter-gone"], || {
        let ((own, stream), mut peer) = (start(), peer());
        let device = cuda::open(peer.export(7).unwrap(), 1).unwrap();
        assert_eq!(first_byte(device, stream), 7);
        drop(peer);
        assert_eq!(cuda::read(device, 1, stream), Err(700));
        assert_eq!(cuda::read(own, 1, stream), Err(700));
    });
}

#[test]
fn using_an_event_that_its_exporter_destroyed_is_caught() {
    expect_on(Profile::Orin, &["exporter-gone"], || {
        let (_, mut peer) = (start(), peer());
        peer.export(0).unwrap();
        let event = cuda::open_event(peer.write_behind_gate(1).unwrap()).unwrap();
        peer.destroy_event().unwrap();
        assert_eq!(cuda::synchronize_event(event), Err(400));
    });
}

#[test]
fn a_write_that_nobody_waited_for_is_not_seen_by_the_peer() {
    expect(&[], || {
        let ((device, stream), mut peer) = (start(), peer());
        peer.open(cuda::export(device).unwrap()).unwrap();
        cuda::fill(device, 1, 1, stream).unwrap();
        assert_eq!(peer.read(), Ok(JUNK));
        cuda::synchronize(stream).unwrap();
        assert_eq!(peer.read(), Ok(1));
    });
}

#[test]
fn a_peer_that_overwrites_what_is_still_to_be_read_is_caught() {
    expect(&["source-changed"], || {
        let ((device, stream), mut peer) = (start(), peer());
        peer.open(cuda::export(device).unwrap()).unwrap();
        Host::pinned(1, 0)
            .unwrap()
            .download(device, stream)
            .unwrap();
        peer.write_behind_gate(1)
            .and(peer.open_gate())
            .and(peer.read())
            .unwrap();
        cuda::synchronize(stream).unwrap();
    });
}

#[test]
fn exporting_an_odd_size_is_caught() {
    expect(&["export-size"], || {
        start();
        cuda::export(cuda::alloc(3 * MIB).unwrap()).unwrap();
    });
}

#[test]
fn virtual_memory_can_be_copied_but_not_exported() {
    expect(&[], || {
        start();
        let (mut memory, mut address, len) = (0_usize, 0_usize, 2 * MIB);
        let (mut properties, mut grant) = ([1, 0, 1, 0, 0, 0, 0, 0], [1, 0, 3]);
        assert_eq!(
            driver_call(
                "cuMemCreate",
                [out(&mut memory), len, out(&mut properties), 0]
            ),
            0
        );
        assert_eq!(
            driver_call("cuMemAddressReserve", [out(&mut address), len, 0, 0, 0]),
            0
        );
        assert_eq!(driver_call("cuMemMap", [address, len, 0, memory, 0]), 0);
        assert_eq!(cuda::write(address as u64, &[4]), Err(1));
        assert_eq!(
            driver_call("cuMemSetAccess", [address, len, out(&mut grant), 1]),
            0
        );
        cuda::write(address as u64, &[4]).unwrap();
        assert_eq!(first_byte(address as u64, Stream::LEGACY), 4);
        assert_eq!(cuda::export(address as u64), Err(1));
        assert_eq!(driver_call("cuMemAddressFree", [address, len]), 1);
        assert_eq!(driver_call("cuMemUnmap", [address, len]), 0);
        assert_eq!(driver_call("cuMemAddressFree", [address, len]), 0);
        assert_eq!(driver_call("cuMemRelease", [memory]), 0);
    });
}

#[test]
fn a_handle_opens_only_where_its_device_is_visible() {
    expect_on(
        Simulator::new(Profile::TwoGpus).visible_devices("1,0"),
        &[],
        || {
            let handle = cuda::export(start().0).unwrap();
            let open_with = |list| {
                peer_with(&[("CUDA_VISIBLE_DEVICES", list)])
                    .open(handle)
                    .map(drop)
            };
            assert_eq!(["1", "0,1", "0"].map(open_with), [Ok(()), Ok(()), Err(217)]);
        },
    );
}

#[test]
fn a_handle_does_not_cross_mig_instances() {
    expect_on(Profile::Mig, &[], || {
        let handle = cuda::export(start().0).unwrap();
        let open_on = |instance| {
            let name = Profile::Mig.facts().uuid_text(instance);
            peer_with(&[("CUDA_VISIBLE_DEVICES", &name)])
                .open(handle)
                .map(drop)
        };
        assert_eq!([0, 1].map(open_on), [Ok(()), Err(217)]);
    });
}

#[test]
fn nothing_that_a_kill_could_leave_behind_has_a_name() {
    expect(&[], || {
        let mut peer = peer();
        peer.export(1).and(peer.write_behind_gate(2)).unwrap();
        let descriptors = fs::read_dir(format!("/proc/{}/fd", peer.id())).unwrap();
        let targets = descriptors.map(|entry| {
            fs::read_link(entry.unwrap().path())
                .unwrap()
                .display()
                .to_string()
        });
        let maps = fs::read_to_string(format!("/proc/{}/maps", peer.id())).unwrap();
        let shared: Vec<&str> = maps
            .lines()
            .filter(|line| line.contains(" rw-s "))
            .collect();
        assert_eq!(
            targets
                .filter(|target| target.starts_with("/memfd:"))
                .count(),
            2
        );
        assert_eq!(shared.len(), 3, "{shared:#?}");
        assert!(
            shared
                .iter()
                .all(|line| line.contains("/memfd:") || line.ends_with(".report")),
            "{shared:#?}"
        );
    });
}
