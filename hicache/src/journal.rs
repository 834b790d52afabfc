//! What each page of a pool is, how that changes, and a digest by which a leader and its ranks can compare it all.

use serde::{Deserialize, Serialize};

use crate::{PageId, Tag};

/// Where a page is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum State {
    /// Nobody has it.
    #[default]
    Free,
    /// One table has it.
    Filling,
    /// The tree has it.
    Sealed(Tag),
}

/// What is known of a page.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    /// How many times it has been given out.
    pub generation: u32,
    /// What it is now.
    pub state: State,
}

/// A page, and what it has become.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    /// Its layer group.
    pub group: u8,
    /// In that group's pool.
    pub page: PageId,
    /// Afterwards.
    pub entry: Entry,
}

impl std::fmt::Display for Entry {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.state {
            State::Free => f.write_str("free")?,
            State::Filling => f.write_str("filling")?,
            State::Sealed(tag) => write!(f, "sealed as {:08x}", u128::from_be_bytes(tag.0) >> 96)?,
        }
        write!(f, " in generation {}", self.generation)
    }
}

/// An entry for every page of one pool. It grows as pages are first used.
#[derive(Default)]
pub struct Entries {
    entries: Vec<Entry>,
    digest: u64,
}

impl Entries {
    /// What `page` is.
    pub fn get(&self, page: PageId) -> Entry {
        self.entries.get(page.index()).copied().unwrap_or_default()
    }

    /// Puts `page` in `state`. It begins a generation when it starts to fill.
    #[inline(always)]
    pub fn set(&mut self, page: PageId, state: State) -> Entry {
        let old = self.get(page);
        let new = Entry { generation: old.generation.wrapping_add((state == State::Filling).into()), state };
        if page.index() >= self.entries.len() {
            self.entries.resize(page.index() + 1, Entry::default());
        }
        self.entries[page.index()] = new;
        self.digest = self.digest.wrapping_sub(hash(page, old)).wrapping_add(hash(page, new));
        new
    }

    /// A sum over the pages, so that a move costs the same in a pool of any size.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    /// One digest for several pools, whose order counts.
    pub fn digest_of(digests: impl IntoIterator<Item = u64>) -> u64 {
        digests.into_iter().fold(0, mix)
    }
}

fn hash(page: PageId, Entry { generation, state }: Entry) -> u64 {
    let (kind, tag) = match state {
        State::Free => (1, 0),
        State::Filling => (2, 0),
        State::Sealed(tag) => (3, u128::from_le_bytes(tag.0)),
    };
    [u64::from(page.0) << 32 | u64::from(generation), kind, tag as u64, (tag >> 64) as u64].into_iter().fold(0, mix)
}

/// It guards against bugs and not against attackers, so a multiply-and-shift mixer will do.
fn mix(state: u64, word: u64) -> u64 {
    let round = |x: u64| (x ^ x >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    round(round(state.rotate_left(23) ^ word))
}
