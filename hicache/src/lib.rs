//! Names, places and keeps KV pages.
//!
//! - A page is `Free`, then `Filling` (one writer), then `Sealed` (immutable and shared). Only sealed pages can be found.
//! - A [`PageKey`] covers the weights, the numerics, the namespace and every token up to the page's end.
//! - Whatever uses a page holds a [`Lease`] of its own, and a page is reused only when none remains.
//! - A model's cache is a list of groups, each with a [`Retention`]. Only [`CacheGroups`] knows what a retention means.
//! - Every tile of a page ends in a [`trailer`] that says what it is, and is checked wherever it arrives.

mod binding;
mod cache;
mod change;
mod counts;
mod event_id;
mod group;
pub mod huge_pages;
mod independent;
mod journal;
mod key;
mod layout;
mod memory;
mod node_id;
mod pool;
mod retention;
mod search;
mod shares;
mod table;
pub mod trailer;
mod tree;
mod victims;

pub use binding::Binding;
pub use cache::{PrefixCache, Sweep};
pub use change::{Change, SealedPages, Tier};
pub use counts::GroupCounts;
pub use event_id::{EventChain, EventForm, EventId};
pub use group::{Block, MAX_GROUPS, PageId, PerGroup, TREE_GROUP};
pub use journal::{PageEntry, PageState, PageStates, PageTransition};
pub use key::{KeyChain, KeyRoot, PageKey, Tag};
pub use layout::{Layout, Run, Span};
pub use memory::{Exposure, GpuPlace, HostArena, KvMemory, PeerArena, Pull, SharedArena, Sink, Source};
pub use pool::PageCounts;
pub use retention::{CacheGroups, CacheSpec, Retention};
pub use search::{HitSearch, Question};
pub use shares::{ACTIVE_PERIOD, Owner, Shares, Standing, TenantId};
pub use table::Lease;
pub use tree::EvictionPolicy;
