//! What waiting and the steady state must not cost. These count events, so load changes nothing.

use pinlane::{Receiver, Sender};
use std::time::Duration;
use test_support::{Role, pattern, report_skipped};

fn usage(of: libc::c_int) -> libc::rusage {
    // SAFETY: all zeros is a valid buffer.
    unsafe {
        let mut usage = std::mem::zeroed();
        assert_eq!(libc::getrusage(of, &mut usage), 0);
        usage
    }
}

/// From here on, any other system call of this thread kills the process.
fn allow_only(calls: &[libc::c_long]) -> bool {
    let step = |code: u32, jt: usize, k: u32| libc::sock_filter {
        code: code as u16,
        jt: jt as u8,
        jf: 0,
        k,
    };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for (index, &call) in calls.iter().enumerate() {
        steps.push(step(
            libc::BPF_JMP | libc::BPF_JEQ,
            calls.len() - index,
            call as u32,
        ));
    }
    let verdicts = [libc::SECCOMP_RET_KILL_PROCESS, libc::SECCOMP_RET_ALLOW];
    steps.extend(verdicts.map(|verdict| step(libc::BPF_RET, 0, verdict)));
    let program = libc::sock_fprog {
        len: steps.len() as u16,
        filter: steps.as_mut_ptr(),
    };
    // SAFETY: the program outlives the call, which copies it.
    unsafe {
        libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
            && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) == 0
    }
}

#[test]
fn a_batch_of_many_arrays_costs_no_system_call_and_no_page_fault() {
    Role::new(&[], |_| {
        let mut receiver = Receiver::bind(&pinlane::unique_name()).unwrap();
        let mut sender = Sender::connect(receiver.name()).unwrap();
        let names: Vec<String> = (0..200).map(|field| field.to_string()).collect();
        let mut pass = |batches| {
            for _ in 0..batches {
                let mut batch = sender.batch().unwrap();
                for (field, name) in names.iter().enumerate() {
                    batch.tensor::<u8>(name, [200 * field]).unwrap().fill(1);
                }
                batch.send().unwrap();
                assert_eq!(receiver.recv().unwrap().byte_len(), 3_980_000);
            }
        };
        // So that the heap keeps its pages, and the count is that of the arenas.
        // SAFETY: the call takes two integers.
        unsafe { libc::mallopt(libc::M_TRIM_THRESHOLD, 1 << 30) };
        pass(100);
        let unavoidable = [
            libc::SYS_brk,
            libc::SYS_clock_gettime,
            // The service thread's sweep, once a second, may meet this one at a lock.
            libc::SYS_futex,
            libc::SYS_getrusage,
            libc::SYS_exit_group,
        ];
        if !allow_only(&unavoidable) {
            return report_skipped("seccomp is not allowed here");
        }
        let before = usage(libc::RUSAGE_THREAD).ru_minflt;
        pass(200);
        // Each batch spans a thousand pages. The heap may still take a few.
        let faults = usage(libc::RUSAGE_THREAD).ru_minflt - before;
        pinlane::internal::process::exit_now(i32::from(faults > 100));
    })
    .run();
}

#[test]
fn both_sides_sleep_between_rare_batches() {
    Role::new(&[], |_| {
        const BATCHES: u64 = 50;
        let mut receiver = Receiver::bind(&pinlane::unique_name()).unwrap();
        let mut sender = Sender::connect(receiver.name()).unwrap();
        // A side that spins or yields never sleeps, and one that polls sleeps far more often.
        let sleeps_in = |wait: &mut dyn FnMut()| {
            let before = usage(libc::RUSAGE_THREAD).ru_nvcsw;
            wait();
            usage(libc::RUSAGE_THREAD).ru_nvcsw - before
        };
        let idle = Duration::from_secs(1);
        let by_receiver = sleeps_in(&mut || assert!(receiver.recv_within(idle).is_err()));
        let by_sender = sleeps_in(&mut || assert!(sender.recv_message(idle).is_err()));
        assert!((1..10).contains(&by_receiver) && (1..10).contains(&by_sender));

        let sending = std::thread::spawn(move || {
            for seed in 0..BATCHES {
                std::thread::sleep(Duration::from_millis(5));
                pattern::send(&mut sender, seed, 100).unwrap();
            }
        });
        let sleeps = sleeps_in(&mut || (0..BATCHES).for_each(|_| drop(receiver.recv().unwrap())));
        assert!((1..5 * BATCHES as i64).contains(&sleeps), "{sleeps}");
        sending.join().unwrap();
    })
    .run();
}
