//! Worker processes: this executable started again, with a job to do.

use std::ops::Range;
use std::process;
use std::time::Duration;

use pinlane::{Device, Error, ErrorKind, Layout, Result, Sender, TensorMut};
use serde::{Deserialize, Serialize};
use sim_harness::cuda;
use test_support::{Child, Role};

use super::PATIENCE;
use super::sample::Sample;
use super::user::User;

/// The exit code of a worker whose job returned an error.
const REFUSED: i32 = 3;
/// Enough for every tensor of a sample but the large one.
const SPARE: usize = 4096;

/// How a worker makes its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Made {
    OnHost,
    /// Reserved on the device, and filled by the worker's own late work.
    InPlace,
    /// Handed over as a device pointer of the worker's own.
    Elsewhere,
    /// The large tensor on the device, and the others on the host.
    OnBoth,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub made: Made,
    pub numbers: Range<u64>,
    pub bytes: usize,
    /// As the worker numbers it.
    pub device: u32,
    pub visible_devices: Option<String>,
    /// Whether it waits for a message after each batch.
    pub pauses: bool,
    /// Whether it then waits to be killed, and if so, whether with one more batch reserved.
    pub lingers: Option<bool>,
}

impl Job {
    pub fn new(made: Made, count: u64, bytes: usize) -> Self {
        Self {
            made,
            numbers: 0..count,
            bytes,
            device: 0,
            visible_devices: None,
            pauses: false,
            lingers: None,
        }
    }

    pub fn lingering(self) -> Self {
        Self {
            lingers: Some(true),
            ..self
        }
    }

    #[cfg(target_os = "linux")]
    pub fn idling(self) -> Self {
        Self {
            lingers: Some(false),
            ..self
        }
    }

    pub fn sample(&self, number: u64) -> Sample {
        Sample {
            number,
            bytes: self.bytes,
        }
    }

    pub fn samples(&self) -> impl Iterator<Item = Sample> {
        self.numbers.clone().map(|number| self.sample(number))
    }

    /// Does the job in the calling process.
    pub fn perform(&self, channel: &str) -> Result<()> {
        let start = || User::start(self.device, self.bytes + SPARE).map_err(own_failure);
        let user = (self.made != Made::OnHost).then(start).transpose()?;
        let mut sender = Sender::connect(channel)?;
        for sample in self.samples() {
            let value = self.make(sample, &mut sender, user.as_ref())?;
            sender.send(value)?;
            if self.pauses {
                sender.recv_message(PATIENCE)?;
            }
        }
        if let Some(reserves) = self.lingers {
            let next = self.sample(self.numbers.end);
            let _unsent = reserves
                .then(|| self.make(next, &mut sender, user.as_ref()))
                .transpose()?;
            println!("lingering");
            sender.recv_message(PATIENCE)?;
        }
        Ok(())
    }

    fn make(
        &self,
        sample: Sample,
        sender: &mut Sender,
        user: Option<&User>,
    ) -> Result<pinlane::Value<TensorMut>> {
        let mut used = 0;
        sample.build(|layout, bytes| {
            let on_device = self.made != Made::OnBoth || bytes.len() == self.bytes;
            let Some(user) = user.filter(|_| on_device) else {
                let mut tensor = sender.reserve(layout, PATIENCE)?;
                return tensor.write_at(0, bytes).map(|()| tensor);
            };
            let source = user.memory + used;
            used += bytes.len() as u64;
            if !bytes.is_empty() {
                cuda::write(source, bytes).map_err(own_failure)?;
                cuda::synchronize(cuda::Stream::LEGACY).map_err(own_failure)?;
            }
            self.make_on_device(sender, layout, source, user)
        })
    }

    /// The copy is left pending on the worker's side stream, so the send has to wait for it.
    fn make_on_device(
        &self,
        sender: &mut Sender,
        layout: Layout,
        source: u64,
        user: &User,
    ) -> Result<TensorMut> {
        let (device, len) = (Device::cuda(self.device), layout.byte_len());
        if self.made == Made::Elsewhere {
            // SAFETY: `source` has these bytes, and is not written again until the batch is sent.
            return unsafe {
                sender.copy_from_device(&device, source as _, layout, user.stream(), PATIENCE)
            };
        }
        let mut tensor = sender.reserve_on(&device, layout, user.stream(), PATIENCE)?;
        if len > 0 {
            cuda::copy_on_device(tensor.as_mut_ptr() as u64, source, len, user.stream)
                .map_err(own_failure)?;
        }
        Ok(tensor)
    }
}

fn own_failure(code: i32) -> Error {
    Error::new(
        ErrorKind::Worker,
        format!("the worker's own call returned {code}"),
    )
}

/// The whole life of a worker, given its channel and its job.
fn work(arguments: &[&str]) {
    let job: Job = serde_json::from_str(arguments[1]).unwrap();
    process::exit(match job.perform(arguments[0]) {
        Ok(()) => 0,
        Err(error) => {
            println!("{error:?}");
            REFUSED
        }
    });
}

/// A running worker, which is killed if it is dropped.
pub struct Worker(Child);

impl Worker {
    pub fn start(channel: &str, job: &Job) -> Self {
        let mut role = Role::new(&[channel, &serde_json::to_string(job).unwrap()], work);
        if let Some(list) = &job.visible_devices {
            role.command().env("CUDA_VISIBLE_DEVICES", list);
        }
        Self(role.spawn())
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn has_ended(&mut self) -> bool {
        self.0.wait_within(Duration::ZERO).is_some()
    }

    /// Waits until a lingering worker has sent everything, and reserved its last batch.
    pub fn wait_until_lingering(&mut self) {
        assert_eq!(self.0.hear(), "lingering");
    }

    /// Waits for the end, and gives the error that the job returned. A crash fails the test.
    pub fn outcome(mut self) -> Result<(), String> {
        let (status, output) = (self.0.wait(), self.0.hear_all());
        match status.code() {
            Some(0) => Ok(()),
            Some(REFUSED) => Err(output),
            _ => panic!("the worker crashed ({status}): {output}"),
        }
    }

    #[track_caller]
    pub fn finish(self) {
        self.outcome().unwrap();
    }

    pub fn kill(self) {}
}
