//! Sleeping and waking.

use super::{Exposed, Handle, Outcome, failure, last_error};
use crate::error::Result;
use crate::os::Woken;
use smallvec::SmallVec;
use std::ptr::null;
use std::sync::OnceLock;
use std::time::{Duration, Instant};
use windows_sys::Win32::Foundation::{HANDLE, WAIT_FAILED};
use windows_sys::Win32::System::Threading::{
    CreateEventW, INFINITE, ResetEvent, SetEvent, WaitForMultipleObjects,
};

/// The most handles that one system call waits on.
const GROUP: usize = 64;
/// How often the sources before the last group are looked at. Only a service thread has so many, and
/// batches do not pass through it.
const GLANCE: Duration = Duration::from_millis(5);

/// Something that [`wait_any`] can wait on. Waiting does not change it.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a>(pub(super) &'a Handle);

/// Sleeps until a source is ready, and reports the index of each that is.
pub(crate) fn wait_any(
    sources: &[Source<'_>],
    timeout: Option<Duration>,
    mut ready: impl FnMut(usize),
) -> Result<Woken> {
    let failed = |code| failure("wait", code);
    let (older, newest) = sources.split_at(sources.len().saturating_sub(GROUP));
    let started = Instant::now();
    loop {
        let left = timeout.map(|timeout| timeout.saturating_sub(started.elapsed()));
        let nap = match older {
            [] => left,
            _ => Some(left.map_or(GLANCE, |left| left.min(GLANCE))),
        };
        let mut found = false;
        let mut note = |index| {
            found = true;
            ready(index);
        };
        for (number, group) in older.chunks(GROUP).enumerate() {
            each_ready(group, Some(Duration::ZERO), |at| note(number * GROUP + at))
                .map_err(failed)?;
        }
        let nap = if found { Some(Duration::ZERO) } else { nap };
        each_ready(newest, nap, |at| {
            found = true;
            ready(older.len() + at);
        })
        .map_err(failed)?;
        if found || nap == left {
            return Ok(Woken::Normally);
        }
    }
}

/// Like [`wait_any`], for one group. The system reports only the first that is ready.
fn each_ready(
    group: &[Source<'_>],
    mut timeout: Option<Duration>,
    mut ready: impl FnMut(usize),
) -> Outcome {
    let mut next = 0;
    while next < group.len()
        && let Some(index) = first_ready(&group[next..], timeout)?
    {
        ready(next + index);
        (next, timeout) = (next + index + 1, Some(Duration::ZERO));
    }
    Ok(())
}

fn first_ready(group: &[Source<'_>], timeout: Option<Duration>) -> Outcome<Option<usize>> {
    // Rounded up, so that a short sleep does not turn into a spin.
    let milliseconds = timeout.map_or(INFINITE, |timeout| {
        let longest = u128::from(INFINITE - 1);
        timeout.as_nanos().div_ceil(1_000_000).min(longest) as u32
    });
    let handles: SmallVec<[HANDLE; 4]> = group.iter().map(|source| source.0.raw()).collect();
    // SAFETY: the handles are open, and there are as many as stated.
    match unsafe { WaitForMultipleObjects(handles.len() as u32, handles.as_ptr(), 0, milliseconds) }
    {
        WAIT_FAILED => Err(last_error()),
        index => Ok(Some(index as usize).filter(|&index| index < group.len())),
    }
}

/// Wakes a sleeper, in this process or in one that was sent its handle. It is a manual-reset event.
#[derive(Debug)]
pub(crate) struct Bell {
    own: Handle,
    /// The event of the set that it has joined, which then stands in for its own.
    joined: OnceLock<Handle>,
}

impl Bell {
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: on success the result is a new handle that nothing else owns.
        let event = unsafe { Handle::own(CreateEventW(null(), 1, 0, null())) };
        let event = event.map_err(|code| failure("create an event", code))?;
        Ok(Self::from_handle(event))
    }

    /// A bell that the peer listens to.
    pub(crate) fn from_handle(own: Handle) -> Self {
        let joined = OnceLock::new();
        Self { own, joined }
    }

    /// What a peer needs to ring this bell. Take it only after [`BellSet::add`].
    pub(crate) fn handle(&self) -> &Handle {
        self.joined.get().unwrap_or(&self.own)
    }

    pub(crate) fn ring(&self) {
        // SAFETY: the handle is open.
        unsafe { SetEvent(self.handle().raw()) };
    }

    /// Makes the bell's source unready again.
    pub(crate) fn clear(&self) {
        // SAFETY: the handle is open.
        unsafe { ResetEvent(self.handle().raw()) };
    }

    pub(crate) fn source(&self) -> Source<'_> {
        Source(self.handle())
    }
}

/// Many bells behind one event, which is set from a ring until the next wait.
#[derive(Debug)]
pub(crate) struct BellSet(Bell);

impl BellSet {
    pub(crate) fn new() -> Result<Self> {
        Bell::new().map(Self)
    }

    pub(crate) fn add(&self, bell: &Bell) -> Result<()> {
        bell.joined.get_or_init(|| self.0.handle().clone());
        Ok(())
    }

    /// The peer keeps its handle, but rings only when its lane's flag asks for that.
    pub(crate) fn remove(&self, _bell: &Bell) {}

    /// Sleeps until a bell has rung since the last wait. The caller must look for work afterwards.
    pub(crate) fn wait(&self, timeout: Option<Duration>) -> Result<Woken> {
        wait_any(&[self.0.source()], timeout, |_| self.0.clear())
    }

    pub(crate) fn expose(&self) -> Exposed<'_> {
        self.0.handle().expose()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_ready_source_is_found_among_more_than_one_call_takes() {
        let bells: Vec<Bell> = (0..200).map(|_| Bell::new().unwrap()).collect();
        let sources: Vec<_> = bells.iter().map(Bell::source).collect();
        let ready_within = |timeout| {
            let mut ready = Vec::new();
            wait_any(&sources, timeout, |index| ready.push(index)).unwrap();
            ready
        };
        assert_eq!(ready_within(Some(Duration::from_millis(1))), [0; 0]);
        std::thread::scope(|scope| {
            scope.spawn(|| bells[1].ring());
            assert_eq!(ready_within(None), [1]);
        });
        [63, 64, 135, 136, 199]
            .iter()
            .for_each(|&at| bells[at].ring());
        assert_eq!(ready_within(None), [1, 63, 64, 135, 136, 199]);
    }
}
