//! The names that segments and channels get in the operating system.

use crate::error::{Result, bail, error};

/// macOS allows 31 bytes, of which the leading slash is one.
pub(crate) const MAX_SEGMENT_NAME: usize = 30;

/// Starts every name that the sweep may remove.
pub(crate) const OWN_PREFIX: &str = "pinlane.";

/// A random number from the operating system, so that forked and contained processes never collide.
pub(crate) fn random() -> Result<u64> {
    getrandom::u64().map_err(|cause| error!(Io, "cannot get random bytes: {cause}"))
}

/// A fresh name that the sweep knows as ours.
pub(crate) fn fresh() -> Result<String> {
    Ok(format!("{OWN_PREFIX}{:016x}", random()?))
}

/// Whether [`fresh`] could have made this name.
pub(crate) fn is_fresh(name: &str) -> bool {
    name.strip_prefix(OWN_PREFIX)
        .is_some_and(|rest| rest.len() == 16 && rest.bytes().all(|b| b.is_ascii_hexdigit()))
}

/// Refuses to let a receiver point a sender at memory that is not an arena.
pub(crate) fn check_lent(name: &str) -> Result<()> {
    if !is_fresh(name) {
        bail!(
            Protocol,
            "the receiver lent {name:?}, which is not an arena"
        );
    }
    Ok(())
}

/// Refuses names that no platform can hold.
pub(crate) fn check(what: &str, name: &str) -> Result<()> {
    if name.is_empty() || name.contains('\0') {
        bail!(
            InvalidInput,
            "{what} name {name:?} is empty or has a NUL character"
        );
    }
    Ok(())
}

/// The user's own name if it is short and plain, so that other libraries can open it; else its hash.
pub(crate) fn shorten(name: &str, max_len: usize) -> String {
    let plain = |b: u8| b.is_ascii_graphic() && b != b'/' && b != b'\\';
    let reserved = name.starts_with(OWN_PREFIX) || name == "." || name == "..";
    if name.len() <= max_len && name.bytes().all(plain) && !reserved {
        return name.to_owned();
    }
    let hash = hash(name);
    format!("pinlane-{:022x}", (hash ^ (hash >> 88)) & ((1 << 88) - 1))
}

/// FNV-1a: unrelated programs, of any release, must reach the same number.
pub(crate) fn hash(bytes: impl AsRef<[u8]>) -> u128 {
    bytes.as_ref().iter().fold(
        0x6c62_272e_07bb_0142_62b8_2175_6295_c58d_u128,
        |hash, &byte| (hash ^ u128::from(byte)).wrapping_mul((1 << 88) + 0x13b),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::{prelude::*, test_runner::RngSeed};

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default()
        })]

        #[test]
        fn any_name_fits_and_stays_distinct(a in "\\PC{1,200}", b in "\\PC{1,200}") {
            let short = shorten(&a, MAX_SEGMENT_NAME);
            prop_assert!(short.len() <= MAX_SEGMENT_NAME && short.is_ascii());
            prop_assert!(!short.contains('/') && !is_fresh(&short));
            prop_assert_eq!(a == b, short == shorten(&b, MAX_SEGMENT_NAME));
        }
    }

    #[test]
    fn plain_names_are_kept_and_fresh_ones_are_recognised() {
        assert_eq!(shorten("frames", MAX_SEGMENT_NAME), "frames");
        let name = fresh().unwrap();
        assert!(is_fresh(&name) && name.len() <= MAX_SEGMENT_NAME);
        assert!(!is_fresh(&shorten(&name, MAX_SEGMENT_NAME)));
    }
}
