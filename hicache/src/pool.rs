//! The free pages of every layer group.

use crate::{PageId, PerGroup};

/// The pages that hold the same tokens, one in each layer group.
pub type Block = PerGroup<PageId>;

/// One group's pages.
struct Pool {
    /// A stack, so that memory which was just used is used again.
    free: Vec<PageId>,
    in_use: Vec<bool>,
}

pub(crate) struct Pools(PerGroup<Pool>);

impl Pools {
    /// `pages` counts each group's usable pages. Their ids start after the scratch page.
    pub fn new(pages: &[usize]) -> Self {
        let pool = |&pages: &usize| Pool {
            free: (1..=pages as u32).rev().map(PageId).collect(),
            in_use: vec![false; pages + 1],
        };
        Self(pages.iter().map(pool).collect())
    }

    pub fn groups(&self) -> usize {
        self.0.len()
    }

    pub fn total_pages(&self) -> usize {
        self.0.iter().map(|pool| pool.in_use.len() - 1).sum()
    }

    pub fn free_pages(&self) -> usize {
        self.0.iter().map(|pool| pool.free.len()).sum()
    }

    pub fn free_blocks(&self) -> usize {
        self.0.iter().map(|pool| pool.free.len()).min().unwrap_or(0)
    }

    pub fn take(&mut self) -> Block {
        let take = |pool: &mut Pool| {
            let page = pool.free.pop().expect("the caller counted the free pages");
            pool.in_use[page.index()] = true;
            page
        };
        self.0.iter_mut().map(take).collect()
    }

    pub fn give_back(&mut self, block: Block) {
        for (pool, page) in self.0.iter_mut().zip(block) {
            assert!(std::mem::take(&mut pool.in_use[page.index()]), "{page:?} was freed twice");
            pool.free.push(page);
        }
    }
}
