//! What Linux says of the host's memory.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostMemory {
    pub total: usize,
    /// What is free, and the page cache that Linux can give back.
    pub available: usize,
}

impl HostMemory {
    pub fn read() -> Option<Self> {
        Self::parse(&std::fs::read_to_string("/proc/meminfo").ok()?)
    }

    fn parse(meminfo: &str) -> Option<Self> {
        let bytes = |field: &str| {
            let line = meminfo.lines().find_map(|line| line.strip_prefix(field))?;
            line.trim_end_matches("kB").trim().parse::<usize>().ok().map(|kibibytes| kibibytes << 10)
        };
        Some(Self { total: bytes("MemTotal:")?, available: bytes("MemAvailable:")? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_in_kibibytes() {
        let meminfo =
            "MemTotal:       128000000 kB\nMemFree:         2000000 kB\nMemAvailable:   90000000 kB\n";
        let expected = HostMemory { total: 128_000_000 * 1024, available: 90_000_000 * 1024 };
        assert_eq!(HostMemory::parse(meminfo), Some(expected));
        assert_eq!(HostMemory::parse("MemTotal: 1 kB"), None);
    }
}
