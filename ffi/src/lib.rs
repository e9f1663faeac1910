//! The C ABI. `include/pinlane.h` is generated from these files, and their documentation is its.
//!
//! A pointer to a handle or to an output is an `Option` of a reference or a `Box`, which C sees as
//! a pointer that may be null. Only text, arrays and structs that carry their size are raw
//! pointers, and `boundary` reads those.

#![allow(non_camel_case_types, reason = "the names are the header's")]
#![allow(
    clippy::missing_safety_doc,
    reason = "the one contract, valid pointers, heads the header"
)]

// The blank lines keep this order, which is the header's.
mod boundary;

mod status;

mod device;

mod batch;

mod channel;

mod broadcast;

mod arena;

mod store;

mod loader;
