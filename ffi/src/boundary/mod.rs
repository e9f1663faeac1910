//! What every function does at the boundary. Text, arrays and structs are read only here.

mod callback;
mod guard;
mod pointer;
mod sized;

pub(crate) use callback::{UserData, call_back};
pub(crate) use guard::{guard, last_error, release, remember};
pub(crate) use pointer::{
    Lent, address, c_string, give, give_text, lent, null, optional_text, owned_slice, slice,
    slice_mut, text, texts,
};
pub(crate) use sized::{Versioned, read, read_or_default, versioned, write};

/// Builds an error: `fault!(InvalidInput, "{code} is not a dtype")`.
macro_rules! fault {
    ($kind:ident, $($message:tt)+) => {
        pinlane::Error::new(pinlane::ErrorKind::$kind, format!($($message)+))
    };
}

/// Unwraps each of these pointers in place, or returns an error that names the null one.
macro_rules! need {
    ($($pointer:ident),+) => {$(
        let Some($pointer) = $pointer else {
            return Err($crate::boundary::null(stringify!($pointer)));
        };
    )+};
}

/// Calls each of a builder's setters whose value is `Some`.
macro_rules! set {
    ($builder:ident { $($setter:ident: $value:expr,)+ }) => {$(
        if let Some(value) = $value {
            $builder = $builder.$setter(value);
        }
    )+};
}

pub(crate) use {fault, need, set};

/// A field of an option struct, where zero asks for the default.
pub(crate) fn unless_zero<T: Default + PartialEq>(field: T) -> Option<T> {
    (field != T::default()).then_some(field)
}

/// Writes an output that the caller need not want.
#[inline]
pub(crate) fn offer<T>(output: Option<&mut T>, value: T) {
    if let Some(output) = output {
        *output = value;
    }
}
