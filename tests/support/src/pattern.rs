//! Batches whose every byte follows from a seed, so that a torn or stale one is caught.

use pinlane::{Batch, BatchMut, Result, Sender, Value};

/// A prime, so that no shift by a block or a page maps the pattern onto itself.
const PERIOD: usize = 1021;

/// Only the first `len` bytes are made.
fn period(seed: u64, len: usize) -> [u8; PERIOD] {
    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut bytes = [0; PERIOD];
    for chunk in bytes[..len.next_multiple_of(8).min(PERIOD)].chunks_mut(8) {
        state = (state ^ (state >> 29) ^ seed).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        chunk.copy_from_slice(&state.to_be_bytes()[..chunk.len()]);
    }
    bytes
}

/// Writes the pattern of `seed`.
pub fn fill(bytes: &mut [u8], seed: u64) {
    let period = period(seed, bytes.len());
    for chunk in bytes.chunks_mut(PERIOD) {
        chunk.copy_from_slice(&period[..chunk.len()]);
    }
}

/// Whether these are the bytes that [`fill`] writes.
pub fn matches(bytes: &[u8], seed: u64) -> bool {
    let period = period(seed, bytes.len());
    bytes
        .chunks(PERIOD)
        .all(|chunk| chunk == &period[..chunk.len()])
}

/// Adds the fields `seed` and `data`, which has `len` bytes.
pub fn write(batch: &mut BatchMut<'_>, seed: u64, len: usize) -> Result<()> {
    fill(batch.tensor("data", [len])?, seed);
    batch.insert("seed", Value::Int(seed as i64))
}

/// Sends a batch made by [`write()`].
pub fn send(sender: &mut Sender, seed: u64, len: usize) -> Result<()> {
    let mut batch = sender.batch_within(crate::PATIENCE)?;
    write(&mut batch, seed, len)?;
    batch.send()
}

/// Checks every byte of such a batch, and returns its seed.
#[track_caller]
pub fn check(batch: &Batch) -> u64 {
    let seed = batch
        .value()
        .get("seed")
        .and_then(Value::as_int)
        .expect("a seed") as u64;
    let data = batch
        .tensor("data")
        .and_then(|data| data.as_bytes())
        .expect("data");
    assert!(
        matches(data, seed),
        "batch {seed} of {} bytes is wrong",
        data.len()
    );
    seed
}
