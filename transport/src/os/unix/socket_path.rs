//! Channels whose name is a path in the file system.

use super::flock::try_lock;
use super::socket::{connect_to, socket};
use super::{Handle, NameLock, Origin, own_uid};
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::socket::UnixAddr;
use nix::sys::stat::Mode;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A bound socket's path, which is removed when this is dropped.
#[derive(Debug)]
pub(super) struct SocketPath {
    path: PathBuf,
    inode: Option<u64>,
    origin: Origin,
    _note: Option<NameLock>,
}

impl SocketPath {
    /// Runs `listen` on a path from which any stale socket has been cleared.
    pub(super) fn claim(
        path: &Path,
        listen: impl FnOnce() -> nix::Result<()>,
    ) -> nix::Result<Self> {
        let path = std::path::absolute(path).map_err(|_| Errno::ENOENT)?;
        let note = NameLock::note_socket(&path);
        let _turn = lock_directory(&path);
        remove_dead_socket(&path);
        listen()?;
        let _ = fs::set_permissions(&path, fs::Permissions::from_mode(0o600));
        Ok(Self {
            inode: inode_of(&path),
            path,
            origin: Origin::here(),
            _note: note,
        })
    }
}

impl Drop for SocketPath {
    fn drop(&mut self) {
        if self.origin.is_here() && inode_of(&self.path) == self.inode {
            let _ = fs::remove_file(&self.path);
        }
    }
}

fn inode_of(path: &Path) -> Option<u64> {
    fs::symlink_metadata(path).ok().map(|status| status.ino())
}

/// Keeps others from taking a socket that is bound, but not yet listening, for a stale one.
/// It gives up after a moment, since the holder may be stopped or a stranger.
fn lock_directory(path: &Path) -> Option<Handle> {
    let (directory, flags) = (path.parent()?, OFlag::O_DIRECTORY | OFlag::O_CLOEXEC);
    let handle = Handle::open(|| nix::fcntl::open(directory, flags, Mode::empty())).ok()?;
    for _ in 0..200 {
        if try_lock(&handle) {
            return Some(handle);
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    None
}

/// Removes a socket of this user's on which nobody listens.
pub(super) fn remove_if_stale(path: &Path) -> bool {
    lock_directory(path).is_some_and(|_turn| remove_dead_socket(path))
}

fn remove_dead_socket(path: &Path) -> bool {
    let ours = fs::symlink_metadata(path)
        .is_ok_and(|status| status.file_type().is_socket() && status.uid() == own_uid());
    let refused = || connect_to(&socket()?, &UnixAddr::new(path)?);
    ours && refused() == Err(Errno::ECONNREFUSED) && fs::remove_file(path).is_ok()
}
