//! A thread for slow work, so that the service thread stays quick: driver calls, and filling or
//! freeing pages.

use super::Shared;
use crate::os;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{self, SendError};
use std::thread::JoinHandle;

type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Helper {
    shared: Arc<Shared>,
    /// Started with the first job.
    thread: Option<(mpsc::Sender<Job>, JoinHandle<()>)>,
}

impl Helper {
    pub(super) fn new(shared: Arc<Shared>) -> Self {
        Self {
            shared,
            thread: None,
        }
    }

    /// Runs `work` after the earlier jobs, and then wakes the service thread.
    pub(super) fn run(&mut self, work: impl FnOnce() + Send + 'static) {
        let shared = self.shared.clone();
        shared.changes.fetch_add(1, SeqCst);
        let job: Job = Box::new(move || {
            work();
            shared.changes.fetch_sub(1, SeqCst);
            shared.service_bell.ring();
        });
        if self.thread.is_none() {
            let (jobs, queue) = mpsc::channel::<Job>();
            let thread =
                os::spawn_quiet("pinlane-helper", || queue.into_iter().for_each(|job| job()));
            self.thread = thread.ok().map(|thread| (jobs, thread));
        }
        let refused = match &self.thread {
            Some((jobs, _)) => jobs.send(job),
            None => Err(SendError(job)),
        };
        // With no thread to be had, slow is better than never.
        if let Err(SendError(job)) = refused {
            job();
        }
    }

    /// Waits for the jobs that there are.
    pub(super) fn finish(&mut self) {
        if let Some((jobs, thread)) = self.thread.take() {
            drop(jobs);
            let _ = thread.join();
        }
    }
}
