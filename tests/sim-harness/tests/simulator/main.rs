//! Shows that each of the simulator's rules bites, and that correct code passes them all.
//! The result codes of single calls are checked by the driver contract.

#![cfg(target_os = "linux")]

mod capture;
mod clients;
mod contract;
mod faults;
mod ipc;
mod lateness;
mod machines;
mod registration;
mod reports;

use sim_harness::cuda::{self, Stream};
use sim_harness::{Peer, Profile, Simulator, run_and_check};
use test_support::program;

const MIB: usize = 1 << 20;
const PAGE: usize = 1 << 16;
const JUNK: u8 = 0xa5;
const CONTRACT: &str = env!("CARGO_BIN_EXE_driver-contract");

/// Runs `body`, which must pass and break exactly the rules in `kinds`. It may leak.
fn expect_on(machine: impl Into<Simulator>, kinds: &[&str], body: impl FnOnce()) {
    run_and_check([machine], body, |outcome| {
        outcome.assert_passed();
        let violations = outcome.report.violations();
        let mut broken: Vec<&str> = violations
            .iter()
            .map(|violation| violation.kind.as_str())
            .collect();
        broken.dedup();
        assert_eq!(broken, kinds, "{violations:#?}");
    });
}

fn expect(kinds: &[&str], body: impl FnOnce()) {
    expect_on(Profile::Discrete, kinds, body);
}

/// Starts the driver, and gives 2 MiB of new device memory and a side stream.
fn start() -> (u64, Stream) {
    cuda::start(0).unwrap();
    (cuda::alloc(2 * MIB).unwrap(), cuda::side_stream().unwrap())
}

fn first_byte(address: u64, stream: Stream) -> u8 {
    cuda::read(address, 1, stream).unwrap()[0]
}

/// A second process on this machine, with a context. `variables` change its environment.
fn peer_with(variables: &[(&str, &str)]) -> Peer {
    let mut peer = Peer::spawn(
        program(CONTRACT)
            .arg("--peer")
            .envs(variables.iter().copied()),
    );
    peer.start().unwrap();
    peer
}

fn peer() -> Peer {
    peer_with(&[])
}

/// An export of a library, called with pointer-sized arguments. The few integers among them fit.
fn call<const N: usize>(address: *const (), arguments: [usize; N]) -> i32 {
    let mut all = [0; 5];
    all[..N].copy_from_slice(&arguments);
    // SAFETY: each caller passes what the export takes, and the C ABI ignores further registers.
    let function = unsafe {
        std::mem::transmute::<*const (), extern "C" fn(usize, usize, usize, usize, usize) -> i32>(
            address,
        )
    };
    function(all[0], all[1], all[2], all[3], all[4])
}

fn driver_call<const N: usize>(name: &str, arguments: [usize; N]) -> i32 {
    call(cuda::symbol(name).unwrap(), arguments)
}

fn out<T>(value: &mut T) -> usize {
    std::ptr::from_mut(value) as usize
}
