//! Finds the simulator's library and lays it out under the names of the real ones.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::{Path, PathBuf};
use std::{env, fs, io, process};

use crate::profile::{Profile, base_name};

pub(crate) const DRIVER_NAMES: &[&str] = if cfg!(windows) {
    &["nvcuda.dll"]
} else {
    &["libcuda.so.1", "libcuda.so"]
};
const NVML_NAME: &str = if cfg!(windows) {
    "nvml.dll"
} else {
    "libnvidia-ml.so.1"
};

/// Fills `directory` with the libraries of `profile`, less the exports named in `without`.
/// Programs that are running from an earlier installation there are not disturbed.
pub fn install(directory: &Path, profile: Profile, without: &[String]) -> io::Result<()> {
    let mut image = fs::read(built_library()?)?;
    hide_exports(&mut image, profile, without)?;

    fs::create_dir_all(directory)?;
    let original = directory.join(format!("image-{}", process::id()));
    let link = original.with_extension("link");
    fs::write(&original, image)?;
    // Links to one file load as one library, so that the driver and NVML share a report.
    let facts = profile.facts();
    let others = [
        facts.nvml.then_some(&NVML_NAME),
        facts.dxcore.then_some(&"libdxcore.so"),
    ];
    for name in DRIVER_NAMES.iter().chain(others.into_iter().flatten()) {
        fs::hard_link(&original, &link)?;
        fs::rename(&link, directory.join(name))?;
    }
    fs::remove_file(original)
}

/// Cargo builds the library with this crate, and leaves it in `deps`, near every executable.
fn built_library() -> io::Result<PathBuf> {
    if let Some(path) = env::var_os("CUDA_SIM_LIBRARY") {
        return Ok(path.into());
    }
    let name = format!("{DLL_PREFIX}sim_cuda{DLL_SUFFIX}");
    let program = env::current_exe()?;
    let folders = program.ancestors().skip(1).take(2);
    folders
        .flat_map(|folder| [folder.join("deps").join(&name), folder.join(&name)])
        .find(|path| path.exists())
        .ok_or_else(|| {
            let program = program.display();
            io::Error::other(format!(
                "no {name} near {program}: set CUDA_SIM_LIBRARY to its path"
            ))
        })
}

/// Misspells names in the library's symbol tables, so that the loader really cannot find them.
fn hide_exports(image: &mut [u8], profile: Profile, without: &[String]) -> io::Result<()> {
    let (mut exports, mut names, mut start) = (String::new(), Vec::new(), 0);
    // Going from NUL to NUL is quick even in a debug build.
    while let Ok(text) = std::ffi::CStr::from_bytes_until_nul(&image[start..]) {
        start += text.count_bytes() + 1;
        match text.to_bytes() {
            [b',', b'c', b'u', b'G', b'e', b't', ..] => exports = text.to_string_lossy().into(),
            [b'c', b'u', ..] | [b'n', b'v', b'm', b'l', ..] => {
                names.push((text.to_string_lossy().into_owned(), start - 2));
            }
            _ => {}
        }
    }
    let is_meant = |name: &str, symbol: &str| name == symbol || base_name(name) == symbol;
    if exports.is_empty() {
        return Err(io::Error::other("the simulator has no list of its exports"));
    }
    if let Some(symbol) =
        (without.iter()).find(|it| !names.iter().any(|(name, _)| is_meant(name, it)))
    {
        return Err(io::Error::other(format!(
            "the simulator has no export {symbol}"
        )));
    }
    let too_new: Vec<&str> = profile.missing_symbols(&exports).collect();
    for (name, last_letter) in names {
        if too_new.contains(&&*name) || without.iter().any(|symbol| is_meant(&name, symbol)) {
            // The last letter, because Windows needs the names to stay sorted.
            image[last_letter] = b'!';
        }
    }
    Ok(())
}
