//! How much memory the host has, and how much of it is free.

use std::fs;

use crate::BackendError;

/// For each version of cgroups: its folder, the files of its limit and its usage, and the fields that count the cache
/// of files on disk, which gives way.
const CGROUPS: [(&str, [&str; 2], [&str; 2]); 2] = [
    ("/sys/fs/cgroup", ["memory.max", "memory.current"], ["active_file", "inactive_file"]),
    (
        "/sys/fs/cgroup/memory",
        ["memory.limit_in_bytes", "memory.usage_in_bytes"],
        ["total_active_file", "total_inactive_file"],
    ),
];

/// A host's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct HostMemory {
    /// What the machine has.
    pub total: usize,
    /// What the machine, and the container, could give this process now.
    pub available: usize,
    /// The container's limit, if that is lower than the total.
    pub container: Option<usize>,
}

impl HostMemory {
    /// Unknown outside Linux.
    pub fn read() -> Option<Self> {
        Self::parse(|path| fs::read_to_string(path).ok())
    }

    fn parse(read: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let field = |path: &str, name: &str| -> Option<usize> {
            let text = read(path)?;
            text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
        };
        let limit_and_free = |(folder, [limit, usage], caches): (&str, [&str; 2], [&str; 2])| {
            let of = |file: &str, name: &str| field(&format!("{folder}/{file}"), name);
            let (limit, cached) = (of(limit, "")?, caches.into_iter().filter_map(|name| of("memory.stat", name)).sum());
            Some((limit, limit.saturating_sub(of(usage, "").unwrap_or(0).saturating_sub(cached))))
        };
        let of_machine = |name| field("/proc/meminfo", name).map(|kibibytes| kibibytes << 10);
        let (total, cgroup) = (of_machine("MemTotal:")?, CGROUPS.into_iter().filter_map(limit_and_free).min());
        let available = of_machine("MemAvailable:").unwrap_or(total).min(cgroup.map_or(total, |(_, free)| free));
        Some(Self { total, available, container: cgroup.map(|(limit, _)| limit).filter(|&limit| limit < total) })
    }

    /// The most that this process could have.
    pub fn limit(self) -> usize {
        self.container.unwrap_or(self.total)
    }

    /// Refuses `what`, which takes `bytes`, unless it fits beside all that is in memory now. Linux would grant the
    /// addresses, and kill the process later.
    pub(crate) fn require_room(what: &str, bytes: usize) -> Result<(), BackendError> {
        let Some(Self { available, .. }) = Self::read().filter(|it| it.available < bytes) else { return Ok(()) };
        let (needed, free) = (bytes.div_ceil(1 << 20), available >> 20);
        Err(BackendError::OutOfMemory(format!("{what} would take {needed} MiB, and this host has {free} MiB free")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_free_memory_is_the_less_of_the_machines_and_the_containers() {
        let free = |limit: &str| {
            HostMemory::parse(|path| match path {
                "/proc/meminfo" => Some("MemTotal:  90 kB\nMemAvailable:  8 kB\n".to_owned()),
                "/sys/fs/cgroup/memory.max" => Some(format!("{limit}\n")),
                "/sys/fs/cgroup/memory.current" => Some("900\n".to_owned()),
                "/sys/fs/cgroup/memory.stat" => Some("file 700\ninactive_file 200\nactive_file 30\n".to_owned()),
                _ => None,
            })
            .map(|memory| (memory.available, memory.limit()))
        };
        assert_eq!(
            ["max", "100000", "1000", "1"].map(free),
            [(8192, 92_160), (8192, 92_160), (330, 1000), (0, 1)].map(Some)
        );
        assert!(HostMemory::parse(|_| None).is_none());
    }
}
