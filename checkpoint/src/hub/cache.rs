//! The layout of the Hugging Face cache.
//!
//! ```text
//! .locks/models--OWNER--NAME/ETAG.lock
//! models--OWNER--NAME/blobs/ETAG               a file's bytes
//!                     refs/REVISION            a commit id
//!                     snapshots/COMMIT/FILE    a link to a blob
//!                     .no_exist/COMMIT/FILE    the commit is known to lack this file
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::progress;
use crate::error::{CheckpointError, Result};

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub(super) fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

/// One repository's part of the cache.
pub(super) struct RepoCache {
    root: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub(super) fn new(cache: &Path, repo: &str) -> RepoCache {
        let name = format!("models--{}", repo.replace('/', "--"));
        RepoCache { root: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    /// The snapshot that `revision` meant when it was last fetched.
    pub(super) fn resolve(&self, revision: &str) -> Option<Snapshot> {
        let saved = fs::read_to_string(self.root.join("refs").join(revision));
        let commit = saved.as_deref().unwrap_or(revision).trim();
        is_commit(commit).then(|| self.snapshot(commit))
    }

    pub(super) fn set_ref(&self, revision: &str, commit: &str) -> Result<()> {
        if revision == commit {
            return Ok(());
        }
        replace(&self.root.join("refs").join(revision), |path| fs::write(path, commit))
    }

    pub(super) fn snapshot(&self, commit: &str) -> Snapshot {
        let (folder, absent) = (self.root.join("snapshots").join(commit), self.root.join(".no_exist").join(commit));
        Snapshot { commit: commit.to_owned(), folder, absent }
    }

    pub(super) fn blob(&self, name: &str) -> PathBuf {
        self.root.join("blobs").join(name)
    }

    /// The right to write a blob, until the file is dropped or the process dies.
    pub(super) async fn lock(&self, etag: &str, file_name: &str) -> Result<File> {
        let path = self.locks.join(format!("{etag}.lock"));
        create_parent(&path)?;
        let file = File::options().create(true).append(true).open(&path).map_err(CheckpointError::io(&path))?;
        // Polled, because a thread that is blocked on the lock could not be cancelled.
        let mut polls = 0_u64;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(file),
                Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(50)).await,
                Err(TryLockError::Error(error)) => return Err(CheckpointError::io(&path)(error)),
            }
            polls += 1;
            if polls == 20 {
                progress::say(format_args!("Waiting for another process that is downloading {file_name}"));
            }
        }
    }
}

/// What the cache knows of one commit.
pub(super) struct Snapshot {
    pub(super) commit: String,
    pub(super) folder: PathBuf,
    absent: PathBuf,
}

impl Snapshot {
    pub(super) fn has(&self, file: &str) -> bool {
        self.folder.join(file).is_file()
    }

    /// Whether the hub has nothing more to say about this file.
    pub(super) fn is_settled(&self, file: &str) -> bool {
        self.has(file) || self.absent.join(file).exists()
    }

    /// The mark only saves a call, so a cache that cannot be written to does without it.
    pub(super) fn mark_absent(&self, file: &str) {
        let _ = replace(&self.absent.join(file), |path| fs::write(path, ""));
    }

    /// The link is relative, so that the cache can be moved. A file system without links gets a copy.
    pub(super) fn link(&self, file: &str, etag: &str) -> Result<()> {
        let blob = Path::new("../../blobs").join(etag);
        let copy = |path: &Path| fs::copy(self.folder.join(&blob), path).map(drop);
        replace(&self.folder.join(file), |path| symlink(&blob, path).or_else(|_| copy(path)))?;
        // Other tools would believe a wrong mark before the file.
        let _ = fs::remove_file(self.absent.join(file));
        Ok(())
    }
}

pub(super) fn create_parent(path: &Path) -> Result<()> {
    let parent = path.parent().expect("cache paths have a folder");
    fs::create_dir_all(parent).map_err(CheckpointError::io(parent))
}

/// Creates a file beside `path` and renames it, so that a reader sees all of it or none.
fn replace(path: &Path, create: impl FnOnce(&Path) -> io::Result<()>) -> Result<()> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    create_parent(path)?;
    // Containers that share a cache have the same process ids, hence the time.
    let nanos = std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
    let name = format!(".{}-{nanos}-{}.tmp", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
    let temporary = path.with_file_name(name);
    create(&temporary).and_then(|()| fs::rename(&temporary, path)).map_err(CheckpointError::io(path))
}
