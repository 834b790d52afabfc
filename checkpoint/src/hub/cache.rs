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
        write_atomically(&self.root.join("refs").join(revision), |path| fs::write(path, commit))
    }

    pub(super) fn snapshot(&self, commit: &str) -> Snapshot {
        let (folder, absent) = (self.root.join("snapshots").join(commit), self.root.join(".no_exist").join(commit));
        Snapshot { commit: commit.to_owned(), folder, absent }
    }

    pub(super) fn blob(&self, name: &str) -> PathBuf {
        self.root.join("blobs").join(name)
    }

    /// Locks a blob for writing. The lock lasts until the file is dropped or the process dies.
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
                progress::print_line(format_args!("Waiting for another process that is downloading {file_name}"));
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

    /// Whether the file is cached, or is marked as absent from this commit.
    pub(super) fn is_cached_or_absent(&self, file: &str) -> bool {
        self.has(file) || self.absent.join(file).exists()
    }

    /// Notes that the commit lacks `file`. The mark only saves a call, so a failure to write it is ignored.
    pub(super) fn mark_absent(&self, file: &str) {
        let _ = write_atomically(&self.absent.join(file), |path| fs::write(path, ""));
    }

    /// Links `file` to its blob. The link is relative, so that the cache can be moved. A file system without links gets
    /// a copy.
    pub(super) fn link(&self, file: &str, etag: &str) -> Result<()> {
        let blob = Path::new(&"../".repeat(file.matches('/').count())).join("../../blobs").join(etag);
        let copy = |path: &Path| fs::copy(path.with_file_name("").join(&blob), path).map(drop);
        write_atomically(&self.folder.join(file), |path| symlink(&blob, path).or_else(|_| copy(path)))?;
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
fn write_atomically(path: &Path, create: impl FnMut(&Path) -> io::Result<()>) -> Result<()> {
    create_parent(path)?;
    let temporary = tempfile::Builder::new().make_in(path.with_file_name(""), create);
    temporary.and_then(|file| Ok(file.persist(path)?)).map_err(CheckpointError::io(path))
}
