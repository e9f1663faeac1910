//! Removes the names that killed processes left behind.

use super::name_lock::{OBJECT_NOTE, SOCKET_NOTE, lock_entry};
use super::shm::{self, DIRECTORY};
use super::{Handle, failure, own_uid, socket_path};
use crate::error::{ErrorKind, Result};
use crate::os::names;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::sys::stat::fstat;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

/// Removes this user's names that no living process holds, and returns them.
pub(crate) fn sweep() -> Result<Vec<String>> {
    let mut removed = Vec::new();
    for name in list_names()? {
        let notes = [SOCKET_NOTE, OBJECT_NOTE];
        let suffix = notes.into_iter().find(|suffix| name.ends_with(suffix));
        if !names::is_fresh(&name[..name.len() - suffix.map_or(0, str::len)]) {
            continue;
        }
        let entry = match shm::open_file(&name, OFlag::O_RDONLY) {
            Ok(entry) => entry,
            Err(error) if error.kind() == ErrorKind::ResourceLimit => return Err(error),
            Err(_) => continue,
        };
        let is_ours = fstat(&entry).is_ok_and(|status| status.st_uid == own_uid());
        if !is_ours || !lock_entry(&entry) {
            continue;
        }
        // The entry goes last, since nothing else marks the other names as ours.
        match suffix {
            Some(suffix) => removed.extend(remove_noted(&entry, suffix)),
            None => removed.append(&mut remove_links(&entry, &name)?),
        }
        if shm::unlink_file(&name) {
            removed.push(name);
        }
    }
    Ok(removed)
}

fn remove_noted(note: &Handle, suffix: &str) -> Option<String> {
    let mut text = vec![0; libc::PATH_MAX as usize];
    let len = nix::unistd::read(note, &mut text).ok()?;
    text.truncate(len);
    let noted = OsString::from_vec(text);
    let is_removed = match suffix {
        SOCKET_NOTE => socket_path::remove_if_stale(noted.as_ref()),
        _ => shm::unlink_object(noted.to_str()?),
    };
    is_removed.then(|| noted.display().to_string())
}

fn remove_links(entry: &Handle, entry_name: &str) -> Result<Vec<String>> {
    if !fstat(entry).is_ok_and(|status| status.st_nlink > 1) {
        return Ok(Vec::new());
    }
    let mut links = list_names()?;
    links.retain(|name| {
        name != entry_name && shm::is_same_file(entry, name) && shm::unlink_file(name)
    });
    Ok(links)
}

fn list_names() -> Result<Vec<String>> {
    match std::fs::read_dir(DIRECTORY) {
        Ok(entries) => Ok(entries
            .filter_map(|entry| entry.ok()?.file_name().into_string().ok())
            .collect()),
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(Vec::new()),
        Err(error) => {
            let errno = Errno::from_raw(error.raw_os_error().unwrap_or(libc::EIO));
            Err(failure(format_args!("list {DIRECTORY}"), errno))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::os::NameLock;
    use std::time::{Duration, Instant};

    /// macOS names every object in this way.
    #[test]
    fn a_noted_name_is_kept_while_its_creator_lives_and_is_free_after_a_kill() {
        let name = format!("noted-{:x}", names::random().unwrap());
        let exists = || shm::open_object(&name, OFlag::O_RDONLY).is_ok();
        let (_object, lock) = NameLock::create_noted(&name).unwrap();
        let refusal = NameLock::create_noted(&name).unwrap_err();
        assert_eq!(refusal.kind(), ErrorKind::AlreadyExists);
        sweep().unwrap();
        assert!(exists());

        lock.abandon();
        // Another test's sweep may have the note locked.
        let start = Instant::now();
        while exists() {
            assert!(start.elapsed() < Duration::from_secs(60));
            sweep().unwrap();
        }
        drop(NameLock::create_noted(&name).unwrap());
        assert!(!exists());
    }
}
