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
    axes: Axes,
    len: usize,
    dtype: DType,
    contiguous: bool,
    hint: u8,
}

impl PartialEq for Layout {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.axes == other.axes
    }
}

impl Hash for Layout {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.dtype, &self.axes).hash(state);
    }
}

/// The shape followed by the strides. Unused inline words are zero, so that equality can be derived.
#[derive(Clone, PartialEq, Eq, Hash)]
enum Axes {
    Inline(u8, [usize; 2 * INLINE_RANK]),
    Heap(Box<[usize]>),
}

impl Axes {
    #[inline]
    fn zeroed(rank: usize) -> Self {
        match rank {
            0..=INLINE_RANK => Self::Inline(rank as u8, [0; 2 * INLINE_RANK]),
            _ => Self::Heap(vec![0; 2 * rank].into()),
        }
    }

    #[inline]
    fn split(&self) -> (&[usize], &[usize]) {
        match self {
            Self::Inline(rank, words) => words[..2 * *rank as usize].split_at(*rank as usize),
            Self::Heap(words) => words.split_at(words.len() / 2),
        }
    }

    #[inline]
    fn split_mut(&mut self) -> (&mut [usize], &mut [usize]) {
        match self {
            Self::Inline(rank, words) => words[..2 * *rank as usize].split_at_mut(*rank as usize),
            Self::Heap(words) => words.split_at_mut(words.len() / 2),
        }
    }
}

impl Layout {
    /// A layout in C order. An empty shape is a single element.
    ///
    /// Fails if the rank passes [`MAX_RANK`], or the axes other than those of size zero multiply to
    /// more than `isize::MAX` bytes.
    #[inline]
    pub fn new(dtype: DType, shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::in_c_order(dtype, shape.as_ref())
    }

    /// A layout in C order, with the dtype of `T`.
    #[inline]
    pub fn of<T: Element>(shape: impl AsRef<[usize]>) -> Result<Self> {
        Self::in_c_order(T::DTYPE, shape.as_ref())
    }

    /// A layout with these strides, counted in elements. They must leave no gap and no overlap.
    ///
    /// The strides of an empty tensor and of axes of size one move nothing, and are ignored.
    pub fn with_strides(
        dtype: DType,
        shape: impl AsRef<[usize]>,
        strides: &[usize],
    ) -> Result<Self> {
        Self::in_c_order(dtype, shape.as_ref())?.permuted(strides)
    }

    #[inline]
    fn in_c_order(dtype: DType, shape: &[usize]) -> Result<Self> {
        if shape.len() > MAX_RANK {
            return Err(bad_shape(dtype, shape));
        }
        let mut axes = Axes::zeroed(shape.len());
        let (sizes, strides) = axes.split_mut();
        // `span` counts a size of zero as one, which bounds the strides of an empty tensor too.
        let (mut span, mut len) = (1_usize, 1_usize);
        for (axis, &size) in shape.iter().enumerate().rev() {
            (sizes[axis], strides[axis]) = (size, span);
            span = span.saturating_mul(size.max(1));
            len = len.saturating_mul(size);
        }
        if span.saturating_mul(dtype.size()) > isize::MAX as usize {
            return Err(bad_shape(dtype, shape));
        }
        Ok(Self {
            axes,
            len,
            dtype,
            contiguous: true,
            hint: 0,
        })
    }

    /// Turns a layout in C order into one with the given strides.
    fn permuted(mut self, given: &[usize]) -> Result<Self> {
        let (shape, strides) = self.axes.split_mut();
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
        self.axes.split().0
    }

    /// The step along each axis, counted in elements.
    #[inline]
    pub fn strides(&self) -> &[usize] {
        self.axes.split().1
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
