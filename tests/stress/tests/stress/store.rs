//! Stores whose users are killed, held up, racing, or short of memory.
//!
//! Each test runs with System V segments, a `/dev/shm` and cgroup files of its own.

use crate::run::seed;
use pinlane::faults::{Step, on_step};
use pinlane::{Store, StoreOptions, unique_name};
use std::fs;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use stress_tests::random::Rng;
use test_support::store::{has, insert};
use test_support::{Child, Role, hear_parent, linux, tell_parent};

const MIB: usize = 1 << 20;
const MOUNTS: &str =
    r#"mount -t tmpfs -o size=1m tmpfs /dev/shm && mount -t tmpfs tmpfs /sys/fs/cgroup && "$@""#;
const ISOLATED: [&str; 7] = ["unshare", "--mount", "--ipc", "sh", "-c", MOUNTS, "sh"];

fn run_isolated(body: fn(&[&str])) {
    if linux::can_run(&ISOLATED) {
        Role::new(&[], body).under(&ISOLATED).run();
    }
}

/// The resident bytes of each System V segment.
fn segments() -> Vec<usize> {
    let list = fs::read_to_string("/proc/sysvipc/shm").unwrap();
    let resident = |line: &str| line.split_whitespace().nth(14).unwrap().parse().unwrap();
    list.lines().skip(1).map(resident).collect()
}

/// No page may wait for a sweep. An empty segment may.
#[track_caller]
fn assert_nothing_left() {
    assert_eq!(segments().iter().sum::<usize>(), 0, "pages are left");
    pinlane::clean().unwrap();
    assert_eq!(segments(), [0_usize; 0], "segments are left");
    assert_eq!(linux::shm_names(), [""; 0], "names are left");
}

/// A writer of the entries `0..40`, held at the `nth` time that it reaches `step`.
fn held_writer(name: &str, step: usize, nth: usize) -> Child {
    let mut child = Role::new(&[name, &step.to_string(), &nth.to_string()], |args| {
        static HOLD_AT: OnceLock<(Step, usize)> = OnceLock::new();
        static TIMES: AtomicUsize = AtomicUsize::new(1);
        let number = |at: usize| args[at].parse::<usize>().unwrap();
        HOLD_AT.get_or_init(|| (Step::STORE[number(1)], number(2)));
        on_step(|reached| {
            let &(step, nth) = HOLD_AT.get().unwrap();
            if reached == step && TIMES.fetch_add(1, Relaxed) == nth {
                tell_parent("held");
                hear_parent();
            }
        });
        let store = Store::open(args[0]).unwrap();
        assert!((0..40).all(|index| insert(&store, index) && has(&store, index)));
        insert(&store, 999);
    })
    .spawn();
    assert_eq!(child.hear(), "held");
    child
}

#[test]
fn a_writer_that_is_held_or_killed_at_any_step_holds_up_nobody() {
    run_isolated(|_| {
        for (number, step) in Step::STORE.iter().enumerate() {
            let happens_once = matches!(step, Step::StoreCreated | Step::StoreProposed);
            for nth in 1..=if happens_once { 1 } else { 3 } {
                held_writer(&unique_name(), number, nth).kill();
                assert_nothing_left();
                for is_killed in [true, false] {
                    let name = unique_name();
                    let mut writer = held_writer(&name, number, nth);
                    let store = Store::open(&name).unwrap();
                    assert!((0..40).filter(|&index| has(&store, index)).count() < 40);
                    assert!((0..40).rev().all(|index| insert(&store, index)));
                    if is_killed {
                        writer.kill();
                    } else {
                        writer.tell("go on");
                        writer.finish();
                        assert!(has(&store, 999), "after {step:?} there are two stores");
                    }
                    assert!((0..40).all(|index| has(&store, index)));
                    drop(store);
                    assert_nothing_left();
                }
            }
        }
    });
}

#[test]
fn writers_that_are_killed_at_any_instruction_leave_only_whole_entries() {
    run_isolated(|_| {
        let mut rng = Rng::new(seed());
        for _ in 0..20 {
            let store = Store::open(&unique_name()).unwrap();
            let start = |_| {
                Role::new(&[store.name()], |args| {
                    let store = Store::open(args[0]).unwrap();
                    insert(&store, 0);
                    tell_parent("writing");
                    for index in (0..2000).cycle() {
                        assert!(insert(&store, index));
                    }
                })
                .spawn()
            };
            for mut writer in [0; 4].map(start) {
                assert_eq!(writer.hear(), "writing");
                std::thread::sleep(Duration::from_micros(rng.below(3000)));
                writer.kill();
            }
            let whole = (0..2000).filter(|&index| has(&store, index)).count() as u64;
            let counted = store.stats().entries;
            assert!(whole > 0 && (counted..=counted + 4).contains(&whole));
        }
        assert_nothing_left();
    });
}

#[test]
fn processes_that_race_to_make_a_name_get_one_store() {
    run_isolated(|_| {
        let start = |own: usize| {
            Role::new(&[&own.to_string()], |args| {
                // Keeps proposals open for long enough to meet.
                on_step(|step| match step {
                    Step::StoreProposed => std::thread::sleep(Duration::from_micros(200)),
                    _ => std::thread::yield_now(),
                });
                loop {
                    let store = Store::open(&hear_parent()).unwrap();
                    insert(&store, args[0].parse().unwrap());
                    tell_parent("joined");
                    hear_parent();
                    tell_parent(&(0..6).filter(|&it| has(&store, it)).count().to_string());
                }
            })
            .spawn()
        };
        let mut racers = [0, 1, 2, 3, 4, 5].map(start);
        for _ in 0..100 {
            for (question, answer) in [(&*unique_name(), "joined"), ("count", "6")] {
                racers.iter_mut().for_each(|racer| racer.tell(question));
                racers
                    .iter_mut()
                    .for_each(|it| assert_eq!(it.hear(), answer));
            }
        }
        drop(racers);
        assert_nothing_left();
    });
}

#[test]
fn a_full_shm_costs_a_store_nothing_and_its_tensors_are_read_only() {
    run_isolated(|_| {
        assert!(fs::write("/dev/shm/other", vec![1; 2 * MIB]).is_err());
        let store = Store::open("photos").unwrap();
        assert!((0..500).all(|index| insert(&store, index) && has(&store, index)));

        let value = store.get(7).unwrap().unwrap();
        let address = value.as_tensor().unwrap().as_ptr().addr();
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let start_of = |line: &str| usize::from_str_radix(line.split('-').next().unwrap(), 16);
        let mapping = maps
            .lines()
            .rfind(|line| start_of(line).unwrap() <= address);
        assert!(mapping.unwrap().contains(" r--s "), "{mapping:?}");

        drop((store, value));
        fs::remove_file("/dev/shm/other").unwrap();
        assert_nothing_left();
    });
}

/// Writes the files of a cgroup of 100 MiB, in which 20 MiB are in use besides the stores.
fn update_cgroup() {
    let used = 20 * MIB + segments().iter().sum::<usize>();
    fs::create_dir_all("/sys/fs/cgroup/memory").unwrap();
    for (file, bytes) in [
        ("memory.max", 100 * MIB),
        ("memory.current", used),
        ("memory/memory.limit_in_bytes", 100 * MIB),
        ("memory/memory.usage_in_bytes", used),
    ] {
        fs::write(format!("/sys/fs/cgroup/{file}"), bytes.to_string()).unwrap();
    }
}

/// Offers each store over 100 MiB, in turns, and returns the bytes that they take together.
fn overfill(stores: &[Store]) -> usize {
    for index in 0..3500 {
        for store in stores {
            let is_kept = store.has_room() && insert(store, index);
            assert_eq!(has(store, index), is_kept);
            if is_kept {
                update_cgroup();
            }
        }
    }
    segments().iter().sum()
}

#[test]
fn under_a_low_cgroup_limit_stores_stop_growing_in_time() {
    run_isolated(|_| {
        update_cgroup();
        let taken = overfill(&["a", "b", "c"].map(|name| Store::open(name).unwrap()));
        assert!((36 * MIB..=41 * MIB).contains(&taken), "{taken}");

        update_cgroup();
        let greedy = StoreOptions::new().memory_limit(1000 * MIB).open("d");
        let taken = overfill(&[greedy.unwrap()]);
        assert!((64 * MIB..=72 * MIB).contains(&taken), "{taken}");
        assert_nothing_left();
    });
}
