//! Admits each call: finds this process's driver, counts the call, and applies faults.

use std::cell::Cell;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock};
use std::time::Duration;
use std::{process, ptr, thread};

use crate::code::{self, Result, require};
use crate::model::{Driver, Point};
use crate::os;
use crate::profile::base_name;
use crate::settings::{Effect, Settings};

/// What must be in place before an entry point does anything.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Needs {
    /// It is part of NVML, or answers even in a stub.
    Nothing,
    /// A real driver library that is not shutting down.
    Library,
    /// A successful `cuInit`.
    Init,
    /// A usable current context.
    Context,
}

struct Process {
    pid: u32,
    driver: OnceLock<Mutex<Driver>>,
}

/// A forked child replaces this, since a thread that it did not inherit may hold the old lock.
static PROCESS: AtomicPtr<Process> = AtomicPtr::new(ptr::null_mut());
/// Whether `cuInit` has run. A forked child inherits it, which is what spoils the child.
pub static INIT_HAS_RUN: AtomicBool = AtomicBool::new(false);

impl Process {
    fn latest() -> Option<&'static Self> {
        // SAFETY: the pointer is null or a leaked box.
        unsafe { PROCESS.load(Ordering::Acquire).as_ref() }
    }

    fn current() -> &'static Self {
        let pid = process::id();
        loop {
            let old = match Self::latest() {
                Some(process) if process.pid == pid => return process,
                other => other.map_or(ptr::null_mut(), |process| ptr::from_ref(process).cast_mut()),
            };
            let new = Box::into_raw(Box::new(Self {
                pid,
                driver: OnceLock::new(),
            }));
            let _ = PROCESS.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire);
        }
    }
}

extern "C" fn on_exit() {
    let process = Process::latest().filter(|process| process.pid == process::id());
    if let Some(driver) = process.and_then(|process| process.driver.get())
        && (os::THREADS_SURVIVE_UNTIL_EXIT || driver.try_lock().is_ok())
    {
        Call::lock(driver).shut_down();
    }
}

/// A number for the calling thread that also works in thread-local destructors.
fn thread_number() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    thread_local!(static NUMBER: Cell<u64> = const { Cell::new(0) });
    if NUMBER.get() == 0 {
        NUMBER.set(NEXT.fetch_add(1, Ordering::Relaxed));
    }
    NUMBER.get()
}

/// Runs one entry point, and gives its result code.
pub fn enter(
    symbol: &'static str,
    needs: Needs,
    exports: &str,
    body: impl FnOnce(&mut Call) -> Result,
) -> i32 {
    let driver = Process::current().driver.get_or_init(|| {
        os::at_exit(on_exit);
        Mutex::new(Driver::new(Settings::read(exports)))
    });
    let mut call = Call::lock(driver);
    call.admit(symbol, needs)
        .and_then(|()| body(&mut call))
        .err()
        .unwrap_or(0)
}

/// The locked driver, for the length of one call.
pub struct Call {
    mutex: &'static Mutex<Driver>,
    guard: Option<MutexGuard<'static, Driver>>,
}

impl Call {
    fn lock(mutex: &'static Mutex<Driver>) -> Self {
        let mut guard = mutex.lock().expect("a panic in an entry point aborts");
        guard.caller = thread_number();
        Self {
            mutex,
            guard: Some(guard),
        }
    }

    /// Lets other threads call the driver during `action`.
    pub fn unlocked(&mut self, action: impl FnOnce()) {
        let symbol = self.symbol;
        self.guard = None;
        action();
        *self = Self::lock(self.mutex);
        self.symbol = symbol;
    }

    /// Runs work up to `points`, waiting for host functions and other processes on the way.
    pub fn finish(&mut self, points: &[Point]) -> Result {
        while !self.advance(points) {
            self.unlocked(|| thread::sleep(Duration::from_micros(200)));
        }
        self.failure.map_or(Ok(()), Err)
    }

    /// Runs `action` on a new thread after a while, for work that may not wait to be asked for.
    pub fn later(&self, action: impl FnOnce(&mut Self) + Send + 'static) {
        let (mutex, delay) = (self.mutex, self.settings.poll_time);
        thread::spawn(move || {
            thread::sleep(delay);
            let mut call = Self::lock(mutex);
            if !call.has_shut_down {
                action(&mut call);
            }
        });
    }

    fn admit(&mut self, symbol: &'static str, needs: Needs) -> Result {
        self.symbol = symbol;
        self.count_and_inject(base_name(symbol))?;
        require(!self.settings.is_missing(symbol), code::NOT_SUPPORTED)?;
        if needs >= Needs::Library {
            require(
                self.settings.facts.init_code != code::STUB_LIBRARY,
                code::STUB_LIBRARY,
            )?;
            require(!self.has_shut_down, code::DEINITIALIZED)?;
            if self.thread().in_host_function {
                self.violation(
                    "call-in-host-function",
                    "a host function may not call the driver",
                );
                return Err(code::NOT_PERMITTED);
            }
        }
        if needs >= Needs::Init {
            require(!self.visible.is_empty(), code::NOT_INITIALIZED)?;
        }
        if needs >= Needs::Context {
            self.current_device()?;
            self.failure.map_or(Ok(()), Err)?;
        }
        Ok(())
    }

    fn count_and_inject(&mut self, name: &'static str) -> Result {
        let of_name = self.report.add("call", name, 1);
        let is_driver_call = name.starts_with("cu");
        self.calls += u64::from(is_driver_call);
        let of_all = self.calls;
        for index in 0..self.settings.faults.len() {
            let fault = &self.settings.faults[index];
            let applies = match fault.call.as_str() {
                "*" => is_driver_call && fault.calls.contains(&of_all),
                call => call == name && fault.calls.contains(&of_name),
            };
            match fault.effect {
                _ if !applies => {}
                Effect::Sleep(time) => self.unlocked(|| thread::sleep(time)),
                Effect::Return(code) => return Err(self.fail(code)),
            }
        }
        Ok(())
    }
}

impl Deref for Call {
    type Target = Driver;

    fn deref(&self) -> &Driver {
        self.guard
            .as_ref()
            .expect("locked except inside `unlocked`")
    }
}

impl DerefMut for Call {
    fn deref_mut(&mut self) -> &mut Driver {
        self.guard
            .as_mut()
            .expect("locked except inside `unlocked`")
    }
}
