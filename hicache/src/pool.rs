//! A pool of page ids: which are free, and a journal of each page's transitions.

use crate::{PageId, PageState, PageStates, PageTransition, PerGroup, Tag};

/// The pages of one pool. `total = free + cached + held`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PageCounts {
    /// All pages but the scratch page.
    pub total: usize,
    /// Pages that hold nothing.
    pub free: usize,
    /// Sealed pages under no lease.
    pub cached: usize,
    /// Pages under any lease.
    pub held: usize,
}

pub(crate) struct PagePool {
    /// The cache groups that use its ids. An id stands for a page in the arena of each.
    groups: PerGroup<u8>,
    pages: usize,
    /// A stack, so that memory which was just used is used again.
    free: Vec<PageId>,
    pub states: PageStates,
    pub transitions: Vec<PageTransition>,
}

impl PagePool {
    /// The ids of its `pages` pages start after the scratch page.
    pub fn new(groups: impl IntoIterator<Item = usize>, pages: usize) -> Self {
        let (groups, free) = (groups.into_iter().map(|group| group as u8), (1..=pages as u32).rev().map(PageId));
        Self {
            groups: groups.collect(),
            pages,
            free: free.collect(),
            states: Default::default(),
            transitions: Vec::new(),
        }
    }

    pub fn total(&self) -> usize {
        self.pages
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    /// The caller counts `cached` and `held` by itself, so this panics if a page has been lost.
    pub fn counts(&self, cached: usize, held: usize) -> PageCounts {
        let counts = PageCounts { total: self.total(), free: self.free(), cached, held };
        assert_eq!(counts.total, counts.free + cached + held, "pages were lost: {counts:?}");
        counts
    }

    pub fn take(&mut self) -> PageId {
        let page = self.free.pop().expect("the caller counted the free pages");
        self.record(page, PageState::Filling);
        page
    }

    pub fn seal(&mut self, page: PageId, tag: Tag) {
        self.record(page, PageState::Sealed(tag));
    }

    pub fn give_back(&mut self, page: PageId) {
        assert!(self.states.get(page).state != PageState::Free, "{page:?} was freed twice");
        self.record(page, PageState::Free);
        self.free.push(page);
    }

    #[inline(always)]
    fn record(&mut self, page: PageId, state: PageState) {
        let entry = self.states.set(page, state);
        self.groups.iter().for_each(|&group| self.transitions.push(PageTransition { group, page, entry }));
    }
}
