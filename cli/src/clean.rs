//! `pinlane clean`.

use std::io::Write;

use pinlane::Result;

pub(crate) fn run(out: &mut impl Write) -> Result<()> {
    let removed = pinlane::clean()?;
    for name in &removed {
        writeln!(out, "removed {name}")?;
    }
    if removed.is_empty() {
        writeln!(out, "nothing to remove")?;
    }
    Ok(())
}
