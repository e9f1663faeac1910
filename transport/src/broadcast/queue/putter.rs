//! Putting items into a queue.

use super::{ANSWER_TIME, Answer, ticket, timestamp};
use crate::arena::TensorMut;
use crate::batch::Value;
use crate::channel::{Interrupter, Sender, SenderOptions, Wait};
use crate::error::{ErrorKind, Result, bail};

/// One thread's way into a [`Queue`](super::Queue).
#[derive(Debug)]
pub struct Putter {
    sender: Sender,
    requests: i64,
    limit: u64,
    last_put: u64,
}

impl Putter {
    /// Fails with `NotFound` if the queue is gone.
    pub fn connect(name: &str, interrupt_on_signal: bool) -> Result<Self> {
        let options = SenderOptions::new().wait_for_bind(false);
        let mut putter = Self {
            sender: options
                .interrupt_on_signal(interrupt_on_signal)
                .connect(name)?,
            requests: 0,
            limit: 0,
            last_put: 0,
        };
        putter.limit = putter.measure()?.limit;
        Ok(putter)
    }

    /// Where an item's tensors are reserved. Send nothing on it.
    pub fn memory(&mut self) -> &mut Sender {
        &mut self.sender
    }

    /// Puts an item, once there is room. After an error the value is still there.
    pub fn put(&mut self, value: &mut Value<TensorMut>, wait: impl Into<Wait>) -> Result<()> {
        let wait = wait.into();
        let has_room = match self.limit {
            0 => Ok(()),
            _ => self.wait_for_room(wait),
        };
        let outcome = has_room.and_then(|()| {
            // The clock may be set back, and a putter's own items must stay in order.
            self.last_put = timestamp().max(self.last_put);
            self.sender.send_ticket(value, self.last_put, patient(wait))
        });
        if outcome.is_err() && self.limit > 0 {
            let _ = self.request(ticket::WITHDRAW);
        }
        outcome
    }

    fn wait_for_room(&mut self, wait: Wait) -> Result<()> {
        self.request(ticket::ROOM)?;
        if self.answer(patient(wait))?.has_room == 1 {
            return Ok(());
        }
        match self.answer(wait) {
            Err(error) if error.kind() == ErrorKind::Timeout => {
                bail!(Timeout, "the queue is full (the limit is {})", self.limit)
            }
            outcome => outcome.map(drop),
        }
    }

    /// How many items have been put and not got. Every put that has returned is counted.
    pub fn size(&mut self) -> Result<usize> {
        Ok(self.measure()?.size as usize)
    }

    fn measure(&mut self) -> Result<Answer> {
        self.request(ticket::SIZE)?;
        self.answer(Wait::Forever)
    }

    fn request(&mut self, ticket: u64) -> Result<()> {
        self.requests += 1;
        (self.sender).send_ticket(&mut Value::Int(self.requests), ticket, ANSWER_TIME)
    }

    /// The next answer to the last request.
    fn answer(&mut self, wait: Wait) -> Result<Answer> {
        loop {
            let message = self.sender.recv_message(wait)?;
            match bytemuck::try_pod_read_unaligned::<Answer>(&message) {
                Ok(answer) if answer.request == self.requests => return Ok(answer),
                Ok(_) => {}
                Err(_) => bail!(Protocol, "a queue's answer has {} bytes", message.len()),
            }
        }
    }

    /// A handle that ends this putter's waits.
    pub fn interrupter(&self) -> Interrupter {
        self.sender.interrupter()
    }
}

/// A wait that leaves the queue's thread time to do its part.
fn patient(wait: Wait) -> Wait {
    wait.remaining().map(|left| left.max(ANSWER_TIME)).into()
}
