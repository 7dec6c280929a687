//! What Linux says of the host's memory.

use std::fs;
use std::path::Path;

/// Under a control group's limit, this much is left for the tokenizer and for reading requests.
const RESERVED_BYTES: usize = 128 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostMemory {
    pub total: usize,
    /// What is free, and the page cache that Linux can give back.
    pub available: usize,
}

impl HostMemory {
    pub fn read() -> Option<Self> {
        Self::parse(&fs::read_to_string("/proc/meminfo").ok()?)
    }

    /// What this process may still fill before Linux kills it. A container or a service may have a limit of its own.
    pub fn room() -> Option<usize> {
        let memberships = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let limit = group_limit(Path::new("/sys/fs/cgroup"), &memberships).unwrap_or(usize::MAX);
        Some(Self::read()?.available.min(limit.saturating_sub(RESERVED_BYTES)))
    }

    fn parse(meminfo: &str) -> Option<Self> {
        let bytes = |field: &str| {
            let line = meminfo.lines().find_map(|line| line.strip_prefix(field))?;
            line.trim_end_matches("kB").trim().parse::<usize>().ok().map(|kibibytes| kibibytes << 10)
        };
        Some(Self { total: bytes("MemTotal:")?, available: bytes("MemAvailable:")? })
    }
}

/// The lowest limit of a process's control groups and their parents. Each line of `memberships` has a hierarchy's
/// number, its controllers and a path. Version 2 lists no controllers, and writes `max` for no limit.
fn group_limit(root: &Path, memberships: &str) -> Option<usize> {
    let mut limits = vec![];
    for line in memberships.lines() {
        let (hierarchy, file, group) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", group] => ("", "memory.max", group),
            [_, "memory", group] => ("memory", "memory.limit_in_bytes", group),
            _ => continue,
        };
        for folder in Path::new(group.trim_start_matches('/')).ancestors() {
            let text = fs::read_to_string(root.join(hierarchy).join(folder).join(file)).unwrap_or_default();
            limits.extend(text.trim().parse::<usize>());
        }
    }
    limits.into_iter().min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_a_process_holds() {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("system.slice/eitri.service")).unwrap();
        fs::create_dir(root.path().join("memory")).unwrap();
        for (file, text) in [
            ("system.slice/eitri.service/memory.max", "max\n"),
            ("system.slice/memory.max", "5000\n"),
            ("memory/memory.limit_in_bytes", "7000\n"),
        ] {
            fs::write(root.path().join(file), text).unwrap();
        }
        let limit = |memberships| group_limit(root.path(), memberships);
        assert_eq!(limit("0::/system.slice/eitri.service\n"), Some(5000));
        // A container sees its own group at the root, under the path that the host has for it.
        assert_eq!(limit("4:memory:/docker/1f\n1:cpu:/\n0::/\n"), Some(7000));
        assert_eq!(limit("0::/user.slice\n"), None);
    }

    #[test]
    fn sizes_are_in_kibibytes() {
        let meminfo =
            "MemTotal:       128000000 kB\nMemFree:         2000000 kB\nMemAvailable:   90000000 kB\n";
        let expected = HostMemory { total: 128_000_000 * 1024, available: 90_000_000 * 1024 };
        assert_eq!(HostMemory::parse(meminfo), Some(expected));
        assert_eq!(HostMemory::parse("MemTotal: 1 kB"), None);
    }
}
