//! The other program: it writes five batches in place for `receive`.

use pinlane::Sender;

fn main() -> pinlane::Result<()> {
    let name = std::env::args().nth(1).unwrap_or("frames".into());
    let mut sender = Sender::connect(&name)?;
    for step in 0..5 {
        let mut batch = sender.batch()?;
        batch
            .tensor::<u8>("image", [16, 3, 224, 224])?
            .fill(10 * step);
        batch.copy("step", [], &[i64::from(step)])?;
        batch.send()?;
    }
    Ok(())
}
