//! One of two programs on one channel. It ends when its one `send` has. Start them in any order:
//!
//! ```sh
//! cargo run --example receive & cargo run --example send
//! ```

use pinlane::{ErrorKind, ReceiverOptions};

fn main() -> pinlane::Result<()> {
    let name = std::env::args().nth(1).unwrap_or("frames".into());
    let mut receiver = ReceiverOptions::new().expected_lanes(1).bind(&name)?;
    loop {
        let batch = match receiver.recv() {
            Err(error) if error.kind() == ErrorKind::Closed => return Ok(()),
            batch => batch?,
        };
        let image = batch.tensor("image")?;
        let pixels: &[u8] = image.as_slice()?;
        let step: &[i64] = batch.tensor("step")?.as_slice()?;
        println!(
            "step {}: {:?}, first pixel {}",
            step[0],
            image.shape(),
            pixels[0]
        );
    }
}
