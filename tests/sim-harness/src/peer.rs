//! A second process that makes driver calls on request, for checks of IPC.

use std::io;
use std::process::Command;

use test_support::Child;

use crate::cuda::{self, Event, Gate, IpcHandle, Result, Stream};

/// A process that runs [`Peer::serve`]. It holds one allocation and one event, and is killed on drop.
pub struct Peer {
    child: Child,
}

impl Peer {
    /// Starts `command`, which must call [`Peer::serve`]. It has made no driver call yet.
    pub fn spawn(command: &mut Command) -> Self {
        let child = Child::spawn(command);
        Self { child }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Gives it a context on its device 0, and returns that device's UUID.
    pub fn start(&mut self) -> Result<Vec<u8>> {
        self.ask("start", &[])
    }

    /// Has it allocate 2 MiB full of `byte`, and export them.
    pub fn export(&mut self, byte: u8) -> Result<IpcHandle> {
        self.ask("export", &[byte]).map(|bytes| handle(&bytes))
    }

    /// Has it open a memory handle, and returns the address there.
    pub fn open(&mut self, handle: IpcHandle) -> Result<u64> {
        self.ask("open", &handle.0)
            .map(|bytes| u64::from_ne_bytes(bytes.try_into().expect("an address")))
    }

    /// The first byte of its memory.
    pub fn read(&mut self) -> Result<u8> {
        self.ask("read", &[]).map(|bytes| bytes[0])
    }

    /// Has it close its memory once.
    pub fn close(&mut self) -> Result {
        self.ask("close", &[]).map(drop)
    }

    /// Has it free the memory that it exported.
    pub fn free(&mut self) -> Result {
        self.ask("free", &[]).map(drop)
    }

    /// Has it queue, behind a gate, a write of `byte` and then a record of an interprocess event.
    pub fn write_behind_gate(&mut self, byte: u8) -> Result<IpcHandle> {
        self.ask("write", &[byte]).map(|bytes| handle(&bytes))
    }

    /// Opens that gate.
    pub fn open_gate(&mut self) -> Result {
        self.ask("ungate", &[]).map(drop)
    }

    /// Has it destroy that event.
    pub fn destroy_event(&mut self) -> Result {
        self.ask("destroy", &[]).map(drop)
    }

    /// Answers requests on standard input until it ends.
    pub fn serve() {
        let mut held = Held {
            address: 0,
            event: Event(0),
            gate: None,
        };
        for line in io::stdin().lines().map_while(io::Result::ok) {
            let (request, argument) = decode(&line);
            let answer = held.answer(request, &argument);
            println!(
                "{}",
                encode(
                    &answer.as_ref().err().unwrap_or(&0).to_string(),
                    &answer.unwrap_or_default()
                )
            );
        }
    }

    fn ask(&mut self, request: &str, argument: &[u8]) -> Result<Vec<u8>> {
        self.child.tell(&encode(request, argument));
        match decode(&self.child.hear()) {
            ("0", bytes) => Ok(bytes),
            (code, _) => Err(code.parse().expect("the peer answers with a code")),
        }
    }
}

struct Held {
    address: u64,
    event: Event,
    gate: Option<Gate>,
}

impl Held {
    fn answer(&mut self, request: &str, argument: &[u8]) -> Result<Vec<u8>> {
        const LEN: usize = 2 << 20;
        match request {
            "start" => {
                return cuda::start(0)
                    .and_then(|_| cuda::device_uuid(0))
                    .map(Vec::from);
            }
            "export" => {
                self.address = cuda::alloc(LEN)?;
                cuda::fill(self.address, argument[0], LEN, Stream::LEGACY)?;
                cuda::synchronize_context()?;
                return Ok(cuda::export(self.address)?.0.into());
            }
            "open" => {
                self.address = cuda::open(handle(argument), 1)?;
                return Ok(self.address.to_ne_bytes().into());
            }
            "write" => {
                self.event = cuda::create_event(2 | 4)?;
                let handle = cuda::export_event(self.event)?;
                self.gate = Some(Gate::close(Stream::LEGACY)?);
                cuda::fill(self.address, argument[0], 1, Stream::LEGACY)?;
                cuda::record(self.event, Stream::LEGACY)?;
                return Ok(handle.0.into());
            }
            "read" => return cuda::read(self.address, 1, Stream::LEGACY),
            "close" => cuda::close(self.address)?,
            "free" => cuda::free(self.address)?,
            "ungate" => self.gate = None,
            "destroy" => cuda::destroy_event(self.event)?,
            _ => panic!("unknown request {request}"),
        }
        Ok(Vec::new())
    }
}

fn handle(bytes: &[u8]) -> IpcHandle {
    IpcHandle(bytes.try_into().expect("a handle of 64 bytes"))
}

/// A message is a word, then bytes in decimal.
fn encode(word: &str, bytes: &[u8]) -> String {
    bytes
        .iter()
        .fold(word.to_owned(), |line, byte| format!("{line} {byte}"))
}

fn decode(line: &str) -> (&str, Vec<u8>) {
    let mut words = line.split_whitespace();
    let first = words.next().expect("the peer is alive");
    (
        first,
        words.map(|word| word.parse().expect("a byte")).collect(),
    )
}
