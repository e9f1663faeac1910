//! Files that cannot be loaded: what each is, and what to do about it.

use pinlane::{Error, Result};

use crate::error::{ensure, fault};

const TORCH: &str = "a file of torch.save, which is a pickle; save its tensors with \
                     safetensors.torch.save_file";

/// Where a format's signature lies, the signature, and what to say.
const SIGNATURES: &[(usize, &[u8], &str)] = &[
    (
        0,
        b"version https://git-lfs",
        "a Git LFS pointer and not the data; run `git lfs pull`",
    ),
    (0, b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46", TORCH),
    (
        0,
        b"PAR1",
        "a Parquet file; read it with pyarrow or pandas, and save its columns with numpy.savez",
    ),
    (
        0,
        b"ARROW1",
        "an Arrow file; read it with pyarrow, and save its columns with numpy.savez",
    ),
    (
        0,
        b"\x89HDF\r\n",
        "an HDF5 file; read it with h5py, and save its datasets with numpy.savez",
    ),
    (
        0,
        b"\x1f\x8b\x08",
        "compressed with gzip; unpack it with `gunzip`",
    ),
    (
        0,
        b"\x28\xb5\x2f\xfd",
        "compressed with Zstandard; unpack it with `unzstd`",
    ),
    (0, b"\xfd7zXZ", "compressed with xz; unpack it with `unxz`"),
    (0, b"BZh", "compressed with bzip2; unpack it with `bunzip2`"),
    (
        257,
        b"ustar",
        "a tar archive; unpack it with `tar xf`, and load the folder",
    ),
    (
        0,
        b"\xff\xd8\xff",
        "a JPEG image; decode the images, and save them as one array with numpy.save",
    ),
    (
        0,
        b"\x89PNG",
        "a PNG image; decode the images, and save them as one array with numpy.save",
    ),
];

/// The refusal of a file that is in none of our formats.
pub(super) fn refusal(file: &[u8]) -> Error {
    let has = |at: usize, signature| file.get(at..).is_some_and(|it| it.starts_with(signature));
    if let Some((.., what)) = SIGNATURES.iter().find(|(at, it, _)| has(*at, it)) {
        return fault!(Unsupported, "it is {what}");
    }
    if let [0x80, 2..=5, .., b'.'] = file {
        let cure = "load it in Python, and save its arrays with numpy.savez";
        return fault!(Unsupported, "it is a pickle; {cure}");
    }
    let is_text = |byte: &u8| !byte.is_ascii_control() || byte.is_ascii_whitespace();
    let what = match file.iter().take(4096).all(is_text) {
        true => "It looks like text, such as CSV: read it with numpy.loadtxt or pandas",
        false => {
            "Raw bytes, as from tofile or numpy.memmap, have no dtype or shape: read them with \
             numpy.fromfile"
        }
    };
    fault!(
        InvalidData,
        "it is not a .npy, .npz or .safetensors file, or it is truncated. {what}, and save the \
         array with numpy.save"
    )
}

/// Fails if a zip archive with these members is not a `.npz` file of dense arrays.
pub(super) fn check_archive(members: &[String]) -> Result<()> {
    let has = |end: &str| members.iter().any(|name| name.ends_with(end));
    ensure!(!has("/data.pkl"), Unsupported, "it is {TORCH}");
    ensure!(
        has(".npy"),
        Unsupported,
        "it is a zip archive that holds no .npy array; save the arrays with numpy.savez"
    );
    let is_member = |name: &&str| members.iter().any(|member| member == name);
    ensure!(
        !["format.npy", "shape.npy", "data.npy"]
            .iter()
            .all(is_member),
        Unsupported,
        "it is a sparse matrix of SciPy; save matrix.toarray() with numpy.save"
    );
    Ok(())
}
