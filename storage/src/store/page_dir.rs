//! The files of a storage folder, and the operations on them that need no lock.
//!
//! ```text
//! baton-pages/KEY.kv             a whole page
//! baton-pages/KEY.parts/PART.kv  one rank's part of a page
//! ```
//!
//! The modification time of `KEY.kv` or `KEY.parts` is the page's recency. Files with any other name are left alone.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use baton_hicache::PageKey;
use rustix::fs::{AtFlags, FileType, Timespec, Timestamps, UTIME_OMIT, statat, utimensat};

use super::{Recency, page_name, parse_page_name};
use crate::part::Part;

const FOLDER: &str = "baton-pages";
const OBJECT_SUFFIX: &str = ".kv";
const PARTS_SUFFIX: &str = ".parts";
/// A time further ahead than this comes from a wrong clock. It is not trusted, or its page would be kept for ever.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// The unit of eviction: a whole page's file, or the folder of a page's parts.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Entry {
    key: [u8; 32],
    pub split: bool,
}

impl Entry {
    pub fn of(key: &PageKey, part: &Part) -> Self {
        Self { key: *key.as_bytes(), split: *part != Part::Whole }
    }

    fn parse(name: &str) -> Option<Self> {
        let key = *parse_page_name(name.split_once('.')?.0)?.as_bytes();
        [false, true].map(|split| Self { key, split }).into_iter().find(|entry| entry.name() == name)
    }

    fn name(&self) -> String {
        page_name(&PageKey::from_bytes(self.key)) + if self.split { PARTS_SUFFIX } else { OBJECT_SUFFIX }
    }
}

#[derive(Clone)]
pub(super) struct PageDir {
    pub path: PathBuf,
}

impl PageDir {
    pub fn under(root: &Path) -> Self {
        Self { path: root.join(FOLDER) }
    }

    pub fn entry_path(&self, entry: Entry) -> PathBuf {
        self.path.join(entry.name())
    }

    pub fn object_path(&self, key: &PageKey, part: &Part) -> PathBuf {
        let entry = self.entry_path(Entry::of(key, part));
        if *part == Part::Whole { entry } else { part_path(&entry, part) }
    }

    pub fn list(&self, key: &PageKey) -> io::Result<Vec<Part>> {
        if self.object_path(key, &Part::Whole).try_exists()? {
            return Ok(vec![Part::Whole]);
        }
        parts_in(&self.path.join(page_name(key) + PARTS_SUFFIX))
    }

    pub fn entries(&self) -> io::Result<impl Iterator<Item = io::Result<Entry>> + use<>> {
        let entry = |file: fs::DirEntry| Entry::parse(file.file_name().to_str()?);
        Ok(fs::read_dir(&self.path)?.filter_map(move |file| file.map(entry).transpose()))
    }

    pub fn objects(&self) -> io::Result<Vec<(PageKey, Part)>> {
        let mut objects = Vec::new();
        for entry in self.entries()? {
            let entry = entry?;
            if self.stat(entry)?.is_some() {
                let parts = if entry.split { parts_in(&self.entry_path(entry))? } else { vec![Part::Whole] };
                objects.extend(parts.into_iter().map(|part| (PageKey::from_bytes(entry.key), part)));
            }
        }
        Ok(objects)
    }

    pub fn read(&self, key: &PageKey, part: &Part, max_bytes: usize) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = if_found(File::open(self.object_path(key, part)))? else { return Ok(None) };
        let mut object = Vec::with_capacity(file.metadata()?.len().min(max_bytes as u64) as usize);
        file.take(max_bytes as u64).read_to_end(&mut object)?;
        Ok(Some(object))
    }

    /// An entry's metadata, if it is there and of the kind that its name says.
    pub fn stat(&self, entry: Entry) -> io::Result<Option<fs::Metadata>> {
        let is_ours = |metadata: &fs::Metadata| if entry.split { metadata.is_dir() } else { metadata.is_file() };
        Ok(if_found(fs::symlink_metadata(self.entry_path(entry)))?.filter(is_ours))
    }

    /// Raises the recency of each stored page of `chain` to `used`. A long chain is touched at every turn of a
    /// conversation, so a page takes only two system calls, relative to the open folder.
    pub fn touch(&self, chain: &[PageKey], used: Recency) -> io::Result<()> {
        let Some(folder) = if_found(File::open(&self.path))? else { return Ok(()) };
        for (depth, key) in chain.iter().enumerate() {
            // Nothing reads the parts of a page that is there whole, so they are left to age.
            for entry in [false, true].map(|split| Entry { key: *key.as_bytes(), split }) {
                if touch(&folder, entry, used.at_depth(depth))? {
                    break;
                }
            }
        }
        Ok(())
    }
}

/// Raises an entry's recency. Returns whether the entry is there, and of the kind that its name says.
fn touch(folder: &File, entry: Entry, recency: Recency) -> io::Result<bool> {
    let (name, flags) = (entry.name(), AtFlags::SYMLINK_NOFOLLOW);
    let kind = if entry.split { FileType::Directory } else { FileType::RegularFile };
    let found = if_found(statat(folder, &name, flags).map_err(Into::into))?;
    let Some(found) = found.filter(|found| FileType::from_raw_mode(found.st_mode) == kind) else { return Ok(false) };
    let modified = Timespec { tv_sec: found.st_mtime as _, tv_nsec: found.st_mtime_nsec as _ };
    let modified = Duration::try_from(modified).ok().and_then(|since| SystemTime::UNIX_EPOCH.checked_add(since));
    if modified.is_none_or(|modified| trusted(modified) < recency) {
        let since = recency.0.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let times = Timestamps {
            last_access: Timespec { tv_sec: 0, tv_nsec: UTIME_OMIT },
            last_modification: since.try_into().map_err(io::Error::other)?,
        };
        if_found(utimensat(folder, &name, &times, flags).map_err(Into::into))?;
    }
    Ok(true)
}

pub(super) fn part_path(folder: &Path, part: &Part) -> PathBuf {
    folder.join(format!("{part}{OBJECT_SUFFIX}"))
}

pub(super) fn parts_in(folder: &Path) -> io::Result<Vec<Part>> {
    let mut parts = Vec::new();
    for file in if_found(fs::read_dir(folder))?.into_iter().flatten() {
        let file = file?;
        let part = file.file_name().to_str().and_then(|name| Part::parse(name.strip_suffix(OBJECT_SUFFIX)?));
        parts.extend(part.filter(|part| *part != Part::Whole && file.file_type().is_ok_and(|kind| kind.is_file())));
    }
    Ok(parts)
}

pub(super) fn recency_of(metadata: &fs::Metadata) -> io::Result<Recency> {
    metadata.modified().map(trusted)
}

fn trusted(modified: SystemTime) -> Recency {
    Recency(if modified > SystemTime::now() + CLOCK_SKEW { SystemTime::UNIX_EPOCH } else { modified })
}

/// Creates a folder that only its owner can read, because KV reveals the text that it was made from.
pub(super) fn create_private(folder: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(folder)
}

pub(super) fn if_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
