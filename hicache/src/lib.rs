//! Names, places and keeps KV pages.
//!
//! - A page is `Free`, then `Filling` (one writer), then `Sealed` (immutable and shared). Only sealed pages can be found.
//! - A [`PageKey`] covers the weights, the numerics, the namespace and every token up to the page's end.
//! - Whatever uses a page holds a [`Lease`] of its own, and a page is reused only when none remains.
//! - Every tile of a page ends in a [`trailer`] that says what it is, and is checked wherever it arrives.

mod binding;
mod cache;
mod change;
mod event_id;
mod group;
mod journal;
mod key;
mod layout;
mod memory;
mod pool;
mod spec;
pub mod trailer;
mod tree;

pub use binding::Binding;
pub use cache::{Cache, Lease, PageCounts, Sweep, WindowSize};
pub use change::{Change, Pages, Tier};
pub use event_id::{EventChain, EventForm, EventId};
pub use group::{Block, FULL, MAX_GROUPS, PageId, PerGroup, WINDOW};
pub use journal::{Entries, Entry, Move, State};
pub use key::{KeyChain, KeyRoot, PageKey, Tag};
pub use layout::{Layout, Run};
pub use memory::{Exposure, GpuPlace, HostArena, KvMemory, PeerArena, Pull, SharedArena, Sink, Source, Span};
pub use spec::{CacheSpec, Retention};
pub use tree::Eviction;
