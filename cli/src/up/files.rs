//! Copies of the files that flags name, so that a restarted worker reads what the cluster started with.
//!
//! Each is in memory, has no name, and is inherited as an open descriptor. So no key is left on a disk, and a flag may name
//! a pipe.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};

/// Above the limit of the largest such file, so that its own reader reports it.
const MAX_BYTES: u64 = 16 << 20;

/// The copies, by the path that was given.
#[derive(Default)]
pub struct FileCopies(BTreeMap<PathBuf, File>);

impl FileCopies {
    /// Where this process and its children can read what is now at `path`, the value of the flag `name`.
    pub fn of(&mut self, name: &str, path: &Path) -> anyhow::Result<PathBuf> {
        if !self.0.contains_key(path) {
            let copy = copy(path).with_context(|| format!("cannot read --{name} {path:?}"))?;
            self.0.insert(path.to_owned(), copy);
        }
        Ok(path_of(&self.0[path]))
    }

    /// `error`, with the paths that the user gave in place of those of the copies.
    pub fn in_given_paths(&self, error: anyhow::Error) -> anyhow::Error {
        let restore = |text: String, (path, copy)| text.replace(&format!("{:?}", path_of(copy)), &format!("{path:?}"));
        anyhow!(self.0.iter().fold(format!("{error:#}"), restore))
    }
}

fn copy(path: &Path) -> anyhow::Result<File> {
    let mut copy = inherited_file()?;
    let bytes = io::copy(&mut File::open(path)?.take(MAX_BYTES + 1), &mut copy)?;
    ensure!(bytes <= MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
    Ok(copy)
}

/// The path of a copy. Opening it starts at the first byte, whatever other processes have read.
fn path_of(copy: &File) -> PathBuf {
    format!("/proc/self/fd/{}", copy.as_raw_fd()).into()
}

#[cfg(target_os = "linux")]
fn inherited_file() -> io::Result<File> {
    Ok(rustix::fs::memfd_create("baton-settings", rustix::fs::MemfdFlags::empty())?.into())
}

#[cfg(not(target_os = "linux"))]
fn inherited_file() -> io::Result<File> {
    Err(io::ErrorKind::Unsupported.into())
}
