//! The other processes of a benchmark: this executable, in a role.

use crate::{Result, growth, iceoryx, images, messages, publish};
use std::process::{self, Command};

pub fn command(role: &str, arguments: &[&str]) -> Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["child", role]).args(arguments);
    Ok(command)
}

pub fn play(role: &str, arguments: &[&str]) -> Result {
    match (role, arguments) {
        ("images", [target]) => images::serve(target),
        ("echo", [name, len, mode]) => messages::echo(name, len.parse()?, mode),
        ("flood", [name, count]) => messages::flood(name, count.parse()?),
        ("iceoryx-echo", [name, len, mode]) => iceoryx::echo(name, len.parse()?, mode),
        ("iceoryx-flood", [name, count]) => iceoryx::flood(name, count.parse()?),
        ("subscribe", [name, count, ..]) => publish::subscribe(name, count.parse()?),
        ("iceoryx-subscribe", [name, count, queue, subscribers]) => {
            iceoryx::subscribe(name, count.parse()?, queue.parse()?, subscribers.parse()?)
        }
        ("shaped", [name, tensors, len, count]) => {
            growth::send(name, tensors.parse()?, len.parse()?, count.parse()?)
        }
        _ => Err(format!("no role {role} with {arguments:?}").into()),
    }
}

/// Children that are killed if the benchmark fails before they end.
pub struct Children(Vec<process::Child>);

impl Children {
    pub fn start(count: usize, role: &str, arguments: &[&str]) -> Result<Self> {
        let mut children = Self(Vec::new());
        for _ in 0..count {
            children.0.push(command(role, arguments)?.spawn()?);
        }
        Ok(children)
    }

    pub fn finish(mut self) -> Result {
        for child in &mut self.0 {
            if !child.wait()?.success() {
                return Err("a child failed".into());
            }
        }
        Ok(())
    }
}

impl Drop for Children {
    fn drop(&mut self) {
        for child in &mut self.0 {
            let _ = child.kill();
            let _ = child.wait();
        }
    }
}
