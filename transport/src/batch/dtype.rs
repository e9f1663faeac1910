//! The types of a tensor's elements.

use std::{fmt, str::FromStr};

use crate::error::{Error, Result, error};

/// Declares the enum and its table together, so that they cannot drift apart.
macro_rules! dtypes {
    ($($(#[$doc:meta])* $variant:ident = $code:literal, $name:literal, $size:literal, $dlpack:literal;)+) => {
        /// The type of a tensor's elements, in the machine's byte order. The numbers never change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        #[repr(u8)]
        pub enum DType {
            $($(#[$doc])* $variant = $code,)+
        }

        impl DType {
            /// Every dtype, in the order of their numbers.
            pub const ALL: &'static [Self] = &[$(Self::$variant),+];

            /// The bytes in one element.
            #[inline]
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => $size,)+
                }
            }

            /// The name as PyTorch and NumPy spell it, such as `float32`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $name,)+
                }
            }

            /// The dtype whose number, `dtype as u8`, is `code`.
            #[inline]
            pub const fn from_code(code: u8) -> Option<Self> {
                match code {
                    $($code => Some(Self::$variant),)+
                    _ => None,
                }
            }

            /// DLPack's type code and bits.
            #[inline]
            pub const fn to_dlpack(self) -> (u8, u8) {
                match self {
                    $(Self::$variant => ($dlpack, $size * 8),)+
                }
            }
        }
    };
}

// Variant = number, name, bytes, DLPack's type code.
dtypes! {
    /// One byte: zero is false.
    Bool = 0, "bool", 1, 6;
    /// An unsigned 8-bit integer.
    U8 = 1, "uint8", 1, 1;
    /// An unsigned 16-bit integer.
    U16 = 2, "uint16", 2, 1;
    /// An unsigned 32-bit integer.
    U32 = 3, "uint32", 4, 1;
    /// An unsigned 64-bit integer.
    U64 = 4, "uint64", 8, 1;
    /// A signed 8-bit integer.
    I8 = 5, "int8", 1, 0;
    /// A signed 16-bit integer.
    I16 = 6, "int16", 2, 0;
    /// A signed 32-bit integer.
    I32 = 7, "int32", 4, 0;
    /// A signed 64-bit integer.
    I64 = 8, "int64", 8, 0;
    /// IEEE half precision.
    F16 = 9, "float16", 2, 2;
    /// The upper half of an `f32`.
    BF16 = 10, "bfloat16", 2, 4;
    /// IEEE single precision.
    F32 = 11, "float32", 4, 2;
    /// IEEE double precision.
    F64 = 12, "float64", 8, 2;
    /// An 8-bit float: 3 bits of exponent, 4 of mantissa.
    F8E3M4 = 13, "float8_e3m4", 1, 7;
    /// An 8-bit float: 4 bits of exponent, 3 of mantissa.
    F8E4M3 = 14, "float8_e4m3", 1, 8;
    /// Like [`F8E4M3Fnuz`](Self::F8E4M3Fnuz), with an exponent bias of 11.
    F8E4M3B11Fnuz = 15, "float8_e4m3b11fnuz", 1, 9;
    /// Like [`F8E4M3`](Self::F8E4M3), without infinities.
    F8E4M3Fn = 16, "float8_e4m3fn", 1, 10;
    /// Like [`F8E4M3`](Self::F8E4M3), without infinities or a negative zero.
    F8E4M3Fnuz = 17, "float8_e4m3fnuz", 1, 11;
    /// An 8-bit float: 5 bits of exponent, 2 of mantissa.
    F8E5M2 = 18, "float8_e5m2", 1, 12;
    /// Like [`F8E5M2`](Self::F8E5M2), without infinities or a negative zero.
    F8E5M2Fnuz = 19, "float8_e5m2fnuz", 1, 13;
    /// An unsigned power of two: 8 bits of exponent.
    F8E8M0Fnu = 20, "float8_e8m0fnu", 1, 14;
    /// Two `f16`: the real part, then the imaginary.
    Complex32 = 21, "complex32", 4, 5;
    /// Two `f32`: the real part, then the imaginary.
    Complex64 = 22, "complex64", 8, 5;
    /// Two `f64`: the real part, then the imaginary.
    Complex128 = 23, "complex128", 16, 5;
}

impl DType {
    /// The dtype with DLPack's type code and bits.
    #[inline]
    pub fn from_dlpack(code: u8, bits: u8) -> Option<Self> {
        let mut all = Self::ALL.iter().copied();
        all.find(|dtype| dtype.to_dlpack() == (code, bits))
    }

    /// The bytes in one number, which is the unit of byte order. A complex element has two.
    pub(crate) fn part_size(self) -> usize {
        match self {
            Self::Complex32 | Self::Complex64 | Self::Complex128 => self.size() / 2,
            _ => self.size(),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let all = || Self::ALL.iter().copied();
        all().find(|dtype| dtype.name() == name).ok_or_else(|| {
            let known = all().map(Self::name).collect::<Vec<_>>().join(", ");
            error!(
                InvalidInput,
                "unknown dtype {name:?}; expected one of {known}"
            )
        })
    }
}
