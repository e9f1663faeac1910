//! The driver's result codes. They stay plain integers, since tests inject unknown ones.

pub type Result<T = ()> = std::result::Result<T, i32>;

macro_rules! codes {
    ($($name:ident = $value:literal,)*) => {
        $(#[allow(dead_code, reason = "some are only ever injected")] pub const $name: i32 = $value;)*

        /// The code's name in `cuda.h`, with a closing NUL.
        pub fn name(code: i32) -> Option<&'static str> {
            match code {
                0 => Some("CUDA_SUCCESS\0"),
                $($value => Some(concat!("CUDA_ERROR_", stringify!($name), "\0")),)*
                _ => None,
            }
        }
    };
}

codes! {
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    DEINITIALIZED = 4,
    STUB_LIBRARY = 34,
    DEVICE_UNAVAILABLE = 46,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    MAP_FAILED = 205,
    PEER_ACCESS_UNSUPPORTED = 217,
    OPERATING_SYSTEM = 304,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    ILLEGAL_ADDRESS = 700,
    CONTEXT_IS_DESTROYED = 709,
    TOO_MANY_PEERS = 711,
    HOST_MEMORY_ALREADY_REGISTERED = 712,
    HOST_MEMORY_NOT_REGISTERED = 713,
    LAUNCH_FAILED = 719,
    NOT_PERMITTED = 800,
    NOT_SUPPORTED = 801,
    SYSTEM_DRIVER_MISMATCH = 803,
    COMPAT_NOT_SUPPORTED_ON_DEVICE = 804,
    STREAM_CAPTURE_UNSUPPORTED = 900,
    STREAM_CAPTURE_INVALIDATED = 901,
    STREAM_CAPTURE_ISOLATION = 905,
    STREAM_CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
    STREAM_CAPTURE_WRONG_THREAD = 908,
    UNKNOWN = 999,
}

/// Whether the process can do no more device work after this error.
pub fn is_permanent(code: i32) -> bool {
    matches!(code, 700 | 702 | 710 | 714..=719)
}

pub fn require(condition: bool, otherwise: i32) -> Result {
    if condition { Ok(()) } else { Err(otherwise) }
}
