//! The files that snippets may open: `image.npy`, `label.npy` and `mnist.npz`.

use std::fs::{self, File};
use std::io::Write;

use tempfile::TempDir;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

const SAMPLES: usize = 600;

/// A `.npy` file of zeros.
fn zeros(dtype: &str, sample_shape: &str, sample_bytes: usize) -> Vec<u8> {
    let header = format!(
        "{{'descr': '{dtype}', 'fortran_order': False, 'shape': ({SAMPLES}, {sample_shape})}}"
    );
    let mut file = b"\x93NUMPY\x01\x00\x76\x00".to_vec();
    writeln!(file, "{header:117}").unwrap();
    file.resize(file.len() + SAMPLES * sample_bytes, 0);
    file
}

pub fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let (images, labels) = (zeros("|u1", "28, 28", 28 * 28), zeros("<i8", "", 8));
    fs::write(folder.path().join("image.npy"), &images).unwrap();
    fs::write(folder.path().join("label.npy"), &labels).unwrap();
    let mut archive = ZipWriter::new(File::create(folder.path().join("mnist.npz")).unwrap());
    let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    for (name, array) in [("x_train.npy", &images), ("y_train.npy", &labels)] {
        archive.start_file(name, stored).unwrap();
        archive.write_all(array).unwrap();
    }
    archive.finish().unwrap();
    folder
}
