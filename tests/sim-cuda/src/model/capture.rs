//! Graph capture: which calls it forbids, and which of them spoil it. Captured work never runs.

use super::{Driver, Handle};
use crate::code::{self, Result};

#[derive(Clone, Copy, Default, PartialEq)]
pub enum CaptureMode {
    #[default]
    Global,
    ThreadLocal,
    Relaxed,
}

impl CaptureMode {
    pub fn from_number(number: u32) -> Result<Self> {
        let all = [Self::Global, Self::ThreadLocal, Self::Relaxed];
        all.get(number as usize).copied().ok_or(code::INVALID_VALUE)
    }
}

pub struct Capture {
    pub device: usize,
    /// The stream that began it, then those that joined through an event.
    pub streams: Vec<Handle>,
    pub mode: CaptureMode,
    pub thread: u64,
    pub is_invalidated: bool,
    /// Whether a use of the legacy stream would depend on it.
    pub blocks_legacy: bool,
}

impl Driver {
    pub fn begin_capture(&mut self, stream: Handle, mode: CaptureMode) {
        let (device, blocks_legacy) = (
            self.streams[&stream].device,
            self.streams[&stream].is_blocking,
        );
        let (streams, thread) = (vec![stream], self.caller);
        self.captures.push(Capture {
            device,
            streams,
            mode,
            thread,
            is_invalidated: false,
            blocks_legacy,
        });
    }

    pub fn end_capture(&mut self, stream: Handle) {
        self.captures.retain(|capture| capture.streams[0] != stream);
    }

    pub fn capture_of(&mut self, stream: Handle) -> Option<&mut Capture> {
        self.captures
            .iter_mut()
            .find(|capture| capture.streams.contains(&stream))
    }

    /// Whether new work on this stream goes into a graph instead of running.
    pub fn is_captured(&mut self, stream: Handle) -> Result<bool> {
        if self.captures.is_empty() {
            return Ok(false);
        }
        if self.is_legacy(stream) {
            let device = self.streams[&stream].device;
            self.invalidate(code::STREAM_CAPTURE_IMPLICIT, |capture| {
                capture.device == device && capture.blocks_legacy
            })?;
        }
        match self.capture_of(stream) {
            Some(capture) if capture.is_invalidated => Err(code::STREAM_CAPTURE_INVALIDATED),
            capture => Ok(capture.is_some()),
        }
    }

    /// For a call that waits for a stream, or asks about it.
    pub fn refuse_if_captured(&mut self, stream: Handle) -> Result {
        self.is_captured(stream)?;
        self.invalidate(code::STREAM_CAPTURE_UNSUPPORTED, |capture| {
            capture.streams.contains(&stream)
        })
    }

    /// For a call that covers a whole context. No mode excuses it.
    pub fn refuse_if_context_captures(&mut self, device: usize) -> Result {
        self.invalidate(code::STREAM_CAPTURE_UNSUPPORTED, |capture| {
            capture.device == device
        })
    }

    /// For a call that is unsafe during a capture, unless the modes allow it.
    pub fn refuse_if_unsafe(&mut self) -> Result {
        let (caller, mode) = (self.caller, self.thread().capture_mode);
        self.invalidate(code::STREAM_CAPTURE_UNSUPPORTED, |capture| {
            if capture.thread == caller {
                mode != CaptureMode::Relaxed && capture.mode != CaptureMode::Relaxed
            } else {
                mode == CaptureMode::Global && capture.mode == CaptureMode::Global
            }
        })
    }

    fn invalidate(&mut self, code: i32, affected: impl Fn(&Capture) -> bool) -> Result {
        let mut result = Ok(());
        for capture in self.captures.iter_mut().filter(|capture| affected(capture)) {
            capture.is_invalidated = true;
            result = Err(code);
        }
        result
    }
}
