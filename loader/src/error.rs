//! Shorthands for the transport's error type, which is this crate's too.

/// Builds an error: `fault!(InvalidInput, "rank {rank} of {world_size}")`.
macro_rules! fault {
    ($kind:ident, $($message:tt)+) => {
        pinlane::Error::new(pinlane::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns early with a [`fault!`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($fault:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::error::fault!($($fault)+));
        }
    };
}

pub(crate) use {ensure, fault};
