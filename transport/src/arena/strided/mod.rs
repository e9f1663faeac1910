//! A checked view of someone else's array, to be copied into a tensor.

mod plan;

use std::{fmt, marker::PhantomData, ops::Range};

use smallvec::SmallVec;

use crate::{
    batch::{DType, Element, Layout},
    error::{Result, bail, error},
};

/// An array in borrowed memory, with any strides: negative, zero, or with gaps. It need not be aligned.
///
/// ```
/// use pinlane::{DType, Strided};
///
/// // A 2 x 3 array with each row reversed.
/// let flipped = Strided::new(&[1, 2, 3, 4, 5, 6], DType::U8, [2, 3], &[3, -1], 2)?;
/// let mut copy = [0; 6];
/// flipped.copy_to(&mut copy, 6)?;
/// assert_eq!(copy, [3, 2, 1, 6, 5, 4]);
/// # Ok::<(), pinlane::Error>(())
/// ```
#[derive(Clone)]
pub struct Strided<'a> {
    /// The element whose indices are all zero. Every element can be read for `'a`.
    first: *const u8,
    /// The dtype and shape, in the C order of a copy.
    layout: Layout,
    /// In bytes; `None` for C order.
    strides: Option<SmallVec<[isize; 4]>>,
    swapped: bool,
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: the view only reads bytes that nothing changes during `'a`, just as `&'a [u8]` does.
unsafe impl Send for Strided<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Strided<'_> {}

impl<'a> Strided<'a> {
    /// A view whose first element is at `bytes[start]`. Fails if any element lies outside `bytes`.
    pub fn new(
        bytes: &'a [u8],
        dtype: DType,
        shape: impl AsRef<[usize]>,
        byte_strides: &[isize],
        start: usize,
    ) -> Result<Self> {
        let layout = Layout::new(dtype, shape)?;
        let reach = reach(&layout, byte_strides)?;
        let inside = |offset| {
            start
                .checked_add_signed(offset)
                .is_some_and(|at| at <= bytes.len())
        };
        if !(layout.is_empty() || inside(reach.start) && inside(reach.end)) {
            bail!(
                InvalidInput,
                "{layout:?} with byte strides {byte_strides:?} from byte {start} leaves its {} bytes",
                bytes.len()
            );
        }
        Ok(Self::over(
            bytes.as_ptr().wrapping_add(start),
            layout,
            Some(byte_strides),
        ))
    }

    /// A view of `elements` in C order. Fails unless they fill the shape exactly.
    #[inline]
    pub fn from_slice<T: Element>(elements: &'a [T], shape: impl AsRef<[usize]>) -> Result<Self> {
        let layout = Layout::of::<T>(shape)?;
        if layout.len() != elements.len() {
            bail!(
                InvalidInput,
                "{layout:?} needs {} elements, not {}",
                layout.len(),
                elements.len()
            );
        }
        Ok(Self::over(elements.as_ptr().cast(), layout, None))
    }

    /// A view whose first element is at `first`, which may be null if there are no elements.
    ///
    /// # Safety
    /// Every element must lie in one allocation, be initialised, and stay unchanged for `'a`.
    pub unsafe fn from_raw(
        first: *const u8,
        dtype: DType,
        shape: impl AsRef<[usize]>,
        byte_strides: &[isize],
    ) -> Result<Self> {
        let layout = Layout::new(dtype, shape)?;
        reach(&layout, byte_strides)?;
        if first.is_null() && !layout.is_empty() {
            bail!(InvalidInput, "the data of {layout:?} is a null pointer");
        }
        Ok(Self::over(first, layout, Some(byte_strides)))
    }

    #[inline]
    fn over(first: *const u8, layout: Layout, strides: Option<&[isize]>) -> Self {
        let size = layout.dtype().size();
        let in_c_order = |strides: &[isize]| {
            let mut pairs = layout.strides().iter().zip(strides);
            pairs.all(|(&dense, &given)| (dense * size) as isize == given)
        };
        let strides = strides
            .filter(|strides| !in_c_order(strides))
            .map(SmallVec::from_slice);
        Self {
            first,
            layout,
            strides,
            swapped: false,
            memory: PhantomData,
        }
    }

    /// The same view with the opposite byte order. A copy is always in the machine's own.
    #[must_use]
    pub fn byte_swapped(mut self) -> Self {
        self.swapped = !self.swapped;
        self
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.layout.dtype()
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The layout of a copy: this dtype and shape, in C order.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The bytes in a copy.
    #[inline]
    pub fn byte_len(&self) -> usize {
        self.layout.byte_len()
    }

    /// Copies the elements into `dst` in C order. Fails unless they fill it exactly.
    ///
    /// `total` is the size in bytes of the whole tensor that `dst` is part of. It affects only speed:
    /// a large tensor is written past the cache.
    #[inline]
    pub fn copy_to(&self, dst: &mut [u8], total: usize) -> Result<()> {
        if dst.len() != self.byte_len() {
            bail!(
                InvalidInput,
                "{:?} takes {} bytes, not {}",
                self.layout,
                self.byte_len(),
                dst.len()
            );
        }
        if dst.is_empty() {
            return Ok(());
        }
        let swap = self.swapped && self.dtype().size() > 1;
        // Swapping reads the copy back, which should then be in the cache.
        let total = if swap { 0 } else { total };
        match &self.strides {
            None => {
                // SAFETY: in C order the elements are exactly these bytes, and they can be read.
                let src = unsafe { std::slice::from_raw_parts(self.first, dst.len()) };
                super::copy_bytes(dst, src, total);
            }
            // SAFETY: every element can be read, and `dst` has room for them all and is apart.
            Some(strides) => unsafe {
                plan::gather(dst.as_mut_ptr(), self.first, &self.layout, strides, total)
            },
        }
        if swap {
            swap_bytes(dst, self.dtype().part_size());
        }
        Ok(())
    }

    /// Copies the given rows, which are indices along the first axis, into `dst` in C order. Fails
    /// if a row does not exist, or unless the rows fill `dst` exactly.
    ///
    /// ```
    /// let table = pinlane::Strided::from_slice(&[1_u8, 2, 3, 4, 5, 6], [3, 2])?;
    /// let mut batch = [0; 4];
    /// table.copy_rows_to(&[2, 0], &mut batch)?;
    /// assert_eq!(batch, [5, 6, 1, 2]);
    /// assert!(table.copy_rows_to(&[3, 0], &mut batch).is_err());
    /// # Ok::<(), pinlane::Error>(())
    /// ```
    pub fn copy_rows_to(&self, rows: &[usize], dst: &mut [u8]) -> Result<()> {
        let Some((&len, shape)) = self.shape().split_first() else {
            bail!(InvalidInput, "{:?} has no rows", self.layout);
        };
        if let Some(row) = rows.iter().find(|&&row| row >= len) {
            bail!(InvalidInput, "{:?} has no row {row}", self.layout);
        }
        let layout = Layout::new(self.dtype(), shape)?;
        let (size, total) = (layout.byte_len(), dst.len());
        if size.checked_mul(rows.len()) != Some(total) {
            let count = rows.len();
            bail!(
                InvalidInput,
                "{count} rows of {layout:?} do not take {total} bytes"
            );
        }
        let strides = self.strides.as_deref().and_then(<[_]>::split_first);
        let step = strides.map_or(size as isize, |(&step, _)| step);
        let mut one = Self::over(self.first, layout, strides.map(|(_, inner)| inner));
        one.swapped = self.swapped;
        for (&row, dst) in rows.iter().zip(dst.chunks_exact_mut(size.max(1))) {
            // The row exists, so its elements are among this view's.
            one.first = self.first.wrapping_offset(step.wrapping_mul(row as isize));
            one.copy_to(dst, total)?;
        }
        Ok(())
    }
}

impl fmt::Debug for Strided<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Strided")
            .field("layout", &self.layout)
            .field("byte_strides", &self.strides)
            .field("byte_swapped", &self.swapped)
            .finish_non_exhaustive()
    }
}

/// The bytes that the elements span, counted from the first element.
fn reach(layout: &Layout, strides: &[isize]) -> Result<Range<isize>> {
    let rank = layout.shape().len();
    if strides.len() != rank {
        bail!(
            InvalidInput,
            "{layout:?} needs {rank} strides, not {}",
            strides.len()
        );
    }
    if layout.is_empty() {
        return Ok(0..0);
    }
    let widen = |reach: Range<isize>, (&size, &stride): (&usize, &isize)| {
        let step = stride.checked_mul(size as isize - 1)?;
        Some(reach.start.checked_add(step.min(0))?..reach.end.checked_add(step.max(0))?)
    };
    let mut axes = layout.shape().iter().zip(strides);
    axes.try_fold(0..layout.dtype().size() as isize, widen)
        .filter(|reach| reach.end.checked_sub(reach.start).is_some())
        .ok_or_else(|| {
            error!(
                InvalidInput,
                "{layout:?} with byte strides {strides:?} spans more than all memory"
            )
        })
}

/// Reverses each group of `size` bytes.
fn swap_bytes(bytes: &mut [u8], size: usize) {
    macro_rules! swap_as {
        ($int:ty) => {
            for part in bytes.as_chunks_mut().0 {
                *part = <$int>::from_le_bytes(*part).to_be_bytes();
            }
        };
    }
    match size {
        2 => swap_as!(u16),
        4 => swap_as!(u32),
        8 => swap_as!(u64),
        _ => bytes.chunks_exact_mut(size).for_each(<[u8]>::reverse),
    }
}

#[cfg(test)]
mod tests;
