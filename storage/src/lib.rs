//! The third cache tier: keeps KV pages in a folder, in Redis or in S3. `docs/storage.md` has the format.
//!
//! - A store that is slow, full, damaged or absent is a miss. No call waits for it.
//! - Each rank stores its own part of a page. The page is present once the parts cover the model, so ranks need not talk.
//! - Bytes arrive in buffers of this crate, and reach an arena only after their digest and their trailers have passed.
//! - Those buffers are bounded, and no job can take all of them.

mod counters;
mod forget;
mod format;
mod link;
mod location;
mod part;
mod pending;
mod read;
mod scrub;
mod storage;
mod store;
mod write;

pub use location::Location;
pub use scrub::{Scrubbed, scrub};
pub use storage::{Counted, DEFAULT_CAPACITY_BYTES, Saved, Storage, StorageConfig, StorageError};
