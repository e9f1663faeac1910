//! Commits the pages of a shared-memory object, so that a full file system is an error now and not
//! SIGBUS later. Only Linux can do this, or needs to.

use super::page::huge_page_for;
use super::{Handle, Mapping, available_memory, failure};
use crate::error::{Error, Result, bail};
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate, posix_fallocate};
use nix::sys::stat::fstat;
use nix::sys::statvfs::fstatvfs;

/// A signal undoes a whole call, and could so starve a large one.
const STEP: usize = 4 << 20;

/// For an object that pinlane made. If it was empty, it is empty again after an error.
pub(super) fn own(object: &Handle, len: usize) -> Result<()> {
    let was_empty = committed_bytes(object)? == 0;
    if was_empty {
        take_huge_pages(object, len);
    }
    commit(object, len).map_err(|errno| {
        if was_empty {
            // The pages go at once, or the next try would find its room taken by this one.
            let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
            let _ = fallocate(object, hole, 0, len as _);
        }
        shortage(object, len, errno)
    })
}

/// For an object that another program may be writing. No page of it may ever be discarded, so a
/// shortage is looked for before the first page is taken.
pub(super) fn foreign(object: &Handle, len: usize) -> Result<()> {
    let missing = len.saturating_sub(committed_bytes(object)?);
    if missing == 0 {
        return Ok(());
    }
    if free_bytes(object).is_some_and(|free| free < missing as u64) {
        return Err(shortage(object, missing, Errno::ENOSPC));
    }
    if let Some((available, source)) = available_memory().filter(|&(bytes, _)| bytes < missing) {
        bail!(
            OutOfMemory,
            "its unwritten pages need {missing} bytes, and {source} has {available} available"
        );
    }
    commit(object, len).map_err(|errno| shortage(object, missing, errno))
}

fn commit(object: &Handle, len: usize) -> nix::Result<()> {
    (0..len).step_by(STEP).try_for_each(|start| {
        loop {
            match posix_fallocate(object, start as _, STEP.min(len - start) as _) {
                Err(Errno::EINTR) => {}
                result => return result,
            }
        }
    })
}

/// Takes as many huge pages as the kernel gives. Small pages make up the rest.
fn take_huge_pages(object: &Handle, len: usize) {
    if let Some(huge) = huge_page_for(len)
        && let Ok(mapping) = Mapping::new(object, len)
    {
        for start in (0..=len - huge).step_by(huge) {
            let is_seeded = posix_fallocate(object, start as _, 1).is_ok();
            if !is_seeded || !mapping.collapse(start..start + huge) {
                break;
            }
        }
    }
}

fn committed_bytes(object: &Handle) -> Result<usize> {
    let status = fstat(object).map_err(|errno| failure("inspect a segment", errno))?;
    Ok((status.st_blocks as usize).saturating_mul(512))
}

/// None for a file system with no size limit, which reports no blocks.
fn free_bytes(object: &Handle) -> Option<u64> {
    let system = fstatvfs(object).ok().filter(|system| system.blocks() > 0)?;
    Some(system.blocks_available() * system.fragment_size())
}

fn shortage(object: &Handle, len: usize, errno: Errno) -> Error {
    let free = free_bytes(object).unwrap_or(0);
    failure(
        format_args!("reserve {len} bytes of shared memory ({free} are free)"),
        errno,
    )
}
