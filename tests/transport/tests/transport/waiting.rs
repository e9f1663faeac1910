//! Back-pressure, deadlines and interrupts.

use crate::*;
use pinlane::{ErrorKind, Layout, Value, Wait};
use std::time::{Duration, Instant};
use test_support::assert_error;

const BRIEF: Duration = Duration::from_millis(20);

#[test]
fn back_pressure_counts_batches_in_flight_and_not_those_held() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new().in_flight(2));
    (0..2).for_each(|seed| pattern::send(&mut sender, seed, 100).unwrap());
    assert!(sender.try_batch().unwrap().is_none());
    assert_error(
        sender.batch_within(BRIEF),
        ErrorKind::Timeout,
        &["limit is 2"],
    );

    let held = recv(&mut receiver);
    let mut batch = sender.try_batch().unwrap().unwrap();
    pattern::write(&mut batch, 2, 100).unwrap();
    batch.send().unwrap();
    let seeds =
        [held, recv(&mut receiver), recv(&mut receiver)].map(|batch| pattern::check(&batch));
    assert_eq!(seeds, [0, 1, 2]);
}

#[test]
fn a_send_that_times_out_keeps_its_value() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new().in_flight(1));
    sender.send(Value::None).unwrap();
    let mut tensor = sender
        .reserve(Layout::of::<u8>([3]).unwrap(), PATIENCE)
        .unwrap();
    tensor.write_at(0, b"abc").unwrap();
    let mut value = Value::from(tensor);
    assert_error(
        sender.send_within(&mut value, BRIEF),
        ErrorKind::Timeout,
        &[],
    );
    recv(&mut receiver);
    sender.send_within(&mut value, Wait::Never).unwrap();
    assert!(value.is_none());
    assert_eq!(
        recv(&mut receiver)
            .value()
            .as_tensor()
            .unwrap()
            .as_bytes()
            .unwrap(),
        b"abc"
    );
}

#[test]
fn a_reserve_that_will_not_wait_succeeds_when_repeated() {
    let (_receiver, mut sender) = pair(ReceiverOptions::new());
    let mut reserve = || sender.reserve(Layout::of::<u8>([MIB]).unwrap(), Wait::Never);
    test_support::eventually(|| match reserve() {
        Ok(tensor) => tensor.layout().byte_len() == MIB,
        Err(error) => error.kind() != ErrorKind::Timeout && panic!("{error}"),
    });
}

#[test]
fn a_deadline_is_not_cut_short() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    let deadline = Instant::now() + BRIEF;
    assert_error(
        receiver.recv_within(deadline),
        ErrorKind::Timeout,
        &["1 open lane"],
    );
    assert!(Instant::now() >= deadline);
    assert_error(sender.recv_message(BRIEF), ErrorKind::Timeout, &[]);
    assert_eq!(Wait::from(Duration::MAX), Wait::Forever);
}

#[test]
fn an_interrupt_ends_one_wait_on_either_side() {
    let (mut receiver, mut sender) = pair(ReceiverOptions::new());
    let interrupters = [receiver.interrupter(), sender.interrupter()];
    std::thread::spawn(move || {
        for interrupter in interrupters {
            std::thread::sleep(BRIEF);
            interrupter.interrupt();
        }
    });
    assert_error(receiver.recv(), ErrorKind::Interrupted, &[]);
    assert_error(
        sender.recv_message(Wait::Forever),
        ErrorKind::Interrupted,
        &[],
    );
    assert_error(receiver.recv_within(BRIEF), ErrorKind::Timeout, &[]);
    pass(&mut receiver, &mut sender, 1, 10);
}

#[cfg(unix)]
#[test]
fn a_signal_ends_a_wait_only_when_asked_to() {
    let mut child = Role::new(&[], |_| {
        extern "C" fn ignore(_: i32) {}
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGUSR1, ignore as *const () as usize) };
        test_support::tell_parent("ready");
        let mut receiver = bind(ReceiverOptions::new().interrupt_on_signal(true));
        assert_error(receiver.recv(), ErrorKind::Interrupted, &["signal"]);
        let mut receiver = bind(ReceiverOptions::new());
        assert_error(receiver.recv_within(10 * BRIEF), ErrorKind::Timeout, &[]);
    })
    .spawn();
    child.hear();
    let pid = child.id() as i32;
    test_support::eventually(|| {
        child.signal(libc::SIGUSR1);
        // SAFETY: all zeros is a valid buffer, and with these flags the child is left unreaped.
        unsafe {
            let mut info: libc::siginfo_t = std::mem::zeroed();
            libc::waitid(
                libc::P_PID,
                pid as _,
                &mut info,
                libc::WEXITED | libc::WNOHANG | libc::WNOWAIT,
            );
            info.si_signo != 0
        }
    });
    child.finish();
}

/// A process that has bound the name and receives nothing.
fn bound_elsewhere(name: &str) -> Child {
    let mut child = Role::new(&[name], |args| {
        let _receiver = ReceiverOptions::new().in_flight(100).bind(args[0]).unwrap();
        test_support::tell_parent("bound");
        test_support::hang();
    })
    .spawn();
    child.hear();
    child
}

#[test]
fn a_stopped_receiver_holds_up_no_call_that_may_not_wait() {
    let name = pinlane::unique_name();
    let mut child = bound_elsewhere(&name);
    let mut sender = Sender::connect(&name).unwrap();
    test_support::process::pause(child.id());
    // Threads stop one by one, so the first calls may still be answered.
    let at_once = pinlane::SenderOptions::new().timeout(Wait::Never);
    test_support::eventually(|| at_once.connect(&name).is_err());
    let words = ["did not answer"];
    assert_error(at_once.connect(&name), ErrorKind::Timeout, &words);
    let mut batch = sender.try_batch().unwrap().unwrap();
    assert_error(batch.tensor::<u8>("data", [10]), ErrorKind::Timeout, &words);
    drop(batch);
    let layout = Layout::of::<u8>([MIB]).unwrap();
    assert_error(sender.reserve(layout, BRIEF), ErrorKind::Timeout, &words);
    child.kill();
}

#[test]
fn a_send_with_room_fails_once_the_receiver_has_been_dead_for_100_ms() {
    let name = pinlane::unique_name();
    let mut child = bound_elsewhere(&name);
    let mut sender = Sender::connect(&name).unwrap();
    pattern::send(&mut sender, 1, 10).unwrap();
    child.kill();
    std::thread::sleep(Duration::from_millis(100));
    assert_error(pattern::send(&mut sender, 2, 10), ErrorKind::PeerDied, &[]);
}
