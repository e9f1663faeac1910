//! Moving a sender to its receiver's successor.

use super::descriptor::Descriptor;
use super::{Sender, loans};
use crate::error::Result;
use crate::wait::Wait;

impl Sender {
    /// Makes a call, and with the option `reconnect` makes it again on each new lane.
    #[inline(always)]
    pub(super) fn reconnecting<T>(
        &mut self,
        wait: Wait,
        mut call: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<T> {
        loop {
            match call(self) {
                Err(end) if self.options.reconnects_after(&end) => self.reconnect(wait)?,
                outcome => return outcome,
            }
        }
    }

    /// Tensors that were reserved on the old lane keep its arenas mapped, and a send copies them.
    #[cold]
    fn reconnect(&mut self, wait: Wait) -> Result<()> {
        let connection = self.options.open(&self.name, wait, &self.waiter)?;
        let descriptor = Descriptor::new(&connection.link, self.waiter.bell())?;
        self.loans = loans::Loans::new();
        self.connection.link.shut_down();
        (self.connection, self.descriptor, self.asking) = (connection, descriptor, None);
        self.unacknowledged.clear();
        self.incoming.clear();
        Ok(())
    }
}
