//! How a tensor's elements lie in its bytes.

use std::{
    fmt,
    hash::{Hash, Hasher},
};

use smallvec::SmallVec;

use super::{DType, Element, limits::MAX_RANK};
use crate::error::{Error, Result, bail, error};

/// The highest rank that needs no allocation.
const INLINE_RANK: usize = 4;

/// A tensor as the value tree sees it.
pub trait Leaf {
    /// Its dtype, shape and order.
    fn layout(&self) -> &Layout;

    /// Its bytes in memory order, or `None` if it lies on a device.
    fn host_bytes(&self) -> Option<&[u8]>;
}

/// A dtype, a shape, and a dense order of the axes: C order or a permutation of it.
///
/// Two layouts are equal when they put every element in the same place.
///
/// ```
/// use pinlane::{DType, Layout};
///
/// let channels_last = Layout::with_strides(DType::F32, [8, 3, 4, 4], &[48, 1, 12, 3])?;
/// assert!(!channels_last.is_contiguous());
/// assert_eq!(channels_last.byte_len(), 8 * 3 * 4 * 4 * 4);
/// # Ok::<(), pinlane::Error>(())
/// ```
#[derive(Clone, Eq)]
pub struct Layout {
    /// Zero beyond `rank`.
    inline: Axes<[usize; INLINE_RANK]>,
    /// Takes the place of `inline` for a higher rank.
    heap: Option<Box<Axes<Vec<usize>>>>,
    len: usize,
    rank: u8,
    dtype: DType,
    contiguous: bool,
    hint: u8,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Axes<T> {
    shape: T,
    strides: T,
}

impl PartialEq for Layout {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        (self.dtype, self.rank) == (other.dtype, other.rank)
            && self.inline == other.inline
            && self.heap == other.heap
    }
}

impl Hash for Layout {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.dtype, &self.inline, &self.heap).hash(state);
    }
}

impl Layout {
    /// A layout in C order. An empty shape is a single element.
    ///
    /// Fails if the rank passes [`MAX_RANK`], or the axes other than those of size zero multiply to
    /// more than `isize::MAX` bytes.
    #[inline(always)]
    pub fn new(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        let shape = shape.as_ref();
        Self::in_c_order(dtype, shape.len(), |axis| shape[axis])
    }

    /// A layout in C order, with the dtype of `T`.
    #[inline(always)]
    pub fn of<T: Element>(shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::new(T::DTYPE, shape)
    }

    /// A layout with these strides, counted in elements. They must leave no gap and no overlap.
    ///
    /// The strides of an empty tensor and of axes of size one move nothing, and are ignored.
    pub fn with_strides(
        dtype: DType,
        shape: impl AsRef<[usize]>,
        strides: &[usize],
    ) -> Result<Self> {
        Self::new(dtype, shape)?.permuted(strides)
    }

    /// Indexes the inline axes only by constants, so that they are built in registers.
    #[inline(always)]
    pub(super) fn in_c_order(
        dtype: DType,
        rank: usize,
        size_of: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let (mut inline, mut heap) = (Axes::<[usize; INLINE_RANK]>::default(), None);
        let mut extent = Extent::POINT;
        if rank > INLINE_RANK {
            let axes;
            (axes, extent) = many_axes((0..rank).map(&size_of).collect());
            heap = Some(axes);
        } else {
            for axis in (0..INLINE_RANK).rev() {
                if axis < rank {
                    inline.shape[axis] = size_of(axis);
                    inline.strides[axis] = extent.add_axis(inline.shape[axis]);
                }
            }
        }
        if rank > MAX_RANK || extent.span.saturating_mul(dtype.size()) > isize::MAX as usize {
            return Err(bad_shape(dtype, &Vec::from_iter((0..rank).map(size_of))));
        }
        Ok(Self {
            inline,
            heap,
            len: extent.len,
            rank: rank as u8,
            dtype,
            contiguous: true,
            hint: 0,
        })
    }

    /// Turns a layout in C order into one with the given strides.
    fn permuted(mut self, given: &[usize]) -> Result<Self> {
        let rank = usize::from(self.rank);
        let (shape, strides) = match &mut self.heap {
            Some(heap) => (&heap.shape[..], &mut heap.strides[..]),
            None => (&self.inline.shape[..rank], &mut self.inline.strides[..rank]),
        };
        if given.len() != shape.len() {
            bail!(
                InvalidInput,
                "shape {shape:?} needs {} strides, not {}",
                shape.len(),
                given.len()
            );
        }
        let moving = || (0..shape.len()).filter(|&axis| shape[axis] > 1);
        if self.len == 0 || moving().all(|axis| given[axis] == strides[axis]) {
            return Ok(self);
        }

        let mut order: SmallVec<[usize; 8]> = moving().collect();
        order.sort_unstable_by_key(|&axis| given[axis]);
        let mut span = 1;
        for axis in order {
            if given[axis] != span {
                bail!(
                    InvalidInput,
                    "strides {given:?} leave gaps or overlaps in shape {shape:?}"
                );
            }
            span *= shape[axis];
        }

        // An axis of size one steps over all the axes after it, as it does in C order.
        let mut widest = 1;
        for axis in (0..shape.len()).rev() {
            strides[axis] = if shape[axis] > 1 { given[axis] } else { widest };
            widest = widest.max(strides[axis] * shape[axis]);
        }
        self.contiguous = false;
        Ok(self)
    }

    /// The same layout with a [`hint`](Self::hint).
    #[inline]
    #[must_use]
    pub fn with_hint(self, hint: u8) -> Self {
        Self { hint, ..self }
    }

    /// A byte that travels with a tensor and tells a language binding which array type was sent,
    /// such as NumPy's or torch's. It is 0 unless a binding set it, and equality ignores it.
    #[inline]
    pub fn hint(&self) -> u8 {
        self.hint
    }

    /// The type of the elements.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        match &self.heap {
            Some(heap) => &heap.shape,
            None => &self.inline.shape[..self.rank.into()],
        }
    }

    /// The step along each axis, counted in elements.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        match &self.heap {
            Some(heap) => &heap.strides,
            None => &self.inline.strides[..self.rank.into()],
        }
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether some axis has size zero.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The number of bytes.
    #[inline]
    pub fn byte_len(&self) -> usize {
        self.len * self.dtype.size()
    }

    /// Whether the elements lie in C order.
    #[inline]
    pub fn is_contiguous(&self) -> bool {
        self.contiguous
    }
}

/// What the axes so far multiply to, from the last one on.
#[derive(Clone, Copy)]
struct Extent {
    /// Counts a size of zero as one, which bounds the strides of an empty tensor too.
    span: usize,
    len: usize,
}

impl Extent {
    const POINT: Self = Self { span: 1, len: 1 };

    /// Returns the stride of the new axis. `len` is exact as long as `span` has not saturated.
    #[inline(always)]
    fn add_axis(&mut self, size: usize) -> usize {
        let stride = self.span;
        self.span = stride.saturating_mul(size.max(1));
        self.len = self.len.wrapping_mul(size);
        stride
    }
}

#[cold]
fn many_axes(shape: Vec<usize>) -> (Box<Axes<Vec<usize>>>, Extent) {
    let mut extent = Extent::POINT;
    let mut strides = Vec::from_iter(shape.iter().rev().map(|&size| extent.add_axis(size)));
    strides.reverse();
    (Box::new(Axes { shape, strides }), extent)
}

#[cold]
fn bad_shape(dtype: DType, shape: &[usize]) -> Error {
    let rank = shape.len();
    if rank > MAX_RANK {
        error!(
            InvalidInput,
            "a tensor has {rank} axes, and the limit is {MAX_RANK}"
        )
    } else {
        error!(
            InvalidInput,
            "shape {shape:?} of {dtype} spans more than {} bytes",
            isize::MAX
        )
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())?;
        if !self.contiguous {
            write!(f, " with strides {:?}", self.strides())?;
        }
        Ok(())
    }
}
