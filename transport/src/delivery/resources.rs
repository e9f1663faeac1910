//! The memory accounts and the devices of one receiver or subscriber. A receiver's pool uses them too.

use super::DeliveryOptions;
use crate::arena::{Budget, DevicePool, ReleaseQueue};
use crate::device::Gpu;
use crate::error::Result;
use crate::lock;
use crate::os::Bell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, Weak};

/// One kind of memory.
pub struct Account {
    pub budget: Arc<Budget>,
    /// The bytes of lent arenas that have been received and not released.
    pub held: AtomicUsize,
    /// The part of that which is in batches read ahead, and so not the consumer's doing.
    pub read_ahead: AtomicUsize,
    /// The bytes that wait for a fence.
    pub fenced: AtomicUsize,
}

impl Account {
    fn new(name: &'static str, limit: Option<usize>) -> Self {
        Self {
            budget: Arc::new(Budget::new(name, limit)),
            held: 0.into(),
            read_ahead: 0.into(),
            fenced: 0.into(),
        }
    }

    pub fn held_by_consumer(&self) -> usize {
        let held = self.held.load(Ordering::Relaxed);
        held.saturating_sub(self.read_ahead.load(Ordering::Relaxed))
    }
}

/// Which devices may get arenas for IPC.
#[derive(Clone, Debug)]
pub enum IpcPolicy {
    AnyDevice,
    /// This one, and why no other.
    Only([u8; 16], String),
    Refused(String),
}

pub struct Resources {
    pub host: Account,
    pub device: Account,
    pub release_queue: Arc<ReleaseQueue>,
    pub ipc_policy: Mutex<IpcPolicy>,
    /// Wakes the pool, if there is one, when an upload has passed the limit.
    pub(super) pool_bell: Option<Arc<Bell>>,
    gpus: Mutex<Vec<Arc<Gpu>>>,
    upload_pools: Mutex<Vec<Weak<DevicePool>>>,
}

impl Resources {
    /// `reader_bell` wakes the thread that receives.
    pub fn new(options: &DeliveryOptions, reader_bell: Arc<Bell>) -> Self {
        Self {
            host: Account::new("memory_limit", None),
            device: Account::new("device_memory_limit", options.device_memory_limit),
            release_queue: Arc::new(ReleaseQueue::new(reader_bell)),
            ipc_policy: Mutex::new(IpcPolicy::AnyDevice),
            pool_bell: None,
            gpus: Mutex::default(),
            upload_pools: Mutex::default(),
        }
    }

    /// For a reader that has a pool of host arenas.
    pub fn with_pool(self, memory_limit: Option<usize>, pool_bell: Arc<Bell>) -> Self {
        Self {
            host: Account::new("memory_limit", memory_limit),
            pool_bell: Some(pool_bell),
            ..self
        }
    }

    #[inline]
    pub fn account(&self, on_device: bool) -> &Account {
        if on_device { &self.device } else { &self.host }
    }

    /// Opens each device once. This is slow, so the service thread never calls it.
    pub fn gpu(
        &self,
        is_it: impl Fn(&Gpu) -> bool,
        open: impl FnOnce() -> Result<Arc<Gpu>>,
    ) -> Result<Arc<Gpu>> {
        let mut gpus = lock(&self.gpus);
        let gpu = match gpus.iter().find(|gpu| is_it(gpu)) {
            Some(known) => known.clone(),
            None => open().inspect(|gpu| gpus.push(gpu.clone()))?,
        };
        gpu.set_frees_in_background(lock(&self.release_queue.cleanup).caller_fences);
        Ok(gpu)
    }

    /// A pool for the targets of uploads, whose empty arenas the service thread may free.
    pub fn add_upload_pool(&self, gpu: Arc<Gpu>) -> Arc<DevicePool> {
        let (budget, release_queue) = (self.device.budget.clone(), self.release_queue.clone());
        let pool = Arc::new(DevicePool::new(gpu, budget, Some(release_queue)));
        lock(&self.upload_pools).push(Arc::downgrade(&pool));
        pool
    }

    pub fn upload_pools(&self) -> Vec<Arc<DevicePool>> {
        lock(&self.upload_pools)
            .iter()
            .filter_map(Weak::upgrade)
            .collect()
    }
}
