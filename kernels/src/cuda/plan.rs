//! Everything that kernels need to know of a step, as one run of words for one upload. common.cuh has the other side.
//!
//! It starts with the place and count of each section, then one record for each row. Kernels find all that varies from
//! step to step through those, so a graph that holds only the plan's address serves any batch of its bucket.

use baton_batch::{Batch, Chunk, Input};
use baton_hicache::{MAX_GROUPS, PageId};

use super::group::KvGroup;
use crate::Capacity;

/// No page, slot, token or count.
pub(super) const NONE: u32 = u32::MAX;
const SAMPLED: u32 = 1 << 31;
const _: () = assert!(MAX_GROUPS == 4, "common.cuh has its own MAX_GROUPS");
const SECTIONS: usize = 2 + 3 * MAX_GROUPS;
/// Records are read 16 bytes at a time.
const ALIGNMENT_WORDS: usize = 4;

/// A list of records. Attention's sections are for one cache group.
#[derive(Clone, Copy)]
pub(super) enum Section {
    Logits,
    TrailerWrites,
    NarrowTiles(usize),
    WideTiles(usize),
    SplitTokens(usize),
    /// For a group of latents or of an indexer's keys, which has no tiles: the place of each row's page table.
    PageTables(usize),
    /// For a group that holds a recurrent state, and so has none of attention's sections.
    RecurrentChunks(usize),
}

impl Section {
    pub fn index(self) -> u32 {
        (match self {
            Self::Logits => 0,
            Self::TrailerWrites => 1,
            Self::NarrowTiles(group) | Self::PageTables(group) | Self::RecurrentChunks(group) => 2 + 3 * group,
            Self::WideTiles(group) => 3 + 3 * group,
            Self::SplitTokens(group) => 4 + 3 * group,
        }) as u32
    }
}

#[derive(Default)]
pub(super) struct Plan {
    words: Vec<u32>,
    /// Chunk `i` has the rows from `qo_indptr[i]` to `qo_indptr[i + 1]`. A padded step's dummy chunk is last.
    pub qo_indptr: Vec<u32>,
}

impl Plan {
    /// Starts afresh with the rows of `batch`, and pads them to `rows` with one dummy chunk on the scratch page.
    pub fn start(&mut self, batch: &Batch, rows: usize, groups: &[KvGroup]) {
        self.words.clear();
        self.words.resize(2 * SECTIONS, 0);
        self.qo_indptr.clear();
        self.qo_indptr.push(0);
        let mut filled = 0;
        for chunk in &batch.chunks {
            self.add_rows(chunk, groups);
            filled += chunk.rows();
            self.qo_indptr.push(filled as u32);
        }
        if filled < rows {
            self.words.extend((0..(rows - filled) as u32).flat_map(|position| row_on_scratch(0, position)));
            self.qo_indptr.push(rows as u32);
        }
    }

    fn add_rows(&mut self, chunk: &Chunk, groups: &[KvGroup]) {
        let tokens = match &chunk.input {
            Input::Known(tokens) | Input::Speculative { tokens, .. } => tokens.as_slice(),
            Input::SampledBy { index } => &[SAMPLED | index],
        };
        for (position, &token) in (chunk.start..).zip(tokens) {
            let mut row = row_on_scratch(token, position);
            for ((page, group), table) in row[2..].iter_mut().zip(groups).zip(chunk.pages.iter()) {
                *page = table[position as usize / group.layout.page_tokens].0;
            }
            self.words.extend(row);
        }
    }

    /// Adds words that a record will point to, and returns their place.
    pub fn append(&mut self, words: impl IntoIterator<Item = u32>) -> u32 {
        let at = self.words.len().next_multiple_of(ALIGNMENT_WORDS);
        self.words.resize(at, 0);
        self.words.extend(words);
        at as u32
    }

    pub fn set<const WORDS: usize>(&mut self, section: Section, records: &[[u32; WORDS]]) {
        let at = self.append(records.as_flattened().iter().copied());
        self.words[2 * section.index() as usize..][..2].copy_from_slice(&[at, records.len() as u32]);
    }

    pub fn count(&self, section: Section) -> usize {
        self.words[2 * section.index() as usize + 1] as usize
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: any word is four bytes.
        unsafe { std::slice::from_raw_parts(self.words.as_ptr().cast(), size_of_val(self.words.as_slice())) }
    }

    /// Bytes that hold the plan of any usual step, apart from attention's records. A larger one makes its buffers grow.
    /// They are the same on every rank.
    pub fn usual_bytes(capacity: Capacity, groups: &[KvGroup]) -> usize {
        const MOST: usize = 16 << 20;
        let table = |group: &KvGroup| capacity.max_context.div_ceil(group.layout.page_tokens);
        let tables = 4 * capacity.max_chunks * groups.iter().map(table).sum::<usize>();
        (256 * capacity.max_rows + 16_384 * capacity.max_chunks + 2 * tables).min(MOST)
    }
}

/// `Row` in common.cuh, with the scratch page in every group.
fn row_on_scratch(token: u32, position: u32) -> [u32; 2 + MAX_GROUPS] {
    let mut row = [PageId::SCRATCH.0; _];
    (row[0], row[1]) = (token, position);
    row
}
