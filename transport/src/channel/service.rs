//! The receiver's service thread. It accepts lanes, lends arenas and notices deaths while the
//! application is busy. Batches do not pass through it.

use super::acceptor::{Acceptor, BACK_OFF, greeting, refuse};
use super::lane::protocol::{FrameReader, Hello, Request, Terms, Welcome};
use super::pool::{Lane, Pool, Shared};
use crate::error::Result;
use crate::lock;
use crate::os::{self, Link, Listener, Received};
use crate::step::Step;
use crate::wait::sooner;
use std::collections::VecDeque;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

const ONLY_SENDERS: &str = "this name belongs to a receiver, which takes only senders: \
                            a subscriber needs a publisher";

struct Connection {
    link: Arc<Link>,
    reader: FrameReader,
    /// Absent until the handshake is done.
    lane: Option<Arc<Lane>>,
}

pub(super) struct Service {
    shared: Arc<Shared>,
    acceptor: Acceptor,
    terms: Terms,
    connections: Vec<Connection>,
    pool: Pool,
    lanes_joined: u64,
}

/// The thread of a [`Service`]. It ends while the receiver is idle and has no lane and no memory.
pub(super) struct ServiceThread {
    thread: Option<JoinHandle<()>>,
    /// The service, while no thread runs it.
    stopped: Arc<Mutex<Option<Service>>>,
}

impl ServiceThread {
    pub(super) fn start(service: Service) -> Result<Self> {
        let stopped = Arc::new(Mutex::new(Some(service)));
        let mut started = Self {
            thread: None,
            stopped,
        };
        started.resume().map(|()| started)
    }

    /// Starts the thread, unless it is running.
    pub(super) fn resume(&mut self) -> Result<()> {
        let mut service = lock(&self.stopped);
        if service.is_some() {
            // Handed over only once the thread exists, so that a failure loses nothing.
            let ((to_thread, from_here), stopped) =
                (mpsc::channel::<Service>(), self.stopped.clone());
            let run = move || from_here.into_iter().for_each(|it| it.run(&stopped));
            self.thread = Some(os::spawn_quiet("pinlane-service", run)?);
            service
                .take()
                .into_iter()
                .for_each(|it| drop(to_thread.send(it)));
        }
        Ok(())
    }

    /// Waits until the service has closed, once it has been told to.
    pub(super) fn join(mut self) {
        let _ = self.thread.take().map(JoinHandle::join);
        lock(&self.stopped)
            .take()
            .into_iter()
            .for_each(Service::close);
    }
}

impl Service {
    pub(super) fn new(
        shared: Arc<Shared>,
        listener: Listener,
        pool: Pool,
        terms: Terms,
    ) -> Result<Self> {
        Ok(Self {
            shared,
            acceptor: Acceptor::new(listener)?,
            terms,
            connections: Vec::new(),
            pool,
            lanes_joined: 0,
        })
    }

    fn run(mut self, stopped: &Mutex<Option<Self>>) {
        let mut patience = None;
        while !self.shared.closing.load(Ordering::SeqCst) {
            let connections = self.connections.len();
            // From the back, so that removing a connection moves none that is still to come.
            for index in self.wait(patience).into_iter().rev() {
                match index.checked_sub(connections) {
                    None => self.serve(index),
                    Some(0) => self.shared.service_bell.clear(),
                    Some(_) => self.accept(),
                }
            }
            patience = self.pool.tend();
            if patience.is_none() && self.shared.idleness.is_idle() {
                self.pool.stop_helper();
                let mut stopped = lock(stopped);
                // Checked again under the lock, so that `resume` finds the service or keeps it going.
                if self.connections.is_empty() && self.shared.idleness.is_idle() {
                    return *stopped = Some(self);
                }
            }
        }
        self.close();
    }

    fn close(self) {
        drop(self.acceptor);
        for lane in self.connections.iter().filter_map(|c| c.lane.as_ref()) {
            lane.close();
        }
        Step::Closing.reached();
        self.pool.close();
    }

    /// The indices of what is ready: the connections, then the bell, then the listener.
    fn wait(&self, patience: Option<Duration>) -> Vec<usize> {
        let mut sources: Vec<_> = self.connections.iter().map(|c| c.link.source()).collect();
        sources.push(self.shared.service_bell.source());
        let listener = self.acceptor.listener().map(Listener::source);
        let timeout = sooner(patience, listener.is_none().then_some(BACK_OFF));
        sources.extend(listener);
        let mut ready = Vec::new();
        if let Err(error) = os::wait_any(&sources, timeout, |index| ready.push(index)) {
            tracing::warn!(%error, "the service thread cannot wait");
            std::thread::sleep(BACK_OFF);
            ready.extend(0..sources.len());
        }
        ready
    }

    fn accept(&mut self) {
        let link = self.acceptor.accept();
        self.connections.extend(link.map(|link| Connection {
            link: Arc::new(link),
            reader: FrameReader::default(),
            lane: None,
        }));
    }

    fn serve(&mut self, index: usize) {
        let outcome = self.read(index);
        if matches!(outcome, Ok(true)) {
            return;
        }
        let connection = self.connections.swap_remove(index);
        match (connection.lane, outcome) {
            (Some(lane), outcome) => {
                if let Err(error) = outcome {
                    lane.fail(error);
                }
                lane.link_ended.store(true, Ordering::SeqCst);
                self.shared.receiver_bell.ring();
            }
            (None, Err(error)) => refuse(&connection.link, &error),
            (None, Ok(_)) => {}
        }
        drop(connection.link);
        self.acceptor.restore_spare();
    }

    /// Handles one read's worth of messages, so that no lane can keep the thread to itself.
    /// Returns whether the link is still open.
    fn read(&mut self, index: usize) -> Result<bool> {
        let connection = &mut self.connections[index];
        let mut bytes = [0; 4096];
        match connection.link.receive(&mut bytes, &mut VecDeque::new()) {
            Received::Bytes(len) => connection.reader.feed(&bytes[..len]),
            Received::Nothing => return Ok(true),
            Received::Closed => return Ok(false),
        }
        if connection.lane.is_none()
            && let Some(hello) = connection.reader.first::<Hello>(ONLY_SENDERS)?
        {
            let (lane, page) = Lane::new(self.lanes_joined + 1, connection.link.clone(), hello)
                .map_err(|error| error.context("the receiver cannot add a lane"))?;
            Step::LaneMade.reached();
            self.shared.bells.add(&lane.bell)?;
            let handles = [page.handle(), lane.bell.handle()];
            let terms = Terms {
                lane: lane.id,
                is_same_process: lane.is_same_process,
                ..self.terms
            };
            let welcome = || {
                connection
                    .link
                    .send(&greeting(Welcome::Ok(terms)), &handles)
            };
            self.shared.announce(lane.clone(), welcome)?;
            tracing::debug!(%lane, "joined");
            self.lanes_joined += 1;
            self.pool.add_lane(lane.clone());
            connection.lane = Some(lane);
        }
        if let Some(lane) = &connection.lane {
            while let Some(request) = connection.reader.next::<Request>()? {
                self.pool.handle(lane, request)?;
            }
        }
        Ok(true)
    }
}
