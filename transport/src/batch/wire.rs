//! The encoding of what goes between processes: little-endian integers, varints and counted bytes.

use bytemuck::Pod;

use crate::error::{Error, Result, bail, error};

/// Reads a peer's bytes from the front. Every failure is a protocol error.
#[derive(Clone, Debug)]
pub(crate) struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    #[inline]
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// Fails unless everything has been read.
    #[inline]
    pub(crate) fn finish(&self) -> Result<()> {
        match self.0.len() {
            0 => Ok(()),
            left => bail!(Protocol, "{left} bytes follow the end of a message"),
        }
    }

    /// The next `len` bytes.
    #[inline]
    pub(crate) fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        let Some((taken, rest)) = self.0.split_at_checked(len) else {
            return Err(cut_short(len, self.0.len()));
        };
        self.0 = rest;
        Ok(taken)
    }

    #[inline]
    pub(crate) fn pod<P: Pod>(&mut self) -> Result<P> {
        self.take(size_of::<P>()).map(bytemuck::pod_read_unaligned)
    }

    #[inline]
    pub(crate) fn u8(&mut self) -> Result<u8> {
        self.pod()
    }

    #[inline]
    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.pod().map(u64::from_le_bytes)
    }

    /// Seven bits a byte, the lowest first; a set top bit means that more follow.
    #[inline(always)]
    pub(crate) fn varint(&mut self) -> Result<u64> {
        match *self.0 {
            [byte @ ..0x80, ref rest @ ..] => {
                self.0 = rest;
                Ok(byte.into())
            }
            // By value, so that the caller's reader can stay in registers.
            _ => self.clone().long_varint().map(|(value, rest)| {
                *self = rest;
                value
            }),
        }
    }

    fn long_varint(mut self) -> Result<(u64, Self)> {
        let mut value = 0;
        for shift in (0..63).step_by(7) {
            let byte = self.u8()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok((value, self));
            }
        }
        match self.u8()? {
            top @ 0..=1 => Ok((value | u64::from(top) << 63, self)),
            _ => Err(too_large("a number of more than 64 bits")),
        }
    }

    /// A varint that must fit in `N`.
    #[inline(always)]
    pub(crate) fn varint_as<N: TryFrom<u64>>(&mut self) -> Result<N> {
        let value = self.varint()?;
        N::try_from(value).map_err(|_| too_large(value))
    }

    /// The number of items that follow, if what is left can hold them at `item_len` bytes each.
    #[inline]
    pub(crate) fn count(&mut self, item_len: usize) -> Result<usize> {
        let count: usize = self.varint_as()?;
        match count.saturating_mul(item_len) {
            len if len > self.0.len() => Err(cut_short(len, self.0.len())),
            _ => Ok(count),
        }
    }

    /// Bytes after their count.
    #[inline]
    pub(crate) fn bytes(&mut self) -> Result<&'a [u8]> {
        let len = self.varint_as()?;
        self.take(len)
    }

    #[inline]
    pub(crate) fn str(&mut self) -> Result<&'a str> {
        let bytes = self.bytes()?;
        // Keys are short and mostly ASCII, which is far cheaper to check.
        if bytes.len() <= 16 && bytes.iter().all(u8::is_ascii) {
            // SAFETY: ASCII is UTF-8.
            return Ok(unsafe { str::from_utf8_unchecked(bytes) });
        }
        str::from_utf8(bytes).map_err(|cause| error!(Protocol, "text is not UTF-8: {cause}"))
    }
}

#[cold]
fn cut_short(wanted: usize, left: usize) -> Error {
    error!(
        Protocol,
        "a message is cut short: {wanted} bytes wanted, {left} left"
    )
}

#[cold]
fn too_large(number: impl std::fmt::Display) -> Error {
    error!(Protocol, "{number} is too large for its place in a message")
}

/// Appends what the [`Reader`] method of the same name reads.
pub(crate) trait Put {
    fn put_pod<P: Pod>(&mut self, value: &P);

    #[inline]
    fn put_u8(&mut self, value: u8) {
        self.put_pod(&value);
    }

    #[inline]
    fn put_u32(&mut self, value: u32) {
        self.put_pod(&value.to_le_bytes());
    }

    #[inline]
    fn put_u64(&mut self, value: u64) {
        self.put_pod(&value.to_le_bytes());
    }

    #[inline]
    fn put_varint(&mut self, mut value: u64) {
        while value >= 0x80 {
            self.put_u8(value as u8 | 0x80);
            value >>= 7;
        }
        self.put_u8(value as u8);
    }

    fn put_bytes(&mut self, bytes: &[u8]);

    #[inline]
    fn put_str(&mut self, text: &str) {
        self.put_bytes(text.as_bytes());
    }
}

impl Put for Vec<u8> {
    #[inline]
    fn put_pod<P: Pod>(&mut self, value: &P) {
        self.extend_from_slice(bytemuck::bytes_of(value));
    }

    #[inline]
    fn put_bytes(&mut self, bytes: &[u8]) {
        self.put_varint(bytes.len() as u64);
        self.extend_from_slice(bytes);
    }
}
