//! A sender that writes garbage into its own lane.
//!
//! It writes nothing into arenas once it has begun: a peer is trusted not to do that.

use crate::fuzz::{extreme, mutate};
use crate::random::{Draw, Rng};
use pinlane::{Layout, Sender, faults};
use serde::{Deserialize, Serialize};
use std::time::Duration;

const PATIENCE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Target {
    Rings,
    Manifests,
    Link,
    LoanWords,
    Flags,
    /// A false one lets the receiver free a device arena that the vandal has open.
    ImportMarks,
}

impl Target {
    /// Those where garbage must not make the receiver break a rule of the driver.
    pub const USUAL: [Self; 5] = [
        Self::Rings,
        Self::Manifests,
        Self::Link,
        Self::LoanWords,
        Self::Flags,
    ];

    /// Whether the receiver can tell garbage there from the truth.
    pub fn is_checked(self) -> bool {
        matches!(self, Self::Rings | Self::Manifests | Self::Link)
    }
}

pub fn run(mut sender: Sender, target: Target, rng: &mut Rng) {
    // Its own side reads the garbage too, and may fail in any way but a panic or a hang.
    for _ in 0..1 + rng.below(8) {
        match target {
            Target::Rings => scribble(&sender.ring_parts(), rng),
            Target::LoanWords => scribble(&[sender.loan_words()], rng),
            Target::ImportMarks => scribble(&[sender.import_marks()], rng),
            Target::Flags => scribble(&sender.flag_parts(), rng),
            Target::Manifests => forge_manifest(&mut sender, rng),
            Target::Link => forge_request(&sender, rng),
        }
        let layout = Layout::of::<u8>([rng.any_scale(1 << 18) as usize]).unwrap();
        if let Ok(tensor) = sender.reserve(layout, PATIENCE) {
            let _ = sender.send_within(&mut tensor.into(), PATIENCE);
        }
    }
    if rng.one_in(2) {
        let _ = sender.recv_message(PATIENCE);
    }
}

fn scribble(parts: &[*mut [u8]], rng: &mut Rng) {
    let part = parts[rng.index(parts.len())];
    let words = part.len() / 8;
    let (start, count) = if rng.one_in(2) {
        (0, words)
    } else {
        (rng.index(words), 1)
    };
    for index in start..start + count {
        // SAFETY: the part is aligned and lies in the lane's page, where any bytes are valid.
        unsafe {
            let word = part.cast::<u64>().add(index);
            word.write_volatile(extreme(word.read_volatile(), rng));
        }
    }
}

fn forge_manifest(sender: &mut Sender, rng: &mut Rng) {
    let is_spill = rng.one_in(4);
    let mut frame = sender.last_manifest().to_vec();
    if is_spill {
        let words = [
            rng.below(2) | 64 << 32,
            64 * rng.below(8),
            64 * rng.below(8),
        ];
        frame = words.map(u64::to_le_bytes).concat();
    }
    // Unchanged, it names blocks that have been sent already.
    if !rng.one_in(4) {
        mutate(&mut frame, rng);
    }
    frame.truncate(4096);
    let _ = sender.post_frame(&frame, is_spill);
}

fn forge_request(sender: &Sender, rng: &mut Rng) {
    let requests = faults::sample_requests();
    let mut bytes = requests[rng.index(requests.len())].clone();
    if !rng.one_in(4) {
        mutate(&mut bytes, rng);
    }
    let _ = sender.write_to_link(&bytes);
}
