//! Receiving a batch without reading its tree, in order to pass it on.

use super::Receiver;
use crate::delivery::Arrival;
use std::sync::atomic::Ordering::Relaxed;

impl Receiver {
    /// Lets `pass_on` take the blocks of the first lane's next batch, whose tensors have `byte_len`
    /// bytes. If it yields none, the batch is left for an ordinary receive. This never waits.
    #[inline]
    pub(crate) fn relay<T>(
        &mut self,
        byte_len: usize,
        pass_on: impl FnOnce(&mut Arrival) -> Option<T>,
    ) -> Option<T> {
        let inbound = self.lanes.first_mut().filter(|it| it.ahead.is_empty())?;
        let mut arrival = inbound.read(&mut self.spare)?;
        let Some(passed) = pass_on(&mut arrival) else {
            inbound.ahead.push_back(arrival);
            return None;
        };
        inbound.count_delivery(self.in_flight, 1);
        (self.taken.byte_len, self.taken.downloaded) = (byte_len, false);
        self.stats.count(&self.taken);
        self.shared.batches.store(self.stats.batches, Relaxed);
        self.shared.nudge();
        self.spare = Some(arrival);
        Some(passed)
    }
}
