//! The Python type of an array, which travels as its layout's hint.

use pinlane::Layout;
use pyo3::{exceptions::PyValueError, intern, prelude::*, types::PyString};

/// What an array was when it was sent, or what it is to become.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ArrayType {
    /// `pinlane.Tensor`. Also whatever Rust, C or another array library sent.
    Pinlane = 0,
    Numpy = 1,
    NumpyScalar = 2,
    Torch = 3,
    TorchWithGrad = 4,
    Parameter = 5,
    FrozenParameter = 6,
}

/// Each type under the name that `pinlane._packing` has for it, in the order of their hints.
const NAMES: [(&str, ArrayType); 7] = [
    ("pinlane", ArrayType::Pinlane),
    ("numpy", ArrayType::Numpy),
    ("numpy scalar", ArrayType::NumpyScalar),
    ("torch", ArrayType::Torch),
    ("torch with grad", ArrayType::TorchWithGrad),
    ("parameter", ArrayType::Parameter),
    ("frozen parameter", ArrayType::FrozenParameter),
];

impl ArrayType {
    pub fn named(name: &str) -> PyResult<Self> {
        let found = NAMES.iter().find(|(known, _)| *known == name);
        let unknown = || PyValueError::new_err(format!("no array type is called {name:?}"));
        found.map(|&(_, found)| found).ok_or_else(unknown)
    }

    /// The library that a `_packing.Unpacker` wants for all arrays.
    pub fn wanted_by(unpacker: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let name = unpacker.getattr(intern!(unpacker.py(), "arrays"))?;
        let name: Option<Bound<'_, PyString>> = name.extract()?;
        name.map(|name| Self::named(name.to_str()?)).transpose()
    }

    /// The type that a layout's hint names. An unknown hint counts as none.
    pub fn of(layout: &Layout) -> Self {
        (NAMES.get(usize::from(layout.hint()))).map_or(Self::Pinlane, |&(_, found)| found)
    }

    /// Notes this type in a layout.
    pub fn mark(self, layout: Layout) -> Layout {
        layout.with_hint(self as u8)
    }

    /// The library that the type belongs to.
    pub fn library(self) -> Self {
        match self {
            Self::Pinlane => Self::Pinlane,
            Self::Numpy | Self::NumpyScalar => Self::Numpy,
            _ => Self::Torch,
        }
    }
}
