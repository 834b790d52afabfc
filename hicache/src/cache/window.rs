//! The pages of the layers that attend to a sliding window.
//!
//! A table holds only those that it is told to [`cover`](Cache::cover). A sealed one belongs to its node, but is pinned
//! and evicted by itself. A node without one is a tombstone: it still leads to its descendants.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use super::{Cache, Lease, PageCounts};
use crate::pool::Pool;
use crate::tree::NodeId;
use crate::{PageId, PageKey, WINDOW};

/// The window group of one tier.
#[derive(Clone, Copy, Debug)]
pub struct WindowSize {
    /// In its pool, without the scratch page.
    pub pages: usize,
    /// How many pages before its own a token may see.
    pub span: usize,
}

/// A node's window page.
struct Kept {
    page: PageId,
    pins: u32,
    /// Whether a sequence has started or ended just after it. Pages that were only passed through go first.
    valued: bool,
    /// The logical time of its last use.
    used: u64,
}

pub(super) struct Window {
    pub pool: Pool,
    span: usize,
    kept: HashMap<NodeId, Kept>,
    /// The unpinned ones, first to go first.
    victims: BTreeSet<(bool, u64, NodeId)>,
    private_pages: usize,
    clock: u64,
}

impl Window {
    pub fn new(WindowSize { pages, span }: WindowSize) -> Self {
        let pool = Pool::new(WINDOW, pages);
        Self { pool, span, kept: HashMap::new(), victims: BTreeSet::new(), private_pages: 0, clock: 0 }
    }

    pub fn page_of(&self, node: NodeId) -> Option<PageId> {
        self.kept.get(&node).map(|kept| kept.page)
    }

    /// Makes a tombstone of a node whose page is unpinned.
    pub fn evict(&mut self, node: NodeId) {
        if let Some(Kept { page, valued, used, .. }) = self.kept.remove(&node) {
            assert!(self.victims.remove(&(valued, used, node)), "a window page was evicted under a lease");
            self.pool.give_back(page);
        }
    }

    fn room(&self) -> usize {
        self.pool.free() + self.victims.len()
    }

    fn take(&mut self) -> PageId {
        if self.pool.free() == 0 {
            self.evict(self.victims.first().expect("the room was counted").2);
        }
        self.private_pages += 1;
        self.pool.take()
    }

    /// Changes a node's page, if it has one, and keeps its place among the victims true. `change` is given the time.
    fn update(&mut self, node: NodeId, change: impl FnOnce(&mut Kept, u64)) -> Option<PageId> {
        let kept = self.kept.get_mut(&node)?;
        self.victims.remove(&(kept.valued, kept.used, node));
        self.clock += 1;
        change(kept, self.clock);
        self.victims.extend((kept.pins == 0).then_some((kept.valued, kept.used, node)));
        Some(kept.page)
    }
}

impl Cache {
    /// The first page whose window page is needed to go on from the end of `pages` pages.
    pub fn window_from(&self, pages: usize) -> usize {
        pages.saturating_sub(self.window.as_ref().map_or(0, |window| window.span))
    }

    /// How many of `keys`, from the first, are cached, if those from `window_from` on must have their window pages.
    pub fn reach(&self, keys: &[PageKey], window_from: usize) -> usize {
        let path = self.tree.path(keys).enumerate();
        path.take_while(|&(index, node)| index < window_from || self.has_window(node)).count()
    }

    /// The longest prefix of `keys` that a sequence can go on from: all its pages are cached, and its last window too.
    pub fn hit(&self, keys: &[PageKey]) -> usize {
        let mut path: Vec<NodeId> = self.tree.path(keys).collect();
        while let Some(hole) = (self.window_from(path.len())..path.len()).find(|&index| !self.has_window(path[index])) {
            path.truncate(hole);
        }
        path.len()
    }

    fn has_window(&self, node: NodeId) -> bool {
        self.window.as_ref().is_none_or(|window| window.kept.contains_key(&node))
    }

    /// Window pages that can be had, by evicting if need be. With no window group there is no limit.
    pub fn window_room(&self) -> usize {
        self.window.as_ref().map_or(usize::MAX, Window::room)
    }

    /// Has the table hold the window pages of `range`: those that its sealed pages have, and new ones for the rest. It
    /// takes all of the new ones or none.
    #[must_use]
    pub fn cover(&mut self, lease: &Lease, range: Range<usize>) -> bool {
        let (Some(window), table) = (&mut self.window, &mut self.tables[lease.0]) else { return true };
        table.window_start = table.window_start.min(range.start);
        let (pages, mut missing) = (&mut Arc::make_mut(&mut table.pages)[WINDOW], Vec::new());
        for index in range {
            match table.sealed.get(index) {
                _ if pages[index].is_real() => {}
                Some(&node) => pages[index] = window.update(node, |kept, _| kept.pins += 1).unwrap_or(PageId::SCRATCH),
                None => missing.push(index),
            }
        }
        let fits = missing.len() <= window.room();
        missing.into_iter().filter(|_| fits).for_each(|index| pages[index] = window.take());
        fits
    }

    /// Whether the table holds the window page `index`.
    pub fn covers(&self, lease: &Lease, index: usize) -> bool {
        self.tables[lease.0].pages.get(WINDOW).is_some_and(|pages| pages[index].is_real())
    }

    /// Lets go of the window pages that a table no longer needs once `pages` of its pages are computed. Those that a
    /// sequence would need to go on from one of `landmarks`, or from the page before it, stay cached for longer.
    #[inline]
    pub fn slide(&mut self, lease: &Lease, pages: usize, landmarks: &[usize]) {
        if self.window.is_none() {
            return;
        }
        let (end, span) = (self.window_from(pages).min(self.sealed(lease)), pages - self.window_from(pages));
        self.let_go(lease, end, |index| landmarks.iter().any(|&mark| index < mark && mark <= index + span + 1));
    }

    pub(super) fn release_window(&mut self, lease: &Lease) {
        self.let_go(lease, self.len(lease), |_| true);
    }

    fn let_go(&mut self, lease: &Lease, end: usize, is_valued: impl Fn(usize) -> bool) {
        let (Some(window), table) = (&mut self.window, &mut self.tables[lease.0]) else { return };
        for index in table.window_start..end {
            let page = std::mem::replace(&mut table.group_mut(WINDOW)[index], PageId::SCRATCH);
            if !page.is_real() {
                continue;
            }
            let node = table.sealed.get(index).copied();
            if node.and_then(|node| window.page_of(node)) != Some(page) {
                window.private_pages -= 1;
                window.pool.give_back(page);
            }
            let Some(node) = node else { continue };
            window.update(node, |kept, now| {
                kept.pins -= u32::from(kept.page == page);
                if table.is_use {
                    (kept.valued, kept.used) = (kept.valued || is_valued(index), now);
                }
            });
        }
        table.window_start = table.window_start.max(end);
    }

    /// Gives the node of a page that has just been sealed the table's window page, unless it has one.
    pub(super) fn seal_window(&mut self, lease: &Lease, index: usize) {
        let (Some(window), table) = (&mut self.window, &self.tables[lease.0]) else { return };
        let (node, page) = (table.sealed[index], table.pages[WINDOW][index]);
        if page.is_real() && !window.kept.contains_key(&node) {
            window.kept.insert(node, Kept { page, pins: 1, valued: false, used: 0 });
            window.private_pages -= 1;
            window.pool.seal(page, self.tree[node].key.tag());
        }
    }

    pub(super) fn touch_window(&mut self, path: &[NodeId]) {
        let last = &path[self.window_from(path.len())..];
        let Some(window) = &mut self.window else { return };
        for &node in last {
            window.update(node, |kept, now| (kept.valued, kept.used) = (true, now));
        }
    }

    /// Counts the window pages, and panics if one has been lost.
    pub fn window_counts(&self) -> PageCounts {
        self.window.as_ref().map_or_else(PageCounts::default, |window| {
            let cached = window.victims.len();
            PageCounts::of(&window.pool, cached, window.kept.len() - cached + window.private_pages)
        })
    }
}
