//! Publishers, subscribers, putters, getters and queues that are killed or stopped at each step.

use pinlane::faults::{Step, on_step};
use pinlane::internal::{Putter, Queue, queue_getter};
use pinlane::{
    Batch, ErrorKind, Layout, Map, Publisher, PublisherOptions, Result, Subscriber,
    SubscriberOptions, Value, unique_name,
};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::SeqCst};
use std::thread;
use test_support::{Child, PATIENCE, Role, eventually, hear_parent, linux, pattern, tell_parent};

const HANDSHAKE: [Step; 2] = [Step::Connected, Step::Greeted];
const END_OF_STREAM: [ErrorKind; 2] = [ErrorKind::Closed, ErrorKind::PeerDied];

/// Runs a test in a process that has a `/dev/shm` of its own, if it can.
fn run_alone(body: fn(&[&str])) {
    let wrapper = linux::with_own_shm("256m");
    match linux::can_run(&wrapper) {
        true => Role::new(&["own"], body).under(&wrapper).run(),
        false => Role::new(&["shared"], body).run(),
    }
}

/// A blow: a kill or a stop, when a step is reached for the `nth` time.
#[derive(Clone, Copy, Debug)]
struct Blow {
    step: Step,
    nth: usize,
    is_kill: bool,
}

/// Tries each blow, and requires that nothing is left after it.
fn for_each_blow(args: &[&str], steps: &[Step], mut case: impl FnMut(Blow)) {
    use Step::*;
    let census = || (linux::descriptors(), linux::threads(), linux::mappings());
    let before = census();
    for &step in steps {
        let recurs = matches!(
            step,
            Offering
                | Offered
                | HoldDropping
                | OfferRead
                | OfferTaken
                | Released
                | BlockFound
                | BatchWritten
                | BatchPublished
        );
        for nth in [1, 4].into_iter().take(1 + usize::from(recurs)) {
            for is_kill in [true, false] {
                let blow = Blow { step, nth, is_kill };
                let _note = Note(blow);
                case(blow);
                eventually(|| census() == before);
                if args[0] == "own" {
                    assert_eq!(linux::shm_bytes(), 0, "shared pages are left");
                    pinlane::clean().unwrap();
                    assert_eq!(linux::shm_names(), [""; 0], "names are left");
                }
            }
        }
    }
}

/// Names the blow at which a test failed.
struct Note(Blow);

impl Drop for Note {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("at {:?}", self.0);
        }
    }
}

impl Blow {
    /// Starts a victim. Its body must call [`arm`], and its own arguments start at index 2.
    fn aim(self, args: &[&str], body: fn(&[&str])) -> Child {
        let (step, nth) = ((self.step as u8).to_string(), self.nth.to_string());
        Role::new(&[&[&*step, &*nth], args].concat(), body).spawn()
    }

    /// Waits until the victim is at its step, and stops or kills it. Returns what it said before.
    fn strike(self, victim: &mut Child) -> Vec<String> {
        let said = Vec::from_iter(std::iter::from_fn(|| {
            Some(victim.hear()).filter(|it| it != "held")
        }));
        match self.is_kill {
            true => victim.kill(),
            false => victim.signal(libc::SIGSTOP),
        }
        said
    }

    fn lift(self, victim: &mut Child) {
        if !self.is_kill {
            victim.signal(libc::SIGCONT);
            victim.tell("go on");
        }
    }
}

fn arm(args: &[&str]) {
    static HOLD_AT: OnceLock<(u8, usize)> = OnceLock::new();
    static TIMES: AtomicUsize = AtomicUsize::new(1);
    HOLD_AT.get_or_init(|| (args[0].parse().unwrap(), args[1].parse().unwrap()));
    on_step(|reached| {
        let &(step, nth) = HOLD_AT.get().unwrap();
        if reached as u8 == step && TIMES.fetch_add(1, SeqCst) == nth {
            tell_parent("held");
            hear_parent();
        }
    });
}

fn len_of(seed: u64) -> usize {
    [100, 5000, 70_000][seed as usize % 3]
}

fn publish(publisher: &mut Publisher, seed: u64) {
    let mut batch = publisher.batch_within(PATIENCE).unwrap();
    pattern::write(&mut batch, seed, len_of(seed)).unwrap();
    batch.send().unwrap();
}

fn put(putter: &mut Putter, seed: u64) -> Result<()> {
    let layout = Layout::of::<u8>([len_of(seed)])?;
    let (mut data, mut item) = (putter.memory().reserve(layout, PATIENCE)?, Map::new());
    pattern::fill(data.as_bytes_mut()?, seed);
    item.insert("data", data)?;
    item.insert("seed", Value::Int(seed as i64))?;
    putter.put(&mut Value::Map(item), PATIENCE)
}

/// Reads the batches from 0 on to the end of the stream. Returns the first and the last of them.
fn read_all(subscriber: &mut Subscriber) -> Vec<Batch> {
    let mut kept = Vec::new();
    for seed in 0.. {
        match subscriber.recv_within(PATIENCE) {
            Ok(batch) => {
                assert_eq!(pattern::check(&batch), seed);
                kept.truncate(1);
                kept.push(batch);
            }
            Err(end) if END_OF_STREAM.contains(&end.kind()) => break,
            Err(error) => panic!("{error}"),
        }
    }
    kept
}

fn strike_subscriber(blow: Blow, mode: &str) {
    let options = PublisherOptions::new().keep_latest(false);
    let mut publisher = options.bind(&unique_name()).unwrap();
    let mut bystander = Subscriber::connect(publisher.name()).unwrap();
    let (sent, is_over) = (AtomicU64::new(0), AtomicBool::new(false));
    let mut victim = blow.aim(&[publisher.name(), mode], |args| {
        arm(args);
        let options = SubscriberOptions::new().latest(args[3] == "latest");
        let mut subscriber = options.connect(args[2]).unwrap();
        let mut held = subscriber.recv().unwrap();
        for _ in 0..10 {
            let next = subscriber.recv().unwrap();
            let step = pattern::check(&next) - pattern::check(&held);
            assert!(step == 1 || (step > 1 && args[3] == "latest"));
            held = next;
        }
    });
    thread::scope(|scope| {
        scope.spawn(|| {
            while let batch = bystander.recv_within(PATIENCE).unwrap()
                && !batch.value().is_none()
            {
                assert_eq!(pattern::check(&batch), sent.fetch_add(1, SeqCst));
            }
        });
        scope.spawn(|| {
            // Bounded, so that a failure on the main thread ends the test.
            for seed in (0..200_000).take_while(|_| !is_over.load(SeqCst)) {
                publish(&mut publisher, seed);
                thread::sleep(std::time::Duration::from_micros(300));
            }
            publisher.send(Value::None).unwrap();
        });
        blow.strike(&mut victim);
        let at_strike = sent.load(SeqCst);
        let goes_on = || eventually(|| sent.load(SeqCst) > at_strike + 20);
        if blow.is_kill || mode == "latest" {
            goes_on();
        }
        blow.lift(&mut victim);
        assert_eq!(victim.wait().success(), !blow.is_kill);
        goes_on();
        is_over.store(true, SeqCst);
    });
    eventually(|| publisher.subscribers() == 1 && publisher.stats().held_bytes == 0);
}

#[test]
fn a_subscriber_that_is_killed_or_stopped_loses_nobody_a_byte_and_its_holds_come_back() {
    run_alone(|args| {
        let steps = Step::READER.iter().filter(|&&it| it != Step::ItemAsked);
        let steps = Vec::from_iter(steps.chain(&HANDSHAKE).copied());
        for mode in ["every", "latest"] {
            for_each_blow(args, &steps, |blow| strike_subscriber(blow, mode));
        }
    });
}

#[test]
fn what_a_killed_or_stopped_publisher_has_sent_arrives_whole() {
    run_alone(|args| {
        use Step::*;
        let own = [
            Accepted,
            Asked,
            ArenaCreated,
            LoanOpened,
            LoanClaimed,
            ArenaOpened,
            ArenaMapped,
            Acknowledged,
            BlockFound,
            BatchWritten,
            BatchPublished,
            ManifestRead,
            Delivered,
            Releasing,
            Returned,
            HandedBack,
            Closing,
            Retiring,
        ];
        for_each_blow(args, &[Step::OWNER, &own].concat(), |blow| {
            let name = unique_name();
            let mut victim = blow.aim(&[&name], |args| {
                let mut publisher = Publisher::bind(args[2]).unwrap();
                arm(args);
                tell_parent("bound");
                publisher.wait_for_subscribers(1, PATIENCE).unwrap();
                for seed in 0..30 {
                    publish(&mut publisher, seed);
                    tell_parent("sent");
                }
            });
            assert_eq!(victim.hear(), "bound");
            let reader = thread::spawn(move || {
                let subscriber = SubscriberOptions::new().wait_for_bind(false).connect(&name);
                subscriber.map_or(Vec::new(), |mut it| read_all(&mut it))
            });
            let sent = blow.strike(&mut victim).len() as u64;
            blow.lift(&mut victim);
            assert_eq!(victim.wait().success(), !blow.is_kill);
            let seeds = Vec::from_iter(reader.join().unwrap().iter().map(pattern::check));
            let arrived = seeds.last().map_or(0, |last| last + 1);
            assert!(arrived >= if blow.is_kill { sent } else { 30 });
        });
    });
}

#[test]
fn a_killed_or_stopped_putter_blocks_nobody_and_its_items_outlive_it() {
    run_alone(|args| {
        let is_sure = |step: &&Step| ![Step::ReleaseRead, Step::SenderSleeping].contains(step);
        let steps = Vec::from_iter(Step::SENDER.iter().filter(is_sure).copied());
        for limit in [0, 12] {
            for_each_blow(args, &steps, |blow| {
                let name = unique_name();
                let _queue = Queue::create(&name, limit).unwrap();
                let mut victim = blow.aim(&[&name], |args| {
                    arm(args);
                    let mut putter = Putter::connect(args[2], false).unwrap();
                    for seed in 0..10 {
                        put(&mut putter, seed).unwrap();
                        tell_parent("put");
                    }
                });
                let done = blow.strike(&mut victim).len();
                put(&mut Putter::connect(&name, false).unwrap(), 100).unwrap();
                let (mut getter, mut seeds) = (queue_getter(&name, false).unwrap(), Vec::new());
                let mut get_all = |seeds: &mut Vec<u64>| {
                    let items = std::iter::from_fn(|| getter.try_recv().unwrap());
                    seeds.extend(items.map(|item| pattern::check(&item)));
                };
                get_all(&mut seeds);
                assert!(seeds.pop() == Some(100) && seeds.len() >= done);
                blow.lift(&mut victim);
                assert_eq!(victim.wait().success(), !blow.is_kill);
                get_all(&mut seeds);
                let count = if blow.is_kill { seeds.len() as u64 } else { 10 };
                assert_eq!(seeds, Vec::from_iter(0..count));
            });
        }
    });
}

#[test]
fn a_killed_or_stopped_getter_takes_no_item_with_it_but_the_one_in_its_hand() {
    run_alone(|args| {
        for_each_blow(args, &[Step::READER, &HANDSHAKE].concat(), |blow| {
            let name = unique_name();
            let _queue = Queue::create(&name, 0).unwrap();
            let mut putter = Putter::connect(&name, false).unwrap();
            (0..30).for_each(|seed| put(&mut putter, seed).unwrap());
            let mut victim = blow.aim(&[&name], |args| {
                arm(args);
                let mut getter = queue_getter(args[2], false).unwrap();
                for _ in 0..6 {
                    let item = getter.recv().unwrap();
                    tell_parent(&pattern::check(&item).to_string());
                }
            });
            let mut said = blow.strike(&mut victim);
            let in_hand = u64::from(blow.step == Step::OfferTaken);
            let mut getter = queue_getter(&name, false).unwrap();
            let left = 30 - said.len() as u64 - in_hand;
            let get = |_| pattern::check(&getter.recv_within(PATIENCE).unwrap());
            let mut seeds = Vec::from_iter((0..left).map(get));
            assert_eq!(putter.size().unwrap(), 0);
            if !blow.is_kill {
                (30..36).for_each(|seed| put(&mut putter, seed).unwrap());
                blow.lift(&mut victim);
                said.extend(victim.output().lines().map(String::from));
                let rest = std::iter::from_fn(|| getter.try_recv().unwrap());
                seeds.extend(rest.map(|item| pattern::check(&item)));
            }
            seeds.extend(said.iter().map(|line| line.parse::<u64>().unwrap()));
            seeds.sort_unstable();
            let lost = (blow.is_kill && in_hand == 1).then_some(blow.nth as u64 - 1);
            let all = 0..if blow.is_kill { 30 } else { 36 };
            assert_eq!(
                seeds,
                Vec::from_iter(all.filter(|&seed| Some(seed) != lost))
            );
        });
    });
}

#[test]
fn the_death_of_a_queues_owner_is_an_error_and_what_was_got_stays_whole() {
    run_alone(|args| {
        let is_at_the_end = [Step::OwnerClosing, Step::Retiring, Step::Closing];
        let steps = Step::OWNER.iter().chain(Step::RECEIVER);
        let steps = steps.filter(|it| !is_at_the_end.contains(it));
        for_each_blow(args, &Vec::from_iter(steps.copied()), |blow| {
            let name = unique_name();
            let mut victim = blow.aim(&[&name], |args| {
                arm(args);
                let _queue = Queue::create(args[2], 2).unwrap();
                tell_parent("made");
                thread::sleep(10 * PATIENCE);
            });
            assert_eq!(victim.hear(), "made");
            let user = thread::spawn(move || {
                let mut kept = Vec::new();
                let mut work = || -> Result<()> {
                    let mut putter = Putter::connect(&name, false)?;
                    let mut getter = queue_getter(&name, false)?;
                    for seed in 0..20 {
                        put(&mut putter, seed)?;
                        kept.truncate(1);
                        kept.push((seed, getter.recv_within(PATIENCE)?));
                    }
                    Ok(())
                };
                let outcome = work().map_err(|error| error.kind());
                assert!(
                    kept.iter()
                        .all(|(seed, item)| pattern::check(item) == *seed)
                );
                outcome
            });
            blow.strike(&mut victim);
            blow.lift(&mut victim);
            match user.join().unwrap() {
                Err(ErrorKind::PeerDied | ErrorKind::NotFound) if blow.is_kill => {}
                outcome => assert_eq!(outcome, Ok(())),
            }
        });
    });
}
