//! The loader: turns epochs into orders, and remembers where it stands.

use std::fmt;
use std::time::Duration;

use pinlane::{Batch, ErrorKind, Interrupter, Result, Stream, Wait};

use crate::engine::{Meter, Stats};
use crate::error::{ensure, fault};
use crate::feed::{Fed, Feed};
use crate::sampling::{Batching, Sampling, Sequence};
use crate::schedule::{Dispatch, Position};
use crate::state::State;
use crate::worker::{Description, INTRODUCTION, Setup, encode_indices};

/// What the builder has settled, apart from the workers.
pub(crate) struct Recipe {
    pub sampling: Sampling,
    pub batching: Batching,
    pub seed: u64,
    pub workers: usize,
    pub in_order: bool,
    pub prefetch_epochs: bool,
    pub timeout: Option<Duration>,
}

enum Phase {
    /// The epoch will start from here when its first batch is asked for.
    Ahead(Position),
    Running {
        /// `None` for a stream.
        sequence: Option<Sequence>,
        /// The sampler's state before it gave that sequence.
        sampler_state: Option<Vec<u8>>,
    },
}

/// Delivers batches that its workers make ahead of time. Start one with [`Loader::builder`].
///
/// Dropping it ends its workers. Batches that were delivered stay valid.
pub struct Loader {
    feed: Box<dyn Feed>,
    setup: Setup,
    sampling: Sampling,
    sampler_name: String,
    timeout: Option<Duration>,
    epoch: u64,
    phase: Phase,
    /// The checksum of this epoch's indices, once they are drawn or if a loaded state has it.
    order_checksum: Option<u64>,
    order: Vec<u8>,
    prefetch_epochs: bool,
    /// Whether the next epoch is still to be guessed in this one.
    will_guess: bool,
    meter: Meter,
}

/// Waits until every worker has built its dataset, and checks that they have the same.
fn introduce(feed: &mut dyn Feed, workers: usize, wait: Wait) -> Result<Description> {
    feed.begin_epoch(0, INTRODUCTION, Position::default())?;
    (0..workers).for_each(|_| feed.submit(&[]));
    let mut agreed = None;
    while let Fed::Batch(batch) = feed.next(wait)? {
        let dataset = Description::decode(batch.value())?;
        let first = *agreed.get_or_insert(dataset);
        ensure!(
            dataset == first,
            InvalidInput,
            "one worker has {first}, but another has {dataset}"
        );
    }
    agreed.ok_or_else(|| fault!(Protocol, "no worker described its dataset"))
}

impl Loader {
    pub(crate) fn start(mut feed: Box<dyn Feed>, mut recipe: Recipe) -> Result<Self> {
        let dataset = introduce(&mut *feed, recipe.workers, recipe.timeout.into())?;
        recipe.sampling.check(dataset.len)?;
        if dataset.is_stream() {
            recipe.batching.check_stream()?;
        }
        if let Some(count) = dataset.len.and_then(|len| recipe.sampling.count(len)) {
            recipe.batching.check(count)?;
        }
        // Where a batch depends on who makes it, only a rotation gives the same batches each time.
        let is_personal = dataset.is_stream() || dataset.is_stateful;
        if recipe.prefetch_epochs {
            ensure!(
                !is_personal,
                InvalidInput,
                "prefetch_epochs cannot be exact with {dataset}, which a wrong guess would move \
                 on; it needs an indexed dataset that has no `state`"
            );
            let len = dataset.len.unwrap_or_default();
            recipe.sampling.check_peeking(len, recipe.seed)?;
        }
        let dispatch = match is_personal && recipe.in_order {
            true => Dispatch::Rotation,
            false => Dispatch::Free,
        };
        feed.settle(dataset, dispatch);
        tracing::debug!(%dataset, workers = recipe.workers, "loader started");
        Ok(Self {
            phase: Phase::Ahead(epoch_start(dataset, feed.schedule().position().clone())),
            feed,
            setup: Setup {
                dataset,
                batching: recipe.batching,
                seed: recipe.seed,
                workers: recipe.workers,
            },
            sampler_name: recipe.sampling.name(),
            sampling: recipe.sampling,
            timeout: recipe.timeout,
            epoch: 0,
            order_checksum: None,
            order: Vec::new(),
            prefetch_epochs: recipe.prefetch_epochs,
            will_guess: false,
            meter: Meter::default(),
        })
    }

    /// The batches of epoch `number`: the rest of it if the loader stands inside that epoch, as
    /// after a `break` or a [resume](Self::load_state), and otherwise all of it.
    pub fn epoch(&mut self, number: u64) -> Epoch<'_> {
        if number != self.epoch {
            self.go_to(number);
        }
        Epoch {
            loader: self,
            is_over: false,
        }
    }

    /// The epoch that the next batch belongs to.
    pub fn current_epoch(&self) -> u64 {
        self.epoch
    }

    /// The next batch, or `None` once at the end of each epoch; the next call starts the next epoch.
    ///
    /// The loader stays usable after every error. A worker's failure takes its batch's place. After
    /// a timeout or an interrupt the next call waits on. After a death it starts a replacement.
    pub fn next_batch(&mut self) -> Result<Option<Batch>> {
        self.next_batch_within(self.timeout)
    }

    /// Like [`next_batch`](Self::next_batch), with `wait` in place of the builder's timeout.
    pub fn next_batch_within(&mut self, wait: impl Into<Wait>) -> Result<Option<Batch>> {
        let wait = wait.into();
        self.begin()?;
        let entered = self.meter.enter();
        let next = self.take(wait);
        self.meter.leave(entered, matches!(next, Ok(Some(_))));
        next
    }

    fn take(&mut self, wait: Wait) -> Result<Option<Batch>> {
        loop {
            self.submit_orders();
            if self.will_guess {
                self.guess_next_epoch()?;
            }
            if !self.feed.is_ready() {
                self.meter.note_wait();
            }
            match self.feed.next(wait)? {
                Fed::Batch(batch) => {
                    self.submit_orders();
                    self.meter.count(batch.route(), batch.byte_len());
                    return Ok(Some(batch));
                }
                Fed::Ended => {}
                Fed::Idle => {
                    self.go_to(self.epoch.wrapping_add(1));
                    return Ok(None);
                }
            }
        }
    }

    fn begin(&mut self) -> Result<()> {
        let Phase::Ahead(from) = &self.phase else {
            return Ok(());
        };
        let sampler_state = self.sampling.state()?;
        let (seed, epoch) = (self.setup.seed, self.epoch);
        let len = self.setup.dataset.len;
        let sequence = len.map(|len| self.sampling.draw(len, seed, epoch));
        let begun = sequence.transpose().and_then(|sequence| {
            let batches = sequence
                .as_ref()
                .map(|s| self.setup.batching.batches(s.count));
            check_inside(from, batches)?;
            let checksum = sequence.as_ref().and_then(|it| it.checksum);
            ensure!(
                self.order_checksum
                    .is_none_or(|saved| Some(saved) == checksum),
                InvalidData,
                "the sampler did not repeat the indices of epoch {epoch} that it gave before the \
                 state was saved, so samples would be lost or repeated; they must follow from \
                 its arguments and its `state`"
            );
            self.feed
                .begin_epoch(epoch, &self.setup.encode(), from.clone())?;
            Ok(sequence)
        });
        match begun {
            Ok(sequence) => {
                self.meter.pause();
                self.will_guess = self.prefetch_epochs;
                self.order_checksum = sequence.as_ref().and_then(|it| it.checksum);
                self.phase = Phase::Running {
                    sequence,
                    sampler_state,
                };
                Ok(())
            }
            // The next call asks the sampler again, and must get the same answer.
            Err(error) => self
                .sampling
                .restore(sampler_state.as_deref())
                .and(Err(error)),
        }
    }

    fn submit_orders(&mut self) {
        let Phase::Running { sequence, .. } = &self.phase else {
            return;
        };
        let batching = &self.setup.batching;
        while let Some(number) = self.feed.schedule().wanted(0) {
            if let Some(sequence) = sequence {
                if number >= batching.batches(sequence.count) {
                    return;
                }
                encode_indices(batching.indices(sequence, number), &mut self.order);
            }
            self.feed.submit(&self.order);
        }
    }

    /// Does nothing until this epoch's orders have all been submitted.
    fn guess_next_epoch(&mut self) -> Result<()> {
        let (Some(len), Some(batches)) = (self.setup.dataset.len, self.batches_per_epoch()) else {
            return Ok(());
        };
        if self.feed.schedule().next_number() < batches {
            return Ok(());
        }
        self.will_guess = false;
        let (epoch, batching) = (self.epoch.wrapping_add(1), self.setup.batching);
        let plan = self.feed.schedule().plan;
        let sequence = self.sampling.peek(len, self.setup.seed, epoch)?;
        if let (Some(sequence), Some(engine)) = (sequence, self.feed.engine_mut()) {
            let numbers = (0..batching.batches(sequence.count)).take(plan.prefetch * plan.workers);
            let orders = numbers.map(|number| {
                encode_indices(batching.indices(&sequence, number), &mut self.order);
                self.order.clone()
            });
            engine.guess_epoch(epoch, &self.setup.encode(), orders.collect());
        }
        Ok(())
    }

    /// Drops the next epoch's batches that were [made early](crate::LoaderBuilder::prefetch_epochs).
    /// Call it after you have changed what the dataset reads, before that epoch's first batch.
    pub fn discard_prefetched(&mut self) {
        if let Some(engine) = self.feed.engine_mut() {
            engine.discard_guess();
        }
    }

    fn position(&self) -> Position {
        match &self.phase {
            Phase::Ahead(position) => position.clone(),
            Phase::Running { .. } => self.feed.schedule().position().clone(),
        }
    }

    fn go_to(&mut self, epoch: u64) {
        self.phase = Phase::Ahead(epoch_start(self.setup.dataset, self.position()));
        (self.epoch, self.order_checksum) = (epoch, None);
    }

    /// How many batches an epoch has on this rank. `None` for a stream, and for a custom sampler
    /// before the epoch's first batch.
    pub fn batches_per_epoch(&self) -> Option<u64> {
        let count = match &self.phase {
            Phase::Running { sequence, .. } => sequence.as_ref()?.count,
            Phase::Ahead(_) => self.sampling.count(self.setup.dataset.len?)?,
        };
        Some(self.setup.batching.batches(count))
    }

    /// Where the loader stands. It never waits for a worker.
    ///
    /// It fails in the middle of an epoch of a stream that has no state of its own, and if the
    /// sampler's `state` does.
    pub fn state(&self) -> Result<State> {
        let (dataset, mut position) = (self.setup.dataset, self.position());
        ensure!(
            dataset.is_replayable() || position.is_start(),
            Unsupported,
            "this stream cannot be resumed mid-epoch, because it has no `state` and `restore`"
        );
        if !dataset.is_stateful || (dataset.is_stream() && position.is_start()) {
            // Nothing depends on who made which batch, so any number of workers can go on.
            (position.workers, position.next_worker) = (Vec::new(), 0);
        }
        let sampler_state = match &self.phase {
            Phase::Ahead(_) => self.sampling.state()?,
            Phase::Running { sampler_state, .. } => sampler_state.clone(),
        };
        let (setup, name) = (&self.setup, &self.sampler_name);
        Ok(State::new(
            setup,
            name,
            self.epoch,
            sampler_state,
            position,
            self.order_checksum,
        ))
    }

    /// Goes on from `state`, with its seed, and without reading the samples before it.
    ///
    /// A state from another dataset length, batch size, sampler or shard is refused, and the loader
    /// stays as it was. A custom sampler that gives other indices than it did is refused at the
    /// next batch. The number of workers may differ unless the dataset has a state of its own.
    pub fn load_state(&mut self, state: &State) -> Result<()> {
        state.check(&self.setup, &self.sampler_name)?;
        let count = self
            .setup
            .dataset
            .len
            .and_then(|len| self.sampling.count(len));
        check_inside(
            &state.position,
            count.map(|n| self.setup.batching.batches(n)),
        )?;
        ensure!(
            state.sampler_state.is_some() || self.sampling.state()?.is_none(),
            InvalidData,
            "the state was saved with a sampler that has no state, but this loader's has one"
        );
        self.sampling.restore(state.sampler_state.as_deref())?;
        self.discard_prefetched();
        self.setup.seed = state.seed;
        (self.epoch, self.order_checksum) = (state.epoch, state.order_checksum);
        self.phase = Phase::Ahead(state.position.clone());
        Ok(())
    }

    /// Counters, among them whether the workers or the consumer set the pace.
    pub fn stats(&self) -> Stats {
        let mut stats = self.meter.stats.clone();
        if let Some(engine) = self.feed.engine() {
            (stats.respawns, stats.transport) = (engine.respawns(), engine.receiver().stats());
            let guesses = engine.guesses();
            (stats.right_guesses, stats.wrong_guesses) = (guesses.right, guesses.wrong);
        }
        stats
    }

    /// Why batches take the route that they do.
    pub fn route_reason(&self) -> String {
        match self.feed.engine() {
            Some(engine) => engine.receiver().route_reason(),
            None => "there are no workers, so batches are made in place".into(),
        }
    }

    /// A handle with which another thread can end a wait. `None` if the loader never waits,
    /// because it makes its batches on the calling thread.
    pub fn interrupter(&self) -> Option<Interrupter> {
        Some(self.feed.engine()?.receiver().interrupter())
    }

    /// The number of a descriptor (on Windows, a handle) for an event loop. `None` if the loader
    /// never waits, because it makes its batches on the calling thread.
    ///
    /// Call [`next_batch_within`](Self::next_batch_within) with [`Wait::Never`] until it fails with
    /// [`Timeout`](ErrorKind::Timeout), and then wait for the descriptor to become readable. It
    /// does so when a batch is due, and when a worker has died or must be replaced.
    pub fn raw_descriptor(&self) -> Option<i64> {
        Some(self.feed.engine()?.raw_descriptor())
    }

    /// Names the stream that will use device batches; see [`pinlane::Receiver::set_stream`].
    pub fn set_stream(&mut self, stream: Stream) {
        if let Some(engine) = self.feed.engine_mut() {
            engine.receiver_mut().set_stream(stream);
        }
    }

    /// Names the only stream that touches batches; see [`pinlane::Receiver::set_fence_stream`].
    pub fn set_fence_stream(&mut self, stream: Option<Stream>) {
        if let Some(engine) = self.feed.engine_mut() {
            engine.receiver_mut().set_fence_stream(stream);
        }
    }
}

/// The start of a new epoch after `position`. Only an indexed dataset's state outlasts an epoch.
fn epoch_start(dataset: Description, position: Position) -> Position {
    match dataset.is_stateful && !dataset.is_stream() {
        true => position.carried_over(),
        false => Position::default(),
    }
}

fn check_inside(position: &Position, batches: Option<u64>) -> Result<()> {
    let reached = position
        .ahead
        .last()
        .map_or(position.delivered, |last| last + 1);
    match batches {
        Some(batches) if reached > batches => Err(fault!(
            InvalidData,
            "the state has reached batch {reached}, but the epoch has {batches}"
        )),
        _ => Ok(()),
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader")
            .field("setup", &self.setup)
            .field("epoch", &self.epoch)
            .finish_non_exhaustive()
    }
}

/// The batches of one epoch, from [`Loader::epoch`].
///
/// It goes on after a dataset's error, a timeout or an interrupt. Any other error, such as a
/// worker's death, is its last item; calling [`Loader::epoch`] again takes the epoch up from there.
#[derive(Debug)]
#[must_use = "an epoch loads nothing until it is iterated"]
pub struct Epoch<'a> {
    loader: &'a mut Loader,
    is_over: bool,
}

impl Epoch<'_> {
    /// The loader, for its [`state`](Loader::state) and [`stats`](Loader::stats) mid-epoch.
    pub fn loader(&self) -> &Loader {
        self.loader
    }
}

impl Iterator for Epoch<'_> {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Self::Item> {
        use ErrorKind::{Interrupted, Timeout, Worker};
        if self.is_over {
            return None;
        }
        let next = self.loader.next_batch().transpose();
        self.is_over = match &next {
            Some(Ok(_)) => false,
            Some(Err(error)) => !matches!(error.kind(), Worker | Timeout | Interrupted),
            None => true,
        };
        next
    }
}

impl std::iter::FusedIterator for Epoch<'_> {}
