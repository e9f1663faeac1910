//! A loader's options, and the four ways to start one.

use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fmt, iter};

use pinlane::{Backing, Device, Error, ReceiverOptions, Result};

use crate::dataset::{DatasetResult, Source, guard};
use crate::error::ensure;
use crate::feed::{Inline, Launcher, Parallel};
use crate::loader::{Loader, Recipe};
use crate::sampling::{Batching, Sampler, Sampling, Shard, Weights};
use crate::schedule::{Dispatch, Plan};
use crate::supervisor::{OnWorkerDeath, Policy};
use crate::worker::check_may_start_workers;

/// The options of a [`Loader`]. It starts with [`processes`](Self::processes),
/// [`command`](Self::command), [`threads`](Self::threads) or [`no_workers`](Self::no_workers), which
/// return when every worker has built its dataset.
#[must_use]
pub struct LoaderBuilder {
    /// Bad weights are reported at the start, like every other bad option.
    sampling: Result<Sampling>,
    batching: Batching,
    seed: u64,
    in_order: bool,
    prefetch: usize,
    prefetch_epochs: bool,
    timeout: Option<Duration>,
    policy: Policy,
    /// `None` until an option asks for something that only a channel can do.
    receiver: Option<ReceiverOptions>,
}

impl Loader {
    /// The default options: batches of one sample, in sequence, on the host.
    pub fn builder() -> LoaderBuilder {
        LoaderBuilder {
            sampling: Ok(Sampling::Sequential),
            batching: Batching {
                batch_size: 1,
                drop_last: false,
                shard: Shard::default(),
                pad_shards: false,
            },
            seed: 0,
            in_order: true,
            prefetch: 2,
            prefetch_epochs: false,
            timeout: None,
            policy: Policy::default(),
            receiver: None,
        }
    }
}

impl LoaderBuilder {
    /// How many samples make a batch. The default is 1.
    pub fn batch_size(mut self, samples: usize) -> Self {
        self.batching.batch_size = samples;
        self
    }

    /// Whether to drop batches that are not full. Every rank then gets as many batches of a
    /// [`Dataset`](crate::Dataset) as the others.
    pub fn drop_last(mut self, drop_last: bool) -> Self {
        self.batching.drop_last = drop_last;
        self
    }

    /// Whether each epoch has its own random order. `true` replaces any other sampler; `false`
    /// leaves it in place.
    pub fn shuffle(mut self, shuffle: bool) -> Self {
        if shuffle {
            self.sampling = Ok(Sampling::Shuffle);
        } else if matches!(self.sampling, Ok(Sampling::Shuffle)) {
            self.sampling = Ok(Sampling::Sequential);
        }
        self
    }

    /// Draws `draws` samples an epoch, with replacement, each as likely as its weight says. This
    /// replaces any other sampler.
    pub fn weighted(mut self, weights: impl Into<Vec<f64>>, draws: usize) -> Self {
        let weights = Weights::new(weights.into());
        self.sampling = weights.map(|weights| Sampling::Weighted { weights, draws });
        self
    }

    /// Lets `sampler` choose each epoch's samples. This replaces any other sampler.
    pub fn sampler(mut self, sampler: impl Sampler + 'static) -> Self {
        self.sampling = Ok(Sampling::Custom(Box::new(sampler)));
        self
    }

    /// The source of all randomness; give every rank the same. The default is 0.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = seed;
        self
    }

    /// Loads only this rank's share, such as [`Shard::from_env`]'s. Together the ranks get each of
    /// the sampler's indices once, so their shares may differ by one sample.
    pub fn shard(mut self, shard: Shard) -> Self {
        self.batching.shard = shard;
        self
    }

    /// Whether to repeat the epoch's first samples so that all ranks get equally many. It is
    /// refused for a stream.
    pub fn pad_shards(mut self, pad_shards: bool) -> Self {
        self.batching.pad_shards = pad_shards;
        self
    }

    /// Whether batches arrive in the sampler's order, which is the default, or as they are ready.
    pub fn in_order(mut self, in_order: bool) -> Self {
        self.in_order = in_order;
        self
    }

    /// How many batches are made ahead for each worker. The default is 2.
    pub fn prefetch(mut self, batches: usize) -> Self {
        self.prefetch = batches;
        self
    }

    /// Whether the workers start on the next epoch as this one runs out. The default is `false`.
    ///
    /// Early batches are kept only if the epoch's number, seed and indices turn out as guessed, and
    /// one that failed is made again. A custom sampler is asked ahead of time, also for the epoch
    /// after your last, and then restored. After a change to what the dataset reads, call
    /// [`Loader::discard_prefetched`]. A stream, and a dataset with a state, are refused.
    pub fn prefetch_epochs(mut self, prefetch_epochs: bool) -> Self {
        self.prefetch_epochs = prefetch_epochs;
        self
    }

    /// How long to wait for the workers to start, and for each batch. The default is no limit.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Whether a worker's death is an error, which is the default, or is made good.
    pub fn on_worker_death(mut self, action: OnWorkerDeath) -> Self {
        self.policy.on_death = action;
        self
    }

    /// How many workers one batch may kill before [`OnWorkerDeath::Respawn`] gives up. The default
    /// is 3.
    pub fn max_tries(mut self, tries: u32) -> Self {
        self.policy.max_tries = tries;
        self
    }

    /// Delivers batches on `device`, uploaded ahead of the consumer.
    pub fn device(self, device: Device) -> Self {
        match device.is_cpu() && self.receiver.is_none() && !is_device_route_forced() {
            true => self,
            false => self.receiver_options(|options| options.device(device)),
        }
    }

    /// Whether batches that stay on the host lie in pinned memory.
    pub fn pin_memory(self, pin_memory: bool) -> Self {
        match !pin_memory && self.receiver.is_none() {
            true => self,
            false => self.receiver_options(|options| options.pin_memory(pin_memory)),
        }
    }

    /// The most shared memory that batches may take, in bytes.
    pub fn memory_limit(self, bytes: usize) -> Self {
        self.receiver_options(|options| options.memory_limit(bytes))
    }

    /// What the shared memory is made of.
    pub fn backing(self, backing: Backing) -> Self {
        self.receiver_options(|options| options.backing(backing))
    }

    /// Changes any other option of the loader's receiver. The loader itself decides `in_flight`
    /// and how many lanes there are.
    pub fn receiver_options(
        mut self,
        change: impl FnOnce(ReceiverOptions) -> ReceiverOptions,
    ) -> Self {
        self.receiver = Some(change(self.receiver.unwrap_or_default()));
        self
    }

    /// Starts `workers` copies of this program, with this process's arguments. Each must find that
    /// it [`is_worker`](crate::is_worker) and call [`serve`](crate::serve).
    pub fn processes(self, workers: usize) -> Result<Loader> {
        check_may_start_workers(true)?;
        let unknown = |error| Error::from(error).context("cannot find this program");
        let mut command = Command::new(env::current_exe().map_err(unknown)?);
        let mut arguments = env::args_os();
        if let Some(name) = arguments.next() {
            pinlane::internal::process::set_name(&mut command, &name);
        }
        command.args(arguments).stdin(Stdio::null());
        self.start(workers, Launcher::processes(command))
    }

    /// Runs `command` for each of `workers` workers. It must call [`serve`](crate::serve), or its
    /// equal in another language, and finds the loader through its environment.
    pub fn command(self, workers: usize, command: Command) -> Result<Loader> {
        check_may_start_workers(false)?;
        self.start(workers, Launcher::processes(command))
    }

    /// Starts `workers` threads, each with a clone of `dataset`. With 0 it is
    /// [`no_workers`](Self::no_workers).
    pub fn threads<Kind: 'static>(
        self,
        workers: usize,
        dataset: impl Source<Kind> + Clone + Send + 'static,
    ) -> Result<Loader> {
        match workers {
            0 => self.no_workers(dataset),
            _ => self.start(workers, Launcher::threads(iter::repeat(dataset))),
        }
    }

    /// Like [`threads`](Self::threads), but each thread builds its own dataset, and may fail to.
    /// The dataset need not be `Clone`.
    pub fn threads_with<Kind: 'static, D: Source<Kind> + Send + 'static>(
        self,
        workers: usize,
        build: impl FnOnce() -> DatasetResult<D> + Clone + Send + 'static,
    ) -> Result<Loader> {
        match workers {
            0 => self.no_workers(guard(build)?),
            _ => self.start(workers, Launcher::threads_with(iter::repeat(build))),
        }
    }

    /// Makes each batch on the calling thread when it is asked for, in ordinary memory.
    ///
    /// A device, pinning, a forced route or any other receiver option needs a channel. One thread then stands in,
    /// a batch ahead.
    pub fn no_workers<Kind: 'static>(
        self,
        dataset: impl Source<Kind> + Send + 'static,
    ) -> Result<Loader> {
        ensure!(
            !self.prefetch_epochs,
            InvalidInput,
            "prefetch_epochs needs at least 1 worker, not 0"
        );
        if self.receiver.is_some() || is_device_route_forced() {
            let launcher = Launcher::threads(iter::once(dataset));
            return self.prefetch(1).start(1, launcher);
        }
        Loader::start(Box::new(Inline::new(dataset)), self.recipe(1)?)
    }

    fn start(mut self, workers: usize, launcher: Launcher) -> Result<Loader> {
        let plan = Plan {
            workers,
            prefetch: self.prefetch,
            dispatch: Dispatch::Rotation,
            in_order: self.in_order,
        };
        let (options, policy) = (self.receiver.take().unwrap_or_default(), self.policy);
        let recipe = self.recipe(workers)?;
        let feed = Parallel::start(launcher, options, plan, policy)?;
        Loader::start(Box::new(feed), recipe)
    }

    fn recipe(self, workers: usize) -> Result<Recipe> {
        for (name, is_zero) in [
            ("batch_size", self.batching.batch_size == 0),
            ("prefetch", self.prefetch == 0),
            ("max_tries", self.policy.max_tries == 0),
        ] {
            ensure!(!is_zero, InvalidInput, "{name} must be at least 1, not 0");
        }
        Ok(Recipe {
            sampling: self.sampling?,
            batching: self.batching,
            seed: self.seed,
            workers,
            in_order: self.in_order,
            prefetch_epochs: self.prefetch_epochs,
            timeout: self.timeout,
        })
    }
}

/// Whether `PINLANE_ROUTE` asks for something that only a channel can do, or refuse.
fn is_device_route_forced() -> bool {
    let forced = env::var_os("PINLANE_ROUTE").unwrap_or_default();
    !matches!(forced.to_str(), Some("" | "auto" | "shared"))
}

impl fmt::Debug for LoaderBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LoaderBuilder")
            .field("batching", &self.batching)
            .field("seed", &self.seed)
            .finish_non_exhaustive()
    }
}
