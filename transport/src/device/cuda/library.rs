//! Loading a vendor's library into a table of entry points, once and without a lock.

use std::error::Error as _;
use std::ffi::CStr;
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use libloading::Library;

/// Opens a library for good: drivers start threads and do not survive being unloaded.
pub fn open(name: &str) -> Result<ManuallyDrop<Library>, String> {
    // SAFETY: NVIDIA's libraries ask nothing of the process that loads them.
    match unsafe { Library::new(name) } {
        Ok(library) => Ok(ManuallyDrop::new(library)),
        Err(error) => {
            let cause = error.source().unwrap_or(&error).to_string();
            let cause = cause.strip_prefix(&format!("{name}: ")).unwrap_or(&cause);
            Err(format!("{name} did not load ({cause})"))
        }
    }
}

/// Declares a struct of C functions that return an integer status. A vendor's enum would be
/// undefined behaviour on the first code that it lacks. `new or old` takes the older symbol, which has
/// the same signature, from a library that lacks the newer.
macro_rules! entry_points {
    (
        $table:ident
        required { $($name:ident $(or $older:ident)? ($($argument:ty),*);)* }
        optional { $($extra:ident($($extra_argument:ty),*);)* }
    ) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "system" fn($($argument),*) -> i32,)*
            $(pub $extra: Option<unsafe extern "system" fn($($extra_argument),*) -> i32>,)*
        }

        impl $table {
            fn load(file: &str) -> Result<Self, String> {
                let library = $crate::device::cuda::library::open(file)?;
                let lacks = |name| format!("{file} lacks {name}");
                // SAFETY: the signatures are those of the vendor's header, and the library stays.
                unsafe {
                    Ok(Self {
                        $($name: *library.get(stringify!($name))
                            $(.or_else(|_| library.get(stringify!($older))))?
                            .map_err(|_| lacks(stringify!($name)))?,)*
                        $($extra: library.get(stringify!($extra)).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}
pub(super) use entry_points;

/// A static that is set once. Unlike `OnceLock`, a fork cannot catch it half set: threads that
/// race each make a value, and the first one stored wins.
pub struct SetOnce<T>(AtomicPtr<T>, PhantomData<T>);

impl<T: Sync> SetOnce<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()), PhantomData)
    }

    pub fn get_or_try<E>(&self, make: impl FnOnce() -> Result<T, E>) -> Result<&T, E> {
        let mut stored = self.0.load(Ordering::Acquire);
        if stored.is_null() {
            let made = Box::into_raw(Box::new(make()?));
            let race = self
                .0
                .compare_exchange(stored, made, Ordering::AcqRel, Ordering::Acquire);
            stored = race.err().unwrap_or(made);
        }
        // SAFETY: it came from a box that is never freed or written again.
        Ok(unsafe { &*stored })
    }
}

/// The text that a C function left in a buffer.
pub fn text_in(buffer: &[u8]) -> Option<String> {
    let text = CStr::from_bytes_until_nul(buffer).ok()?;
    Some(text.to_string_lossy().into_owned())
}
