//! Holding a stream back.

use std::sync::mpsc::{Sender, channel};

use super::{Result, Stream, launch};

/// Keeps a stream's later work from running until it is dropped.
#[must_use = "dropping the gate opens it"]
pub struct Gate {
    _open_on_drop: Sender<()>,
}

impl Gate {
    /// Closes a gate after the stream's present work.
    pub fn close(stream: Stream) -> Result<Self> {
        let (sender, receiver) = channel();
        launch(stream, move || _ = receiver.recv())?;
        Ok(Self {
            _open_on_drop: sender,
        })
    }
}
