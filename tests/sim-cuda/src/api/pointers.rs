//! Pointer arguments. Only a C caller can make one, and it vouches for it unless it is null.

use std::ffi::{CStr, c_char};

use crate::code::{self, Result, require};

/// Where a result goes.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// For calls that must fail before they have any effect.
    pub fn check(&self) -> Result {
        require(!self.0.is_null(), code::INVALID_VALUE)
    }

    pub fn set(&self, value: T) -> Result {
        self.check()?;
        // SAFETY: the caller vouches for the pointer.
        unsafe { self.0.write_unaligned(value) };
        Ok(())
    }

    /// For results that the caller may decline with a null pointer.
    pub fn offer(&self, value: T) {
        let _ = self.set(value);
    }

    /// For an argument that is read as well.
    pub fn get(&self) -> Result<T>
    where
        T: Copy,
    {
        self.check()?;
        // SAFETY: the caller vouches for the pointer.
        Ok(unsafe { self.0.read_unaligned() })
    }

    /// An element of the caller's array.
    pub fn at(&self, index: usize) -> Result<Self> {
        self.check().map(|()| Self(self.0.wrapping_add(index)))
    }

    /// For a result whose type depends on another argument.
    pub fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl<T> Clone for Out<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Out<T> {}

impl Out<u8> {
    /// Writes as much of `text` as fits, and a NUL.
    pub fn set_text(&self, capacity: usize, text: &str) -> Result {
        let room = capacity.checked_sub(1).ok_or(code::INVALID_VALUE)?;
        text.bytes()
            .take(room)
            .chain([0])
            .enumerate()
            .try_for_each(|(index, byte)| self.at(index)?.set(byte))
    }
}

/// A C string.
#[repr(transparent)]
pub struct Text(*const c_char);

impl Text {
    pub fn get(&self) -> Result<&str> {
        require(!self.0.is_null(), code::INVALID_VALUE)?;
        // SAFETY: the caller vouches for the string.
        unsafe { CStr::from_ptr(self.0) }
            .to_str()
            .map_err(|_| code::INVALID_VALUE)
    }
}
