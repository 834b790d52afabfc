//! Keeps packed weights in files that a host's workers map, so that the host has one copy and a restart packs nothing.
//! What the bytes mean is the back end's business.
//!
//! - Of the workers that want the same file, one writes it and the others wait. It gets its name only once it is whole.
//! - Every byte is checked before it is used, and a file that fails is written again.
//! - [`Weights`] never change, whatever is done to their file.
//! - The folder stays within its limit. Files that nobody uses go, least recently used first.

mod checksum;
mod folder;
mod weights;
mod writer;

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use self::folder::Folder;
pub use self::weights::Weights;
pub use self::writer::Writer;

/// A worker that shows no progress for this long is taken for frozen, and is not waited for.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A folder of packed weights. Any number of processes may use it at once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WeightCache {
    /// It is created when it is first used.
    pub folder: PathBuf,
    /// The most bytes that this user's files there may take.
    pub limit: u64,
    /// Where the file system has no huge pages, weights up to this size are copied to private memory, which is faster.
    pub spare_memory: u64,
}

/// Names a file by all that decides its bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(blake3::Hash);

impl Key {
    /// The key of these `facts`. Each user has other keys, so that two can share a folder.
    pub fn of(facts: &[&str]) -> Self {
        let mut hasher = blake3::Hasher::new_derive_key("baton weight cache 1");
        hasher.update(&own_user().to_le_bytes());
        facts.iter().for_each(|fact| _ = hasher.update(blake3::hash(fact.as_bytes()).as_bytes()));
        Self(hasher.finalize())
    }
}

/// What the cache has for a key.
pub enum Entry {
    /// The weights, checked.
    Occupied(Weights),
    /// Nothing yet. Other workers wait until the writer is finished or dropped.
    Vacant(Writer),
}

impl WeightCache {
    /// Looks `key` up, and waits if another worker is writing it. A vacant entry has room for about `bytes`. After an
    /// error the caller must do without the cache.
    pub fn entry(&self, key: Key, bytes: u64) -> io::Result<Entry> {
        let (mut has_waited, mut found_damage) = (false, false);
        loop {
            let folder = Folder::lock(self)?;
            if let Some(file) = folder.open(key)? {
                drop(folder);
                match Weights::load(&file, key, self.spare_memory) {
                    Ok(weights) => return Ok(Entry::Occupied(weights)),
                    Err(error) if std::mem::replace(&mut found_damage, true) => return Err(error),
                    Err(error) => tracing::warn!("packing the weights again, because {:?}: {error}", self.path(key)),
                }
                Folder::lock(self)?.discard(key, &file)?;
            } else if folder.is_being_written(key)? {
                drop(folder);
                if !std::mem::replace(&mut has_waited, true) {
                    tracing::info!("waiting for another worker to pack the weights");
                }
                std::thread::sleep(POLL_INTERVAL);
            } else {
                return Ok(Entry::Vacant(Writer::new(self.clone(), key, folder.create(key, bytes)?)));
            }
        }
    }

    /// Removes the file of `key`, unless a worker has it mapped.
    pub fn evict(&self, key: Key) -> io::Result<()> {
        Folder::lock(self)?.remove_if_idle(key)
    }

    /// The file that has, or would have, the weights of `key`.
    pub fn path(&self, key: Key) -> PathBuf {
        self.folder.join(format!("{}.{}", key.0, folder::WHOLE))
    }

    /// The bytes of this user's files in the folder.
    pub fn used_bytes(&self) -> io::Result<u64> {
        Ok(folder::list(&self.folder)?.iter().map(|(_, metadata)| metadata.len()).sum())
    }
}

fn own_user() -> u32 {
    // SAFETY: it takes no pointers.
    unsafe { libc::geteuid() }
}
