//! Narrow races, made certain by pausing one side at a step. Each test is a process of its own,
//! since a process has one hook.

use pinlane::faults::{self, Step};
use pinlane::{Event, Layout, Receiver, ReceiverOptions, Sender, Wait};
use std::sync::Mutex;
use std::time::Duration;
use test_support::{PATIENCE, Role, pattern};

type Interlude = Box<dyn FnOnce() + Send>;

/// Runs `interlude` the next time that any thread reaches `step`.
fn at_next(step: Step, interlude: impl FnOnce() + Send + 'static) {
    static NEXT: Mutex<Option<(Step, Interlude)>> = Mutex::new(None);
    *NEXT.lock().unwrap() = Some((step, Box::new(interlude)));
    faults::on_step(|reached| {
        let due = NEXT.lock().unwrap().take_if(|(step, _)| *step == reached);
        due.into_iter().for_each(|(_, interlude)| interlude());
    });
}

fn bytes(len: usize) -> Layout {
    Layout::of::<u8>([len]).unwrap()
}

#[test]
fn an_arena_that_is_revoked_during_a_reservation_is_not_lent_while_it_can_be_written() {
    Role::new(&[], |_| {
        static RECEIVER: Mutex<Option<Receiver>> = Mutex::new(None);
        let name = pinlane::unique_name();
        let mut receiver = Receiver::bind(&name).unwrap();
        let mut first = Sender::connect(&name).unwrap();
        let Ok(Event::Joined(lane)) = receiver.next_event(PATIENCE) else {
            panic!("no lane");
        };
        let mut unsent = first.reserve(bytes(1000), PATIENCE).unwrap();
        *RECEIVER.lock().unwrap() = Some(receiver);
        // The service thread has been round its loop once it has admitted two more lanes.
        let settle = |name: &str| (0..2).for_each(|_| drop(Sender::connect(name).unwrap()));
        let channel = name.clone();
        at_next(Step::BlockFound, move || {
            RECEIVER.lock().unwrap().as_mut().unwrap().disconnect(lane);
            settle(&channel);
        });
        assert!(first.reserve(bytes(1000), PATIENCE).is_err());
        drop(first);
        settle(&name);

        pattern::send(&mut Sender::connect(&name).unwrap(), 1, 1000).unwrap();
        let batch = RECEIVER.lock().unwrap().take().unwrap().recv().unwrap();
        unsent.as_bytes_mut().unwrap().fill(0);
        assert_eq!(pattern::check(&batch), 1);
    })
    .run();
}

#[test]
fn an_arena_that_is_recalled_while_on_offer_can_be_lent_again_at_once() {
    Role::new(&[], |_| {
        const LIMIT: usize = 1 << 20;
        let options = ReceiverOptions::new().memory_limit(LIMIT);
        let mut receiver = options.bind(&pinlane::unique_name()).unwrap();
        let connect = || Sender::connect(receiver.name()).unwrap();
        let (mut first, mut second, mut greedy) = (connect(), connect(), connect());
        drop(first.reserve(bytes(LIMIT), PATIENCE).unwrap());
        pattern::send(&mut first, 1, LIMIT / 2).unwrap();
        let held = receiver.recv().unwrap();
        // This ask has to wait, which puts the pool under pressure. The next one gets an offer.
        assert!(greedy.reserve(bytes(LIMIT), Wait::Never).is_err());
        let (offered, wait) = std::sync::mpsc::channel();
        let settle = || (0..2).for_each(|_| drop(Sender::connect(receiver.name()).unwrap()));
        settle();
        // The offer waits, or the call that asks for it might take it up at its second look.
        let (has_given_up, given_up) = std::sync::mpsc::channel();
        at_next(Step::LoanOpened, move || {
            given_up.recv().unwrap();
            offered.send(()).unwrap();
        });
        assert!(second.reserve(bytes(LIMIT / 4), Wait::Never).is_err());
        has_given_up.send(()).unwrap();
        wait.recv_timeout(PATIENCE).unwrap();

        // No time need pass: an offer that is void must not be waited out.
        let (lent, wait) = std::sync::mpsc::channel();
        at_next(Step::LoanOpened, move || lent.send(()).unwrap());
        drop(held);
        settle();
        wait.recv_timeout(Duration::ZERO).unwrap();
    })
    .run();
}
