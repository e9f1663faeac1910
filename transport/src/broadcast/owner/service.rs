//! The owner's service thread. It admits readers, and drops the holds that they release or die with
//! while the application is busy. Batches do not pass through it.

use super::packing::Packed;
use super::reader::Reader;
use crate::broadcast::lane::{Join, Notice, Role, reason};
use crate::channel::acceptor::{Acceptor, BACK_OFF, greeting, refuse};
use crate::channel::lane::SharedPage;
use crate::channel::lane::protocol::{self, FrameReader};
use crate::error::{Result, bail, error};
use crate::lock;
use crate::os::{self, Bell, Link, Listener, MappingWatch, Origin, Received};
use crate::step::Step;
use crate::wait::sooner;
use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

/// While batches flow, releases wake nobody, and are collected this often at least.
const TICK: Duration = Duration::from_millis(5);
/// How often the children of dead readers are looked at.
const CHILD_TICK: Duration = Duration::from_millis(50);
/// How often readers are told of arenas that have left the pool.
const IDLE_TICK: Duration = Duration::from_secs(1);

const ONLY_READERS: &str = "this name belongs to a publisher, which takes only subscribers: \
                            a sender needs a receiver";

/// What the application's thread and the service thread both use.
#[derive(Default)]
pub struct Readers {
    pub all: Vec<Reader>,
    /// The batch that a reader of the newest gets when it joins.
    pub newest: Option<Arc<Packed>>,
    /// The items that getters were offered and left without.
    pub returned: Vec<Arc<Packed>>,
    /// A batch has been offered since the service thread last looked.
    pub is_busy: bool,
    is_closing: bool,
}

impl Readers {
    pub fn present(&mut self) -> impl Iterator<Item = &mut Reader> {
        self.all.iter_mut().filter(|reader| reader.is_present())
    }

    pub fn collect_releases(&mut self) {
        self.all.iter_mut().for_each(Reader::collect_releases);
    }

    /// Has the readers ring the owner's bell for `reasons`, or for nothing if that is zero.
    pub fn wake_owner_for(&mut self, reasons: u32) {
        for reader in self.present().filter(|it| it.role != Role::Latest) {
            match reasons {
                0 => reader.page.owner_asleep.lower(),
                _ => reader.page.owner_asleep.raise(reasons),
            }
        }
    }
}

struct Shared {
    readers: Mutex<Readers>,
    service_bell: Bell,
}

/// Listens for readers. Dropping it frees the name; the thread stays until they hold nothing.
pub struct Service {
    origin: Origin,
    shared: Arc<Shared>,
    /// The thread, and its word on whether it is ending now that the name is free.
    thread: Option<(JoinHandle<()>, Mutex<mpsc::Receiver<bool>>)>,
}

impl Service {
    /// `owner_bell` is rung when a reader comes or goes.
    pub fn start(name: &str, admits: fn(Role) -> bool, owner_bell: Arc<Bell>) -> Result<Self> {
        let shared = Arc::new(Shared {
            readers: Mutex::default(),
            service_bell: Bell::new()?,
        });
        let (closed, has_closed) = mpsc::channel();
        let worker = Worker {
            shared: shared.clone(),
            acceptor: Some(Acceptor::new(Listener::bind(name)?)?),
            admits,
            owner_bell,
            joining: Vec::new(),
            joined: 0,
            survived: Vec::new(),
        };
        let thread = os::spawn_quiet("pinlane-readers", move || worker.run(&closed))?;
        Ok(Self {
            origin: Origin::here(),
            shared,
            thread: Some((thread, Mutex::new(has_closed))),
        })
    }

    pub fn readers(&self) -> Result<MutexGuard<'_, Readers>> {
        self.origin.check()?;
        Ok(lock(&self.shared.readers))
    }

    /// Call after offering batches.
    pub fn note_offers(&self, readers: &mut Readers) {
        readers.is_busy = true;
        if readers.all.iter().any(Reader::has_unsent) {
            self.shared.service_bell.ring();
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let Some((thread, has_closed)) = self.thread.take() else {
            return;
        };
        if !self.origin.is_here() {
            // The thread is not in this process, and what it locked stays locked.
            return std::mem::forget((thread, has_closed, self.shared.clone()));
        }
        lock(&self.shared.readers).is_closing = true;
        self.shared.service_bell.ring();
        if lock(&has_closed).recv().unwrap_or(true) {
            let _ = thread.join();
        }
    }
}

struct Worker {
    shared: Arc<Shared>,
    /// Absent once the owner has closed.
    acceptor: Option<Acceptor>,
    admits: fn(Role) -> bool,
    owner_bell: Arc<Bell>,
    /// The links whose handshake is not done.
    joining: Vec<(Arc<Link>, FrameReader)>,
    joined: u64,
    /// The readers that are gone, but whose forked children may still view their blocks.
    survived: Vec<Reader>,
}

impl Worker {
    fn run(mut self, closed: &mpsc::Sender<bool>) {
        let shared = self.shared.clone();
        loop {
            self.survived.retain_mut(Reader::is_survived);
            let mut readers = lock(&shared.readers);
            let timeout = self.tend(&mut readers);
            let timeout = sooner(timeout, (!self.survived.is_empty()).then_some(CHILD_TICK));
            let is_over = readers.is_closing && readers.all.is_empty() && self.survived.is_empty();
            if readers.is_closing && self.acceptor.take().is_some() {
                self.joining.clear();
                Step::OwnerClosing.reached();
                let _ = closed.send(is_over);
            }
            if is_over {
                return;
            }
            // Only this thread adds or removes readers, so their indices hold.
            let links = Vec::from_iter(readers.all.iter().map(|reader| reader.link.clone()));
            drop(readers);
            self.wait_and_serve(&links, timeout);
        }
    }

    /// Does whatever has become possible, and says how soon to call again.
    fn tend(&self, readers: &mut Readers) -> Option<Duration> {
        let (is_busy, is_closing) = (std::mem::take(&mut readers.is_busy), readers.is_closing);
        let (mut must_tick, mut has_arenas) = (is_busy, false);
        readers.newest.take_if(|_| is_closing);
        for reader in &mut readers.all {
            if !reader.has_left
                && (!reader.is_present() || is_closing && reader.role == Role::Getter)
            {
                self.dismiss(reader, &mut readers.returned);
            }
            if reader.has_unsent() {
                reader.flush();
                self.owner_bell.ring();
            }
            if !is_busy || is_closing {
                reader.page.service_asleep.raise(reason::RELEASED);
            }
            reader.collect_releases();
            must_tick |= reader.has_unsent();
            has_arenas |= reader.unmap_retired();
            if is_closing && !reader.has_unsent() {
                reader.page.status.owner_done.set();
                reader.wake(reason::OFFERED);
            }
        }
        if is_closing {
            readers.returned.clear();
            let is_done = |reader: &mut Reader| !reader.holds_blocks();
            (readers.all.extract_if(.., is_done)).for_each(|reader| reader.link.shut_down());
        }
        (must_tick.then_some(TICK)).or(has_arenas.then_some(IDLE_TICK))
    }

    /// Ends the offers to a reader. What it has taken stays its own.
    fn dismiss(&self, reader: &mut Reader, returned: &mut Vec<Arc<Packed>>) {
        reader.has_left = true;
        let untaken = reader.recall();
        if reader.role == Role::Getter {
            returned.extend(untaken);
        }
        self.owner_bell.ring();
    }

    fn wait_and_serve(&mut self, links: &[Arc<Link>], timeout: Option<Duration>) {
        let all = links
            .iter()
            .chain(self.joining.iter().map(|(link, _)| link));
        let mut sources = Vec::from_iter(all.map(|link| link.source()));
        let bell = sources.len();
        sources.push(self.shared.service_bell.source());
        let listener = self.acceptor.as_ref().map(Acceptor::listener);
        let timeout = sooner(timeout, matches!(listener, Some(None)).then_some(BACK_OFF));
        sources.extend(listener.flatten().map(Listener::source));
        let mut ready = Vec::new();
        if let Err(error) = os::wait_any(&sources, timeout, |index| ready.push(index)) {
            tracing::warn!(%error, "the readers' service thread cannot wait");
            std::thread::sleep(BACK_OFF);
            ready.extend(0..sources.len());
        }
        // From the back, so that a removal moves nothing that is still to come.
        for index in ready.into_iter().rev() {
            match index.checked_sub(links.len()) {
                None => self.read_wake_ups(index, &links[index]),
                Some(joining) if index < bell => self.read_join(joining),
                Some(_) if index == bell => self.shared.service_bell.clear(),
                Some(_) => self.accept(),
            }
        }
    }

    fn read_wake_ups(&mut self, index: usize, link: &Link) {
        if link.receive(&mut [0; 256], &mut VecDeque::new()) == Received::Closed {
            let readers = &mut *lock(&self.shared.readers);
            let mut reader = readers.all.remove(index);
            self.dismiss(&mut reader, &mut readers.returned);
            self.survived.push(reader);
        }
    }

    fn accept(&mut self) {
        let link = self.acceptor.as_mut().and_then(Acceptor::accept);
        (self.joining).extend(link.map(|it| (Arc::new(it), FrameReader::default())));
    }

    fn read_join(&mut self, index: usize) {
        let ((link, frames), mut bytes) = (&mut self.joining[index], [0; 2048]);
        let join = match link.receive(&mut bytes, &mut VecDeque::new()) {
            Received::Bytes(len) => {
                frames.feed(&bytes[..len]);
                frames.first::<Join>(ONLY_READERS).transpose()
            }
            Received::Nothing => None,
            Received::Closed => Some(Err(error!(PeerDied, "a reader left as it was joining"))),
        };
        let Some(join) = join else { return };
        let (link, _) = self.joining.remove(index);
        if let Err(error) = join.and_then(|(_, role)| self.admit(&link, role)) {
            refuse(&link, &error);
        }
        drop(link);
        self.acceptor.iter_mut().for_each(Acceptor::restore_spare);
    }

    fn admit(&mut self, link: &Arc<Link>, role: Role) -> Result<()> {
        if !(self.admits)(role) {
            bail!(InvalidInput, "this name has no reader of the kind {role:?}");
        }
        let (page, segment) = SharedPage::create()
            .map_err(|error| error.context("the other side cannot add a reader"))?;
        Step::ReaderMade.reached();
        // Under the lock, so that every send that starts after `connect` has returned meets it.
        let mut readers = lock(&self.shared.readers);
        let watch = MappingWatch::pass(segment, |page| {
            link.send(&greeting(Ok(())), &[page, self.owner_bell.handle()])
        })?;
        self.joined += 1;
        let mut reader = Reader::new(self.joined, role, link.clone(), page, watch);
        if let (Role::Latest, Some(newest)) = (role, &readers.newest) {
            reader.offer(newest.clone(), false);
        }
        // A `connect` waits for this, so that a receive right after it finds the newest batch.
        let _ = link.send(&protocol::frame(&Notice::Wake), &[]);
        readers.all.push(reader);
        self.owner_bell.ring();
        Ok(())
    }
}
