//! What the processes of a run tell each other, apart from pinlane and in spite of any kill.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use test_support::PATIENCE;

const SEATS: usize = 256;

#[repr(transparent)]
pub struct Count(AtomicU64);

impl Count {
    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Ordering::Release);
    }

    /// Returns the value before.
    pub fn bump(&self) -> u64 {
        self.0.fetch_add(1, Ordering::AcqRel)
    }

    pub fn is_set(&self) -> bool {
        self.get() != 0
    }
}

/// One process's own account of itself.
#[repr(C, align(128))]
pub struct Seat {
    /// The sender that has the seat.
    pub number: Count,
    pub connected: Count,
    /// The batches whose send, or whose check, has returned.
    pub batches: Count,
    /// When its fate strikes, by [`system::now`](crate::system::now).
    pub struck_at: Count,
    pub leaving: Count,
}

impl Seat {
    pub fn give_to(&self, number: u64) {
        self.number.set(number);
        for count in [
            &self.connected,
            &self.batches,
            &self.struck_at,
            &self.leaving,
        ] {
            count.set(0);
        }
    }
}

#[repr(C)]
pub struct Board {
    pub senders: [Seat; SEATS],
    pub consumer: Seat,
    /// The receiver has closed or died.
    pub over: Count,
    pub refusals: Count,
    pub workers_started: Count,
    /// Rises for as long as the run is not hanging.
    pub progress: Count,
}

impl Board {
    /// Returns the path by which other processes open it, which goes with this process.
    pub fn create() -> (&'static Self, String) {
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"board".as_ptr(), libc::MFD_CLOEXEC) };
        let path = format!("/proc/{}/fd/{fd}", std::process::id());
        std::fs::write(&path, [0; size_of::<Self>()]).expect("create the board");
        (Self::open(&path), path)
    }

    pub fn open(path: &str) -> &'static Self {
        let file = File::options().read(true).write(true).open(path).unwrap();
        let (len, access) = (size_of::<Self>(), libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the mapping is as long as a board and never unmapped, and a board is all atomics.
        unsafe {
            let (anywhere, fd) = (std::ptr::null_mut(), file.as_raw_fd());
            let start = libc::mmap(anywhere, len, access, libc::MAP_SHARED, fd, 0);
            assert_ne!(start, libc::MAP_FAILED);
            &*start.cast()
        }
    }

    /// Turns a hang anywhere into a failure.
    pub fn fail_without_progress(&'static self) {
        std::thread::spawn(|| {
            let mut last = (0, Instant::now());
            loop {
                std::thread::sleep(Duration::from_secs(1));
                match self.progress.get() {
                    same if same == last.0 => assert!(last.1.elapsed() < PATIENCE, "the run hangs"),
                    progress => last = (progress, Instant::now()),
                }
            }
        });
    }
}
