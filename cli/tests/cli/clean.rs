//! `pinlane clean`.

use std::fs::File;
use std::path::Path;

use pinlane::Arena;

use crate::support::{pinlane, stdout};

#[test]
fn clean_removes_a_stale_name_and_spares_a_live_one() {
    let live = format!("clean-test-{}", std::process::id());
    let _arena = Arena::create(&live, 4096).unwrap();
    // Every start on this machine sweeps too, and may be quicker.
    let was_reported = (0..100).any(|_| {
        let stale = pinlane::unique_name().replace('-', ".");
        let path = Path::new("/dev/shm").join(&stale);
        File::create_new(&path).unwrap();
        let output = stdout(&mut pinlane("clean"));
        output.contains(&format!("removed {stale}")) && !path.exists()
    });
    assert!(was_reported);
    assert_eq!(Arena::open(&live).unwrap().len(), 4096);
}
