//! The child process of every test: it speaks in lines, has deadlines, and ends with its handle.

use crate::PATIENCE;
use std::io::{BufRead, BufReader, Write};
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

/// A running process, which is killed when this is dropped.
pub struct Child {
    process: process::Child,
    lines: mpsc::Receiver<String>,
    command: String,
}

impl Child {
    /// Starts a command whose standard input and output are this handle's.
    #[track_caller]
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_as_is(command.stdin(Stdio::piped()).stdout(Stdio::piped()))
    }

    /// Starts a command, and leaves its standard streams as the caller has set them.
    #[track_caller]
    pub fn spawn_as_is(command: &mut Command) -> Self {
        let mut process = match command.spawn() {
            Ok(process) => process,
            Err(error) => panic!("cannot start {command:?}: {error}"),
        };
        let (sink, lines) = mpsc::channel();
        if let Some(output) = process.stdout.take() {
            let mut output = BufReader::new(output).lines().map_while(Result::ok);
            thread::spawn(move || output.try_for_each(|line| sink.send(line)));
        }
        Self {
            process,
            lines,
            command: format!("{command:?}"),
        }
    }

    /// Its process id.
    pub fn id(&self) -> u32 {
        self.process.id()
    }

    /// The next line that it prints.
    #[track_caller]
    pub fn hear(&mut self) -> String {
        self.next_line().expect("the child says something")
    }

    /// Every further line that it prints, each with its `\n`, until its output is closed.
    #[track_caller]
    pub fn hear_all(&mut self) -> String {
        let lines = std::iter::from_fn(|| self.next_line());
        lines.map(|line| line + "\n").collect()
    }

    fn next_line(&mut self) -> Option<String> {
        match self.lines.recv_timeout(PATIENCE) {
            Err(RecvTimeoutError::Timeout) => panic!("{} is silent", self.command),
            line => line.ok(),
        }
    }

    /// Writes a line to its standard input.
    pub fn tell(&mut self, line: &str) {
        let input = self.process.stdin.as_mut().expect("its input is open");
        writeln!(input, "{line}").expect("the child listens");
    }

    /// Closes its standard input.
    pub fn close_input(&mut self) {
        self.process.stdin = None;
    }

    /// Reads its standard error to the end. The command must have piped that.
    pub fn errors(&mut self) -> String {
        let pipe = self.process.stderr.take().expect("its errors are piped");
        std::io::read_to_string(pipe).expect("read its errors")
    }

    /// Kills it outright, and waits until it is gone.
    pub fn kill(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }

    /// Sends it a signal.
    #[cfg(unix)]
    pub fn signal(&self, signal: i32) {
        // SAFETY: the call takes two integers, and the process is our child.
        assert_eq!(unsafe { libc::kill(self.id() as i32, signal) }, 0);
    }

    /// How it ended, or `None` if it is still running after `patience`.
    pub fn wait_within(&mut self, patience: Duration) -> Option<ExitStatus> {
        let start = Instant::now();
        loop {
            let status = self.process.try_wait().expect("ask after the child");
            if status.is_some() || start.elapsed() >= patience {
                return status;
            }
            let (least, most) = (Duration::from_millis(1), Duration::from_millis(50));
            thread::sleep((start.elapsed() / 8).clamp(least, most));
        }
    }

    /// Waits for its end.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        // It may be a whole test, under emulation or Valgrind on a busy machine.
        let status = self.wait_within(10 * PATIENCE);
        status.unwrap_or_else(|| panic!("{} never ended", self.command))
    }

    /// Waits for its end, which must be a success.
    #[track_caller]
    pub fn finish(mut self) {
        self.require_success();
    }

    /// As [`finish`](Self::finish), and returns what it printed.
    #[track_caller]
    pub fn output(mut self) -> String {
        self.close_input();
        self.require_success();
        self.hear_all()
    }

    #[track_caller]
    fn require_success(&mut self) {
        let status = self.wait();
        assert!(status.success(), "{} ended with {status}", self.command);
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}
