//! The threads beside the receiver's.

use crate::board::Board;
use crate::random::{Draw, Rng};
use crate::system::{self, Change};
use pinlane::Interrupter;
use std::io::Write;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::Duration;

/// Reports what happens to children, so that the receiver needs no timeout, which would hide a lost
/// wake-up. It ends when the run is over and no child is left.
pub fn watch_children(board: &'static Board, wake: Interrupter) -> mpsc::Receiver<(i32, Change)> {
    let (report, changes) = mpsc::channel();
    thread::spawn(move || {
        loop {
            match system::next_change() {
                Some(change) => {
                    report.send(change).unwrap();
                    wake.interrupt();
                }
                None if board.over.is_set() => return,
                None => thread::sleep(Duration::from_micros(200)),
            }
        }
    });
    changes
}

/// Plays another program that fills `/dev/shm` and empties it again.
pub fn hog(board: &'static Board, mut rng: Rng) -> JoinHandle<()> {
    const PATH: &str = "/dev/shm/hog";
    thread::spawn(move || {
        let mut pause = || thread::sleep(Duration::from_micros(rng.any_scale(30_000)));
        while !board.over.is_set() {
            let mut file = std::fs::File::create(PATH).unwrap();
            std::fs::remove_file(PATH).unwrap();
            while file.write_all(&[1; 1 << 16]).is_ok() {}
            pause();
            drop(file);
            pause();
        }
    })
}
