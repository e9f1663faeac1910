//! The one error type.

use std::{fmt, io};

/// The result of every fallible call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, for callers that must tell cases apart. The numbers never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u8)]
pub enum ErrorKind {
    /// An argument or option is wrong.
    InvalidInput = 1,
    /// A file or a saved state is malformed.
    InvalidData = 2,
    /// The deadline passed, or the call would have had to wait.
    Timeout = 3,
    /// The wait was interrupted. The call can be repeated.
    Interrupted = 4,
    /// The other side closed in good order, or the stream is over.
    Closed = 5,
    /// The other side went away without closing.
    PeerDied = 6,
    /// The other side sent something that the protocol does not allow.
    Protocol = 7,
    /// The machine, the cgroup or a memory limit cannot supply the bytes.
    OutOfMemory = 8,
    /// No such name, field or file.
    NotFound = 9,
    /// The name is in use.
    AlreadyExists = 10,
    /// The name or peer belongs to another user.
    PermissionDenied = 11,
    /// The process has run out of descriptors or threads.
    ResourceLimit = 12,
    /// This platform or device cannot do what was asked.
    Unsupported = 13,
    /// A device's driver reported a failure.
    Device = 14,
    /// The handle was made by another process and inherited through a fork.
    Forked = 15,
    /// A worker's own code failed or panicked.
    Worker = 16,
    /// Any other failure of the operating system.
    Io = 17,
}

impl ErrorKind {
    /// The kind with this number.
    pub fn from_code(code: u8) -> Option<Self> {
        use ErrorKind::*;
        [
            InvalidInput,
            InvalidData,
            Timeout,
            Interrupted,
            Closed,
            PeerDied,
            Protocol,
            OutOfMemory,
            NotFound,
            AlreadyExists,
            PermissionDenied,
            ResourceLimit,
            Unsupported,
            Device,
            Forked,
            Worker,
            Io,
        ]
        .into_iter()
        .find(|kind| *kind as u8 == code)
    }
}

/// A failure: a stable [`ErrorKind`], and a message that names the cause and the values.
#[derive(Clone)]
pub struct Error(Box<(ErrorKind, String)>);

impl Error {
    /// An error of the given kind.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new((kind, message.into())))
    }

    /// Keeps the formatting out of the callers' hot code.
    #[cold]
    #[inline(never)]
    pub(crate) fn formatted(kind: ErrorKind, message: fmt::Arguments<'_>) -> Self {
        Self::new(kind, message.to_string())
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// The same error, with what was being done in front of its message.
    #[must_use]
    pub fn context(mut self, doing: impl fmt::Display) -> Self {
        self.0.1 = format!("{doing}: {}", self.0.1);
        self
    }

    /// The same message under another kind.
    pub(crate) fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.0 = kind;
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.1)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.0, self.0.1)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            Io::NotFound => ErrorKind::NotFound,
            Io::AlreadyExists | Io::AddrInUse => ErrorKind::AlreadyExists,
            Io::PermissionDenied => ErrorKind::PermissionDenied,
            Io::OutOfMemory | Io::StorageFull | Io::FileTooLarge => ErrorKind::OutOfMemory,
            Io::InvalidInput | Io::InvalidFilename => ErrorKind::InvalidInput,
            Io::InvalidData | Io::UnexpectedEof => ErrorKind::InvalidData,
            Io::Unsupported => ErrorKind::Unsupported,
            _ => ErrorKind::Io,
        };
        Self::new(kind, error.to_string())
    }
}

/// Builds an [`Error`]: `error!(Timeout, "no batch after {seconds} s")`.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::formatted($crate::ErrorKind::$kind, format_args!($($message)+))
    };
}

/// Returns early with an [`error!`].
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::error::error!($($error)+))
    };
}

pub(crate) use {bail, error};
