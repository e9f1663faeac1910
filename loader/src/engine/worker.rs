//! A worker's end: takes orders and answers them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use pinlane::{ErrorKind, Result, Sender, SenderOptions, TensorMut, Value, Wait};

use super::message::{Address, Answer, Message, Ticket};
use super::watchdog;
use crate::error::fault;
use crate::supervisor::EXIT_TIME;

/// What a worker should do next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work<'a> {
    /// Get ready for an epoch. There is no reply.
    Epoch {
        /// The epoch's number.
        epoch: u64,
        /// What the consumer gave to `begin_epoch`.
        setup: &'a [u8],
        /// How many replies this worker's predecessors have delivered in the epoch.
        batches: u64,
        /// The state that came with the last of them.
        state: Option<&'a [u8]>,
    },
    /// Answer this order, with exactly one of `reply`, `fail` and `end`.
    Order {
        /// The order's number in the epoch.
        number: u64,
        /// What the consumer submitted.
        order: &'a [u8],
    },
    /// Leave: the worker is dismissed, or the consumer is gone.
    Stop,
}

/// One worker's connection to an [`Engine`](super::Engine).
pub struct Worker {
    sender: Sender,
    index: usize,
    /// Messages that have been read ahead and are not stale.
    inbox: VecDeque<Vec<u8>>,
    /// The message that the last [`Work`] borrows.
    current: Vec<u8>,
    run: u64,
    /// The order that is being answered.
    number: Option<u64>,
    has_ended: bool,
    is_stopped: bool,
    /// How long the watchdog lets this process live after its lane has ended; 0 until it leaves.
    exit_millis: Arc<AtomicU64>,
}

impl Worker {
    /// Connects to the engine that gave out `address`.
    pub fn connect(address: &str, options: SenderOptions) -> Result<Self> {
        let address = Address::parse(address)?;
        // The engine was bound before it gave out the address, so if it is not there it is gone.
        let options = options.wait_for_bind(false).timeout(Wait::Forever);
        Ok(Self {
            sender: options.label(address.label).connect(address.channel)?,
            index: address.worker,
            inbox: VecDeque::new(),
            current: Vec::new(),
            run: 0,
            number: None,
            has_ended: false,
            is_stopped: false,
            exit_millis: Arc::default(),
        })
    }

    /// Which of the engine's workers this is.
    pub fn index(&self) -> usize {
        self.index
    }

    /// Starts a thread that ends this process within a second of the consumer's going.
    pub fn start_watchdog(&self) -> Result<()> {
        watchdog::start(&self.sender, Arc::clone(&self.exit_millis))
    }

    /// The lane, for reserving tensors.
    pub fn sender(&mut self) -> &mut Sender {
        &mut self.sender
    }

    /// Waits for work. After a timeout or an interrupt nothing is lost.
    pub fn next(&mut self, wait: impl Into<Wait>) -> Result<Work<'_>> {
        match self.read_ahead(wait.into()) {
            Err(error) if matches!(error.kind(), ErrorKind::Closed | ErrorKind::PeerDied) => {
                self.is_stopped = true;
            }
            other => other?,
        }
        self.number = None;
        let Some(message) = self.inbox.pop_front().filter(|_| !self.is_stopped) else {
            return Ok(Work::Stop);
        };
        self.current = message;
        Ok(match Message::decode(&self.current)? {
            Message::Epoch {
                run,
                epoch,
                batches,
                setup,
                state,
            } => {
                self.run = run;
                Work::Epoch {
                    epoch,
                    setup,
                    batches,
                    state,
                }
            }
            Message::NextEpoch { run, epoch, setup } => {
                self.run = run;
                Work::Epoch {
                    epoch,
                    setup,
                    batches: 0,
                    state: None,
                }
            }
            Message::Order { number, order } => {
                self.number = Some(number);
                Work::Order { number, order }
            }
            Message::Stop { .. } => Work::Stop,
        })
    }

    /// Reads all that has arrived, since a later message may make the earlier ones stale.
    fn read_ahead(&mut self, wait: Wait) -> Result<()> {
        while !self.is_stopped {
            let message = if self.inbox.is_empty() {
                self.sender.recv_message(wait)?
            } else if let Some(message) = self.sender.try_recv_message()? {
                message
            } else {
                break;
            };
            match Message::decode(&message)? {
                Message::Order { .. } if self.has_ended => {}
                Message::Order { .. } | Message::NextEpoch { .. } => self.inbox.push_back(message),
                Message::Epoch { .. } => {
                    self.has_ended = false;
                    self.inbox.clear();
                    self.inbox.push_back(message);
                }
                Message::Stop { exit_millis } => {
                    self.is_stopped = true;
                    self.exit_millis.store(exit_millis, Ordering::SeqCst);
                }
            }
        }
        Ok(())
    }

    /// Answers the order with a batch. The value is taken only on success.
    pub fn reply(&mut self, value: &mut Value<TensorMut>, wait: impl Into<Wait>) -> Result<()> {
        self.post(Answer::Batch, value, wait.into())
    }

    /// Answers the order with a description of what went wrong.
    pub fn fail(&mut self, value: &mut Value<TensorMut>, wait: impl Into<Wait>) -> Result<()> {
        self.post(Answer::Failed, value, wait.into())
    }

    /// Answers that this worker's stream is over. Its other orders of the epoch are skipped.
    pub fn end(&mut self, wait: impl Into<Wait>) -> Result<()> {
        self.post(Answer::Ended, &mut Value::None, wait.into())?;
        // Nothing has been read since the order was, so the inbox holds only later orders.
        self.inbox.clear();
        self.has_ended = true;
        Ok(())
    }

    /// Sends the state to resume from once the answer that follows has been delivered.
    pub fn attach_state(&mut self, state: &[u8], wait: impl Into<Wait>) -> Result<()> {
        self.post(Answer::State, &mut Value::Bytes(state.into()), wait.into())
    }

    fn post(&mut self, answer: Answer, value: &mut Value<TensorMut>, wait: Wait) -> Result<()> {
        let no_order = || fault!(InvalidInput, "there is no order to answer");
        let ticket = Ticket::new(self.run, self.number.ok_or_else(no_order)?, answer);
        pinlane::internal::send_ticket(&mut self.sender, value, ticket.0, wait)?;
        if answer != Answer::State {
            self.number = None;
        }
        Ok(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if !self.is_stopped {
            self.exit_millis
                .store(EXIT_TIME.as_millis() as u64, Ordering::SeqCst);
        }
    }
}
