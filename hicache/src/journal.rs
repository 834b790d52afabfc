//! The state of each page of a pool, its transitions, and a digest by which a leader and its ranks compare their states.

use serde::{Deserialize, Serialize};

use crate::{PageId, Tag};

/// Where a page is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PageState {
    /// The page is unallocated.
    #[default]
    Free,
    /// The page is private to one table.
    Filling,
    /// The page is in the prefix tree, and immutable.
    Sealed(Tag),
}

/// A page's state and generation.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageEntry {
    /// How many times the page has been allocated.
    pub generation: u32,
    /// Its current state.
    pub state: PageState,
}

/// One allocation, seal or release of a page.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageTransition {
    /// The page's cache group.
    pub group: u8,
    /// The page, in that group's pool.
    pub page: PageId,
    /// The page's new entry.
    pub entry: PageEntry,
}

impl std::fmt::Display for PageEntry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.state {
            PageState::Free => f.write_str("free")?,
            PageState::Filling => f.write_str("filling")?,
            PageState::Sealed(tag) => write!(f, "sealed as {:08x}", u128::from_be_bytes(tag.0) >> 96)?,
        }
        write!(f, " in generation {}", self.generation)
    }
}

/// An entry for every page of one pool. It grows as pages are first used.
#[derive(Default)]
pub struct PageStates {
    entries: Vec<PageEntry>,
    digest: u64,
}

impl PageStates {
    /// The entry of `page`.
    pub fn get(&self, page: PageId) -> PageEntry {
        self.entries.get(page.index()).copied().unwrap_or_default()
    }

    /// Puts `page` in `state`. It begins a generation when it starts to fill.
    #[inline(always)]
    pub fn set(&mut self, page: PageId, state: PageState) -> PageEntry {
        let old = self.get(page);
        let new = PageEntry { generation: old.generation.wrapping_add((state == PageState::Filling).into()), state };
        if page.index() >= self.entries.len() {
            self.entries.resize(page.index() + 1, PageEntry::default());
        }
        self.entries[page.index()] = new;
        self.digest = self.digest.wrapping_sub(hash(page, old)).wrapping_add(hash(page, new));
        new
    }

    /// A sum over the pages, so that a transition costs the same in a pool of any size.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    /// One digest for several pools, whose order counts.
    pub fn digest_of(digests: impl IntoIterator<Item = u64>) -> u64 {
        digests.into_iter().fold(0, mix)
    }
}

fn hash(page: PageId, PageEntry { generation, state }: PageEntry) -> u64 {
    let (kind, tag) = match state {
        PageState::Free => (1, 0),
        PageState::Filling => (2, 0),
        PageState::Sealed(tag) => (3, u128::from_le_bytes(tag.0)),
    };
    [u64::from(page.0) << 32 | u64::from(generation), kind, tag as u64, (tag >> 64) as u64].into_iter().fold(0, mix)
}

/// It guards against bugs and not against attackers, so a multiply-and-shift mixer will do.
fn mix(state: u64, word: u64) -> u64 {
    let round = |x: u64| (x ^ x >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    round(round(state.rotate_left(23) ^ word))
}
