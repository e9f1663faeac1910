//! The Rust types through which a tensor's bytes are seen.

use bytemuck::{Pod, Zeroable};
use half::{bf16, f16};

use super::DType;

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that stands for a [`DType`]. Every bit pattern is a valid value of it.
pub trait Element: Pod + Send + Sync + sealed::Sealed {
    /// The dtype of a tensor of this type.
    const DTYPE: DType;
}

/// A boolean element. It is a byte rather than a `bool`, because a peer may write any byte.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(transparent)]
pub struct Bool(u8);

impl Bool {
    /// The byte 0.
    pub const FALSE: Self = Self(0);
    /// The byte 1.
    pub const TRUE: Self = Self(1);

    /// Whether the byte is other than zero.
    #[inline]
    pub const fn get(self) -> bool {
        self.0 != 0
    }
}

impl PartialEq for Bool {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl Eq for Bool {}

impl From<bool> for Bool {
    #[inline]
    fn from(value: bool) -> Self {
        Self(value.into())
    }
}

impl From<Bool> for bool {
    #[inline]
    fn from(value: Bool) -> Self {
        value.get()
    }
}

/// A complex element.
#[derive(Clone, Copy, Debug, Default, PartialEq, Zeroable)]
#[repr(C)]
pub struct Complex<T> {
    /// The real part.
    pub re: T,
    /// The imaginary part.
    pub im: T,
}

// SAFETY: two `repr(C)` fields of one `Pod` type leave no padding and accept any bits.
unsafe impl<T: Pod> Pod for Complex<T> {}

macro_rules! elements {
    ($($type:ty => $dtype:ident),+ $(,)?) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        const _: () = assert!(size_of::<$type>() == DType::$dtype.size());
    )+};
}

elements! {
    Bool => Bool,
    u8 => U8, u16 => U16, u32 => U32, u64 => U64,
    i8 => I8, i16 => I16, i32 => I32, i64 => I64,
    f16 => F16, bf16 => BF16, f32 => F32, f64 => F64,
    Complex<f16> => Complex32, Complex<f32> => Complex64, Complex<f64> => Complex128,
}

macro_rules! float8_elements {
    ($($name:ident),+ $(,)?) => {$(
        #[doc = concat!("The bits of one [`DType::", stringify!($name), "`] element.")]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
        #[repr(transparent)]
        pub struct $name(pub u8);

        elements!($name => $name);
    )+};
}

float8_elements! {
    F8E3M4, F8E4M3, F8E4M3B11Fnuz, F8E4M3Fn, F8E4M3Fnuz, F8E5M2, F8E5M2Fnuz, F8E8M0Fnu,
}
