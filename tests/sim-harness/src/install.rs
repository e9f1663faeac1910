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
    for symbol in without {
        let mut found = hide_export(&mut image, symbol);
        if base_name(symbol) == symbol {
            found |= hide_export(&mut image, &format!("{symbol}_v2"));
        }
        if !found {
            return Err(io::Error::other(format!(
                "the simulator has no export {symbol}"
            )));
        }
    }
    for symbol in profile.missing_symbols() {
        hide_export(&mut image, symbol);
    }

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

/// Misspells a name in the library's symbol tables, so that the loader really cannot find it.
fn hide_export(image: &mut [u8], symbol: &str) -> bool {
    let mut found = false;
    let mut start = 0;
    // Going from NUL to NUL is quick even in a debug build.
    while let Ok(text) = std::ffi::CStr::from_bytes_until_nul(&image[start..]) {
        let end = start + text.count_bytes();
        if end - start == symbol.len() && text.to_bytes() == symbol.as_bytes() {
            // The last letter, because Windows needs the names to stay sorted.
            image[end - 1] = b'!';
            found = true;
        }
        start = end + 1;
    }
    found
}
