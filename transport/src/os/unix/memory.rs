//! How much memory the machine, the cgroup and `/dev/shm` can still supply.

use super::shm::{DIRECTORY, OBJECTS_ARE_FILES};
use std::fs::read_to_string;
use std::path::Path;

/// Whether `bytes` more would leave `/dev/shm` at least half free for other programs.
pub(crate) fn shm_has_room(bytes: usize) -> bool {
    !OBJECTS_ARE_FILES
        || nix::sys::statvfs::statvfs(DIRECTORY).is_ok_and(|fs| {
            let in_bytes = |blocks| u128::from(blocks) * u128::from(fs.fragment_size());
            let (total, free) = (in_bytes(fs.blocks()), in_bytes(fs.blocks_available()));
            // A tmpfs with no size limit reports no blocks.
            total == 0 || free >= bytes as u128 + total / 2
        })
}

/// The bytes that can be committed before the kernel starts killing, and who sets that bound.
pub(crate) fn available_memory() -> Option<(usize, &'static str)> {
    let machine = read_to_string("/proc/meminfo")
        .ok()
        .and_then(|text| field(&text, "MemAvailable:"))
        .map(|kib| (kib.saturating_mul(1024), "the machine"));
    let cgroup = read_to_string("/proc/self/cgroup")
        .ok()
        .and_then(|groups| cgroup_room(Path::new("/sys/fs/cgroup"), &groups))
        .map(|bytes| (bytes, "the cgroup"));
    machine.into_iter().chain(cgroup).min()
}

fn field(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

/// The file names of one version of the memory controller.
struct Controller {
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    reclaimable: [&'static str; 2],
}

const V1: Controller = Controller {
    mount: "memory",
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    reclaimable: ["total_inactive_file", "total_active_file"],
};

const V2: Controller = Controller {
    mount: "",
    limit: "memory.max",
    usage: "memory.current",
    reclaimable: ["inactive_file", "active_file"],
};

/// The least room in any group that this process is in, or above one.
fn cgroup_room(root: &Path, groups: &str) -> Option<usize> {
    let room_on_line = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let controller = match controllers {
            "" => &V2,
            _ if controllers.split(',').any(|name| name == "memory") => &V1,
            _ => return None,
        };
        // A container sees its own group at the mount's root, which the last ancestor covers.
        Path::new(group.trim_start_matches('/'))
            .ancestors()
            .filter_map(|group| room_in(&root.join(controller.mount).join(group), controller))
            .min()
    };
    groups.lines().filter_map(room_on_line).min()
}

fn room_in(group: &Path, controller: &Controller) -> Option<usize> {
    let number =
        |file| -> Option<usize> { read_to_string(group.join(file)).ok()?.trim().parse().ok() };
    // Version 1 spells "no limit" as a huge number.
    let limit = number(controller.limit).filter(|&limit| (limit as u64) < 1 << 60)?;
    let stat = read_to_string(group.join("memory.stat")).unwrap_or_default();
    let cache: usize = controller
        .reclaimable
        .iter()
        .filter_map(|name| field(&stat, name))
        .sum();
    Some(limit.saturating_sub(number(controller.usage)?.saturating_sub(cache)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room(files: &[(&str, &str)], groups: &str) -> Option<usize> {
        let root = std::env::temp_dir().join(crate::os::names::fresh().unwrap());
        for (path, text) in files {
            std::fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            std::fs::write(root.join(path), text).unwrap();
        }
        let room = cgroup_room(&root, groups);
        std::fs::remove_dir_all(root).unwrap();
        room
    }

    #[test]
    fn a_parent_group_limits_its_children_and_cache_counts_as_free() {
        let files = [
            ("job/memory.max", "1000\n"),
            ("job/memory.current", "700\n"),
            (
                "job/memory.stat",
                "anon 5\ninactive_file 150\nactive_file 50\n",
            ),
            ("job/step/memory.max", "max\n"),
            ("job/step/memory.current", "10\n"),
        ];
        assert_eq!(room(&files, "0::/job/step\n"), Some(500));
        assert_eq!(room(&files, "0::/other\n"), None);
    }

    #[test]
    fn a_version_1_container_finds_its_limit_at_the_root() {
        let files = [
            ("memory/memory.limit_in_bytes", "4096\n"),
            ("memory/memory.usage_in_bytes", "96\n"),
        ];
        assert_eq!(room(&files, "3:cpu:/x\n2:memory:/docker/1f\n"), Some(4000));
    }
}
