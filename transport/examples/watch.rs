//! Watches the frames of `camera.c`: every one, or with `latest` only the newest, as a slow viewer.

use pinlane::{ErrorKind, SubscriberOptions};
use std::time::Duration;

fn main() -> pinlane::Result<()> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    watch(&Vec::from_iter(arguments.iter().map(String::as_str)))
}

pub(crate) fn watch(arguments: &[&str]) -> pinlane::Result<()> {
    let name = arguments.first().unwrap_or(&"camera");
    let is_viewer = arguments.get(1) == Some(&"latest");
    let mut frames = SubscriberOptions::new().latest(is_viewer).connect(name)?;
    loop {
        let batch = match frames.recv() {
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            batch => batch?,
        };
        let pixels: &[u8] = batch.tensor("frame")?.as_slice()?;
        let sum: usize = pixels.iter().map(|&pixel| usize::from(pixel)).sum();
        println!("brightness {}", sum / pixels.len());
        if is_viewer {
            std::thread::sleep(Duration::from_millis(30));
        }
    }
}
