//! Why a store cannot be opened or scrubbed.

use std::io;
use std::path::PathBuf;

/// A setting that can never work, or a scrub that could not finish.
#[derive(Debug, thiserror::Error)]
pub enum StorageError {
    /// The location is malformed, for this reason.
    #[error("the storage location is not valid: {0}")]
    Location(&'static str),
    /// The path can never be a folder.
    #[error("{0:?} cannot be a storage folder: {1}")]
    Folder(PathBuf, io::Error),
    /// The cap holds no page.
    #[error("a storage folder of {capacity_bytes} bytes holds no page; it needs at least {needed_bytes}")]
    #[allow(missing_docs, reason = "the message explains both")]
    Capacity { capacity_bytes: u64, needed_bytes: u64 },
    /// The store's client refused its settings.
    #[error("the storage settings are not valid: {0}")]
    Settings(String),
    /// The rank's layout is not cut from the model's.
    #[error("this rank's KV cannot be stored: it is not consecutive layers and heads of the model")]
    Split,
    /// A scrub could not get through the store.
    #[error("the storage cannot be scrubbed: {0}")]
    Scrub(io::Error),
    /// The runtime's threads could not be started.
    #[error("the storage tier's threads cannot start: {0}")]
    Threads(io::Error),
}
