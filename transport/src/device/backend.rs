//! How user code adds an accelerator that pins host memory.

use std::ptr;

use crate::Result;

/// An accelerator's way to pin host memory and to tell when it has finished reading it.
///
/// A receiver uses the back end whose [`name`](Self::name) is the [`kind`](crate::Device::kind) of
/// its pin device; `index` is that device's number. Calls come from any thread, and never from a
/// forked child.
pub trait Backend: Send + Sync + 'static {
    /// The part of a device string before the colon.
    fn name(&self) -> &str;

    /// What the device can do, or an error if it is not there.
    fn probe(&self, index: u32) -> Result<Capabilities>;

    /// Pins an arena, once. After an error the arena is used unpinned.
    fn register(&self, index: u32, region: HostRegion) -> Result<()>;

    /// Undoes [`register`](Self::register), after a fence has passed and before the arena is
    /// unmapped.
    fn unregister(&self, index: u32, region: HostRegion) -> Result<()>;

    /// Marks all work queued so far that could read registered memory.
    fn fence(&self, index: u32) -> Result<Box<dyn Fence>>;
}

/// A mark in a device's work.
pub trait Fence: Send {
    /// Whether the work before the mark is done. Does not wait.
    fn has_passed(&self) -> Result<bool>;

    /// Waits until the work before the mark is done.
    fn wait(&self) -> Result<()>;
}

/// The pages of one arena. They stay mapped from `register` until `unregister` returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HostRegion {
    address: usize,
    len: usize,
}

impl HostRegion {
    pub(crate) fn new(start: *mut u8, len: usize) -> Self {
        let address = start.expose_provenance();
        Self { address, len }
    }

    /// The first byte, aligned to a page.
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// The size in bytes, which is never zero.
    #[expect(clippy::len_without_is_empty, reason = "an arena is never empty")]
    pub fn len(&self) -> usize {
        self.len
    }
}

/// What [`Backend::probe`] found.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Capabilities {
    can_register: bool,
    reason: String,
}

impl Capabilities {
    /// Whether the device can pin existing memory, and the reason to report for the route.
    pub fn new(can_register: bool, reason: impl Into<String>) -> Self {
        Self {
            can_register,
            reason: reason.into(),
        }
    }

    /// Whether [`Backend::register`] is worth calling.
    pub fn can_register(&self) -> bool {
        self.can_register
    }

    /// Why, or why not.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}
