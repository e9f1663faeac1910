//! C, C++ and Python programs against the installed library, with Rust at the other end.
//!
//! `scripts/test-ffi` installs it and sets these variables:
//!
//! | Variable | Meaning |
//! |---|---|
//! | `PINLANE_PREFIX` | Where `scripts/install-c` put the library. |
//! | `DLPACK_INCLUDE` | A directory that holds `dlpack/dlpack.h`. |
//! | `PYTHON` | An interpreter that has NumPy. |
//! | `CC`, `CXX`, `TEST_RUNNER` | Optional: the compilers, and what runs their programs. |

mod broadcast;
mod channels;
mod devices;
mod examples;
mod header;
mod loaders;
#[cfg(target_os = "linux")]
mod manual;
mod program;
mod sample;
mod store;
