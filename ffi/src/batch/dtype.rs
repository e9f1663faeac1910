//! Dtypes and layouts as numbers.

#![allow(dead_code, reason = "some constants are only for the header")]

use std::ffi::{CString, c_char, c_void};
use std::sync::LazyLock;

use pinlane::{
    Bool, Complex, DType, Element, F8E3M4, F8E4M3, F8E4M3B11Fnuz, F8E4M3Fn, F8E4M3Fnuz, F8E5M2,
    F8E5M2Fnuz, F8E8M0Fnu, Layout, Result, bf16, f16, limits::MAX_RANK,
};

use crate::boundary::{address, c_string, fault, guard, need, offer, slice};
use crate::status::pinlane_status;

/// The type of a tensor's elements, in the machine's byte order. A later release may add types.
pub type pinlane_dtype = i32;
/// One byte: zero is false.
pub const PINLANE_DTYPE_BOOL: pinlane_dtype = 0;
/// An unsigned 8-bit integer.
pub const PINLANE_DTYPE_U8: pinlane_dtype = 1;
/// An unsigned 16-bit integer.
pub const PINLANE_DTYPE_U16: pinlane_dtype = 2;
/// An unsigned 32-bit integer.
pub const PINLANE_DTYPE_U32: pinlane_dtype = 3;
/// An unsigned 64-bit integer.
pub const PINLANE_DTYPE_U64: pinlane_dtype = 4;
/// A signed 8-bit integer.
pub const PINLANE_DTYPE_I8: pinlane_dtype = 5;
/// A signed 16-bit integer.
pub const PINLANE_DTYPE_I16: pinlane_dtype = 6;
/// A signed 32-bit integer.
pub const PINLANE_DTYPE_I32: pinlane_dtype = 7;
/// A signed 64-bit integer.
pub const PINLANE_DTYPE_I64: pinlane_dtype = 8;
/// IEEE half precision.
pub const PINLANE_DTYPE_F16: pinlane_dtype = 9;
/// The upper half of an f32.
pub const PINLANE_DTYPE_BF16: pinlane_dtype = 10;
/// IEEE single precision.
pub const PINLANE_DTYPE_F32: pinlane_dtype = 11;
/// IEEE double precision.
pub const PINLANE_DTYPE_F64: pinlane_dtype = 12;
/// An 8-bit float: 3 bits of exponent, 4 of mantissa.
pub const PINLANE_DTYPE_F8E3M4: pinlane_dtype = 13;
/// An 8-bit float: 4 bits of exponent, 3 of mantissa.
pub const PINLANE_DTYPE_F8E4M3: pinlane_dtype = 14;
/// Like PINLANE_DTYPE_F8E4M3FNUZ, with an exponent bias of 11.
pub const PINLANE_DTYPE_F8E4M3B11FNUZ: pinlane_dtype = 15;
/// Like PINLANE_DTYPE_F8E4M3, without infinities.
pub const PINLANE_DTYPE_F8E4M3FN: pinlane_dtype = 16;
/// Like PINLANE_DTYPE_F8E4M3, without infinities or a negative zero.
pub const PINLANE_DTYPE_F8E4M3FNUZ: pinlane_dtype = 17;
/// An 8-bit float: 5 bits of exponent, 2 of mantissa.
pub const PINLANE_DTYPE_F8E5M2: pinlane_dtype = 18;
/// Like PINLANE_DTYPE_F8E5M2, without infinities or a negative zero.
pub const PINLANE_DTYPE_F8E5M2FNUZ: pinlane_dtype = 19;
/// An unsigned power of two: 8 bits of exponent.
pub const PINLANE_DTYPE_F8E8M0FNU: pinlane_dtype = 20;
/// Two f16: the real part, then the imaginary.
pub const PINLANE_DTYPE_COMPLEX32: pinlane_dtype = 21;
/// Two f32: the real part, then the imaginary.
pub const PINLANE_DTYPE_COMPLEX64: pinlane_dtype = 22;
/// Two f64: the real part, then the imaginary.
pub const PINLANE_DTYPE_COMPLEX128: pinlane_dtype = 23;

#[inline]
fn dtype_of(code: pinlane_dtype) -> Result<DType> {
    let dtype = u8::try_from(code).ok().and_then(DType::from_code);
    dtype.ok_or_else(|| fault!(InvalidInput, "{code} is not a pinlane_dtype"))
}

/// A layout in C order.
///
/// # Safety
/// `shape` is null or addresses `rank` sizes.
#[inline]
pub(crate) unsafe fn layout(
    dtype: pinlane_dtype,
    rank: usize,
    shape: *const usize,
) -> Result<Layout> {
    // No axis is read until the rank is known to be plausible.
    if rank > MAX_RANK {
        return Err(fault!(
            InvalidInput,
            "a tensor has {rank} axes, and the limit is {MAX_RANK}"
        ));
    }
    // SAFETY: the caller's promise.
    Layout::new(dtype_of(dtype)?, unsafe { slice("shape", shape, rank) }?)
}

/// Something that Rust reads as a slice of an element type.
pub(super) trait Elements {
    fn slice<E: Element>(&self) -> Result<&[E]>;

    #[inline]
    fn of<E: Element>(&self) -> Result<(*const c_void, usize)> {
        self.slice::<E>().map(|slice| (address(slice), slice.len()))
    }
}

/// Gives C the address and the count of `elements`, if they are of type `dtype`.
#[inline]
pub(super) fn lend_elements(
    elements: &impl Elements,
    dtype: pinlane_dtype,
    data: Option<&mut *const c_void>,
    len: Option<&mut usize>,
) -> Result<()> {
    need!(data, len);
    (*data, *len) = match dtype_of(dtype)? {
        DType::Bool => elements.of::<Bool>(),
        DType::U8 => elements.of::<u8>(),
        DType::U16 => elements.of::<u16>(),
        DType::U32 => elements.of::<u32>(),
        DType::U64 => elements.of::<u64>(),
        DType::I8 => elements.of::<i8>(),
        DType::I16 => elements.of::<i16>(),
        DType::I32 => elements.of::<i32>(),
        DType::I64 => elements.of::<i64>(),
        DType::F16 => elements.of::<f16>(),
        DType::BF16 => elements.of::<bf16>(),
        DType::F32 => elements.of::<f32>(),
        DType::F64 => elements.of::<f64>(),
        DType::F8E3M4 => elements.of::<F8E3M4>(),
        DType::F8E4M3 => elements.of::<F8E4M3>(),
        DType::F8E4M3B11Fnuz => elements.of::<F8E4M3B11Fnuz>(),
        DType::F8E4M3Fn => elements.of::<F8E4M3Fn>(),
        DType::F8E4M3Fnuz => elements.of::<F8E4M3Fnuz>(),
        DType::F8E5M2 => elements.of::<F8E5M2>(),
        DType::F8E5M2Fnuz => elements.of::<F8E5M2Fnuz>(),
        DType::F8E8M0Fnu => elements.of::<F8E8M0Fnu>(),
        DType::Complex32 => elements.of::<Complex<f16>>(),
        DType::Complex64 => elements.of::<Complex<f32>>(),
        DType::Complex128 => elements.of::<Complex<f64>>(),
        other => Err(fault!(Unsupported, "C has no name for {other}")),
    }?;
    Ok(())
}

/// A dtype's name as PyTorch and NumPy spell it, and the bytes in one element. Either output may be
/// NULL.
///
/// Ownership: `*name` is static. Threads: any.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_dtype_describe(
    dtype: pinlane_dtype,
    name: Option<&mut *const c_char>,
    size: Option<&mut usize>,
) -> pinlane_status {
    static NAMES: LazyLock<Vec<CString>> =
        LazyLock::new(|| DType::ALL.iter().map(|it| c_string(it.name())).collect());
    guard(|| {
        let dtype = dtype_of(dtype)?;
        offer(name, NAMES[dtype as usize].as_ptr());
        offer(size, dtype.size());
        Ok(())
    })
}

#[cfg(test)]
#[test]
fn every_dtype_is_in_the_header_and_is_read_as_its_own_element() {
    struct Only(DType);
    impl Elements for Only {
        fn slice<E: Element>(&self) -> Result<&[E]> {
            assert_eq!(E::DTYPE, self.0);
            Ok(&[])
        }
    }
    for &dtype in DType::ALL {
        let (name, code) = (format!("{dtype:?}").to_uppercase(), dtype as pinlane_dtype);
        let line = format!("#define PINLANE_DTYPE_{name} {code}\n");
        assert!(
            include_str!("../../include/pinlane.h").contains(&line),
            "{line}"
        );
        lend_elements(
            &Only(dtype),
            code,
            Some(&mut std::ptr::null()),
            Some(&mut 0),
        )
        .unwrap();
    }
}
