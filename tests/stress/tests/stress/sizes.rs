//! Tensors of every scale, from another process.

use pinlane::{ErrorKind, ReceiverOptions, Sender};
use test_support::{Role, pattern, report_skipped};

/// Around each power of two up to 16 MiB, then past 32 bits.
fn sizes() -> impl Iterator<Item = usize> {
    let around = (0..=24).flat_map(|bits| [(1 << bits) - 1, 1 << bits, (1 << bits) + 1]);
    around.chain([(1 << 32) + (1 << 20) + 1, 0, 1])
}

#[test]
fn tensors_of_no_bytes_to_over_four_gibibytes_arrive_whole() {
    let name = pinlane::unique_name();
    let mut receiver = ReceiverOptions::new()
        .expected_lanes(1)
        .bind(&name)
        .unwrap();
    let sender = Role::new(&[&name], |arguments| {
        let mut sender = Sender::connect(arguments[0]).unwrap();
        for len in sizes() {
            let mut batch = sender.batch().unwrap();
            match pattern::write(&mut batch, len as u64, len) {
                Err(error) if error.kind() == ErrorKind::OutOfMemory && len > 1 << 32 => {
                    return report_skipped(&format!("the largest tensor: {error}"));
                }
                written => written.and_then(|()| batch.send()).unwrap(),
            }
        }
    });
    let sender = sender.spawn();
    for len in sizes() {
        match receiver.recv() {
            Err(error) if error.kind() == ErrorKind::Closed && len > 1 << 32 => break,
            batch => {
                let batch = batch.unwrap();
                assert_eq!(
                    (pattern::check(&batch), batch.byte_len()),
                    (len as u64, len)
                );
            }
        }
    }
    sender.finish();
}
