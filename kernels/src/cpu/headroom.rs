//! Refuses an allocation that the host has no memory for. Linux would grant the addresses, and kill the process later.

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

/// Checks that `what`, which takes `bytes`, fits beside all that is in memory now. It passes if the system does not say.
pub fn check(what: &str, bytes: usize) -> Result<(), BackendError> {
    match free_bytes(|path| fs::read_to_string(path).ok()) {
        Some(free) if free < bytes => {
            let (needed, free) = (bytes.div_ceil(1 << 20), free >> 20);
            Err(BackendError::OutOfMemory(format!("{what} would take {needed} MiB, and this host has {free} MiB free")))
        }
        _ => Ok(()),
    }
}

fn free_bytes(read: impl Fn(&str) -> Option<String>) -> Option<usize> {
    let field = |path: &str, name: &str| -> Option<usize> {
        let text = read(path)?;
        text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok())
    };
    let in_container = |(folder, [limit, usage], caches): (&str, [&str; 2], [&str; 2])| {
        let of = |file: &str, name: &str| field(&format!("{folder}/{file}"), name);
        let cached: usize = caches.into_iter().filter_map(|name| of("memory.stat", name)).sum();
        Some(of(limit, "")?.saturating_sub(of(usage, "")?.saturating_sub(cached)))
    };
    let in_machine = field("/proc/meminfo", "MemAvailable:").map(|kibibytes| kibibytes << 10);
    CGROUPS.into_iter().filter_map(in_container).chain(in_machine).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_free_memory_is_the_less_of_the_machines_and_the_containers() {
        let free = |limit: &str| {
            free_bytes(|path| match path {
                "/proc/meminfo" => Some("MemTotal:  90 kB\nMemAvailable:  8 kB\n".to_owned()),
                "/sys/fs/cgroup/memory.max" => Some(format!("{limit}\n")),
                "/sys/fs/cgroup/memory.current" => Some("900\n".to_owned()),
                "/sys/fs/cgroup/memory.stat" => Some("file 700\ninactive_file 200\nactive_file 30\n".to_owned()),
                _ => None,
            })
        };
        assert_eq!(["max", "100000", "1000", "1"].map(free), [8192, 8192, 330, 0].map(Some));
        assert_eq!(free_bytes(|_| None), None);
    }
}
