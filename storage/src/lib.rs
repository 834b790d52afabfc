//! L3, the third cache tier. It keeps KV pages in a folder, in Redis or in S3. `docs/storage.md` has the format.
//!
//! - A store that is slow, full, damaged or absent is a cache miss. No call waits for it.
//! - Each rank stores its own part of a page. The page is present once its parts cover the model, so ranks need not
//!   coordinate.
//! - Bytes arrive in buffers of this crate, and reach an arena only after their digest and their trailers have passed.
//! - Those buffers are bounded, and no job can take all of them.

mod client;
mod context;
mod counters;
mod error;
mod forget;
mod format;
mod location;
mod part;
mod pending;
mod read;
mod scrub;
mod storage;
mod store;
mod write;

pub use error::StorageError;
pub use location::Location;
pub use read::Counted;
pub use scrub::{Scrubbed, scrub};
pub use storage::{Storage, StorageConfig};
pub use store::DEFAULT_CAPACITY_BYTES;
pub use write::Saved;
