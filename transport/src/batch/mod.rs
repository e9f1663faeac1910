//! What a batch is: dtypes, layouts, the value tree and its manifest. No OS and no device.

mod dtype;
mod element;
mod layout;
pub mod limits;
pub(crate) mod manifest;
mod map;
mod ragged;
mod value;
mod walk;
pub(crate) mod wire;

pub use dtype::DType;
pub use element::{
    Bool, Complex, Element, F8E3M4, F8E4M3, F8E4M3B11Fnuz, F8E4M3Fn, F8E4M3Fnuz, F8E5M2,
    F8E5M2Fnuz, F8E8M0Fnu,
};
pub use layout::{Layout, Leaf};
pub use map::{Map, MapIntoIter};
pub use ragged::{Ragged, RaggedKind};
pub use value::Value;

#[cfg(test)]
pub(crate) mod tests;
