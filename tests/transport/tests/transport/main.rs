//! Channels and arenas, used from real processes.

mod arenas;
mod broadcast;
#[cfg(target_os = "linux")]
mod constrained;
mod event_loops;
#[cfg(target_os = "linux")]
mod forks;
mod holding;
mod lanes;
#[cfg(target_os = "linux")]
mod leftovers;
mod limits;
mod pool;
mod queue;
mod store;
mod values;
mod waiting;
#[cfg(windows)]
mod windows;

use pinlane::{Batch, Event, LaneId, Receiver, ReceiverOptions, Sender};
use test_support::{Child, PATIENCE, Role, pattern};

const MIB: usize = 1 << 20;

fn bind(options: ReceiverOptions) -> Receiver {
    options.bind(&pinlane::unique_name()).unwrap()
}

/// Both ends of a lane in this process.
fn pair(options: ReceiverOptions) -> (Receiver, Sender) {
    let receiver = bind(options);
    let sender = Sender::connect(receiver.name()).unwrap();
    (receiver, sender)
}

/// A process that sends the patterned batches `0..count` and closes.
fn sending(receiver: &Receiver, count: u64, len: usize) -> Role {
    Role::new(
        &[receiver.name(), &count.to_string(), &len.to_string()],
        |args| {
            let mut sender = Sender::connect(args[0]).unwrap();
            for seed in 0..args[1].parse().unwrap() {
                pattern::send(&mut sender, seed, args[2].parse().unwrap()).unwrap();
            }
        },
    )
}

/// A process that has sent one batch and is halfway through a second.
fn caught_writing(receiver: &Receiver, len: usize) -> Child {
    let mut child = Role::new(&[receiver.name(), &len.to_string()], |args| {
        let (mut sender, len) = (Sender::connect(args[0]).unwrap(), args[1].parse().unwrap());
        pattern::send(&mut sender, 7, len).unwrap();
        let mut batch = sender.batch().unwrap();
        batch.tensor::<u8>("data", [len]).unwrap()[..len / 2].fill(1);
        test_support::tell_parent("writing");
        test_support::hang();
    })
    .spawn();
    assert_eq!(child.hear(), "writing");
    child
}

#[track_caller]
fn recv(receiver: &mut Receiver) -> Batch {
    receiver.recv_within(PATIENCE).unwrap()
}

#[track_caller]
fn joined(receiver: &mut Receiver) -> LaneId {
    match receiver.next_change(PATIENCE).unwrap() {
        Event::Joined(lane) => lane,
        other => panic!("{other:?}"),
    }
}

/// Sends a batch to this process, and checks it.
#[track_caller]
fn pass(receiver: &mut Receiver, sender: &mut Sender, seed: u64, len: usize) -> Batch {
    pattern::send(sender, seed, len).unwrap();
    let batch = recv(receiver);
    assert_eq!(pattern::check(&batch), seed);
    batch
}
