//! The pages of one layer group: which are free, and a journal of what becomes of each.

use crate::{Entries, Move, PageId, State, Tag};

pub(crate) struct Pool {
    group: u8,
    pages: usize,
    /// A stack, so that memory which was just used is used again.
    free: Vec<PageId>,
    pub entries: Entries,
    pub moves: Vec<Move>,
}

impl Pool {
    /// The ids of its `pages` pages start after the scratch page.
    pub fn new(group: usize, pages: usize) -> Self {
        let free = (1..=pages as u32).rev().map(PageId).collect();
        Self { group: group as u8, pages, free, entries: Entries::default(), moves: Vec::new() }
    }

    pub fn total(&self) -> usize {
        self.pages
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn take(&mut self) -> PageId {
        let page = self.free.pop().expect("the caller counted the free pages");
        self.record(page, State::Filling);
        page
    }

    pub fn seal(&mut self, page: PageId, tag: Tag) {
        self.record(page, State::Sealed(tag));
    }

    pub fn give_back(&mut self, page: PageId) {
        assert!(self.entries.get(page).state != State::Free, "{page:?} was freed twice");
        self.record(page, State::Free);
        self.free.push(page);
    }

    #[inline(always)]
    fn record(&mut self, page: PageId, state: State) {
        self.moves.push(Move { group: self.group, page, entry: self.entries.set(page, state) });
    }
}
