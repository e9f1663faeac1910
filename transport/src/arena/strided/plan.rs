//! The loops of a strided copy.
//!
//! Axes that continue one another are merged, and the innermost joins the *run* if it is contiguous.
//! Two of the remaining axes form a *plane*, which is copied in tiles; the others repeat it.

use smallvec::SmallVec;

use crate::{arena::copy::Copier, batch::Layout};

/// A tile has this many lines, and each at least this many runs.
const TILE: usize = 32;

/// A tile's line may have more runs while they span no more than this many bytes.
const TILE_LINE_BYTES: usize = 8 << 10;

/// An axis shorter than this makes a poor inner loop.
const SHORT: usize = 8;

/// A loop: how often it repeats, and its step in bytes on each side.
#[derive(Clone, Copy)]
struct Axis {
    len: usize,
    src: isize,
    dst: usize,
}

impl Axis {
    const ONCE: Self = Self {
        len: 1,
        src: 0,
        dst: 0,
    };
}

/// A position on both sides. Stepping wraps, since a loop may step once past its last element.
#[derive(Clone, Copy)]
struct Cursor {
    dst: *mut u8,
    src: *const u8,
}

impl Cursor {
    #[inline(always)]
    fn step(self, axis: Axis, count: usize) -> Self {
        Self {
            dst: self.dst.wrapping_add(axis.dst.wrapping_mul(count)),
            src: self
                .src
                .wrapping_offset(axis.src.wrapping_mul(count as isize)),
        }
    }
}

struct Plan {
    /// The bytes that are contiguous on both sides.
    run: usize,
    inner: Axis,
    outer: Axis,
    /// The runs in a line of a tile.
    tile_width: usize,
    /// The loops around the plane, the outermost first.
    around: SmallVec<[Axis; 4]>,
}

/// Copies an array with the given byte strides into C order.
///
/// # Safety
/// `layout` must be in C order and not empty, every element that the strides reach from `src` must
/// be readable, and `dst` must have room for them all without overlapping any.
pub(super) unsafe fn gather(
    dst: *mut u8,
    src: *const u8,
    layout: &Layout,
    strides: &[isize],
    total: usize,
) {
    let (plan, start) = (Plan::new(layout, strides), Cursor { dst, src });
    // A run of a size that the compiler knows is one load and one store.
    macro_rules! with_sizes {
        ($($size:literal)+) => {
            match plan.run {
                $($size => plan.visit(&plan.around, start, &|at| {
                    // SAFETY: the plan visits only the runs of the caller's elements.
                    unsafe { at.dst.copy_from_nonoverlapping(at.src, $size) }
                }),)+
                run => {
                    let copier = Copier::new(run, layout.byte_len(), total);
                    // SAFETY: as above. Each run is written once, and the copier ends with this arm.
                    plan.visit(&plan.around, start, &|at| unsafe { copier.copy(at.dst, at.src, run) });
                }
            }
        };
    }
    with_sizes!(1 2 3 4 8 12 16);
}

impl Plan {
    fn new(layout: &Layout, strides: &[isize]) -> Self {
        let mut run = layout.dtype().size();
        let mut around = SmallVec::<[Axis; 4]>::new();
        for ((&len, &dense), &src) in layout.shape().iter().zip(layout.strides()).zip(strides) {
            let dst = dense * run;
            match around.last_mut() {
                _ if len == 1 => {}
                Some(last) if src.checked_mul(len as isize) == Some(last.src) => {
                    *last = Axis {
                        len: last.len * len,
                        src,
                        dst,
                    };
                }
                _ => around.push(Axis { len, src, dst }),
            }
        }
        if let Some(&last) = around.last().filter(|last| last.src == run as isize) {
            run *= last.len;
            around.pop();
        }

        // If the source is closer together along another axis, this is a transposition. Tiles then
        // use each cache line of the source in full before it is evicted.
        let mut inner = around.pop().unwrap_or(Axis::ONCE);
        let distance = |axis: &Axis| axis.src.unsigned_abs();
        let closest = (0..around.len())
            .filter(|&index| (1..distance(&inner)).contains(&distance(&around[index])))
            .min_by_key(|&index| distance(&around[index]));
        let mut outer = match closest {
            Some(index) => around.remove(index),
            None => around.pop().unwrap_or(Axis::ONCE),
        };
        // Long runs are kept in order, as the loop around them costs nothing.
        let exchange = inner.len < SHORT && inner.len < outer.len && run <= 16;
        if exchange {
            std::mem::swap(&mut inner, &mut outer);
        }
        let tile_width = match closest.is_some() || exchange {
            true => (TILE_LINE_BYTES / distance(&inner).max(inner.dst)).max(TILE),
            false => inner.len,
        };
        Self {
            run,
            inner,
            outer,
            tile_width,
            around,
        }
    }

    /// Calls `copy` once at the start of each run.
    fn visit(&self, around: &[Axis], at: Cursor, copy: &impl Fn(Cursor)) {
        match around {
            [] => self.visit_plane(at, copy),
            [axis, rest @ ..] => {
                (0..axis.len).for_each(|index| self.visit(rest, at.step(*axis, index), copy))
            }
        }
    }

    #[inline]
    fn visit_plane(&self, corner: Cursor, copy: &impl Fn(Cursor)) {
        let (inner, outer, tile_width) = (self.inner, self.outer, self.tile_width);
        for top in (0..outer.len).step_by(TILE) {
            for left in (0..inner.len).step_by(tile_width) {
                let width = tile_width.min(inner.len - left);
                for line in top..outer.len.min(top + TILE) {
                    let start = corner.step(outer, line).step(inner, left);
                    for index in 0..width {
                        copy(start.step(inner, index));
                    }
                }
            }
        }
    }
}
