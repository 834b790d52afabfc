//! What each [`Retention`] means. Every rule that tells one retention from another is in this file.
//!
//! A *boundary* is a number of whole pages from a sequence's start. To *resume* at one is to compute the tokens after it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Layout, MAX_GROUPS, PageCounts, PageId, PageKey, PerGroup, TREE_GROUP};

/// The default size of a window group's pool, as a share of the first group's.
const WINDOW_POOL_SHARE: f64 = 0.8;

/// One cache group: layers that keep the same tokens, in an arena and a page table of their own.
///
/// A model's first group has [`Retention::Full`], even if no layer is in it, because the prefix tree is made of its pages.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheSpec {
    /// The layers, heads and bytes of a page. Every group has the same number of tokens in a page.
    pub layout: Layout,
    /// Which of a sequence's pages are still needed.
    pub retention: Retention,
}

impl CacheSpec {
    /// Each group's pages for one page of the first group. `window_ratio` is `--swa-full-tokens-ratio`.
    pub fn pool_shares(specs: &[Self], window_ratio: Option<f64>) -> PerGroup<f64> {
        let has_full_layer =
            specs.iter().any(|spec| spec.retention == Retention::Full && !spec.layout.layers.is_empty());
        let share = |spec: &Self| match spec.retention {
            Retention::Full => 1.0,
            Retention::Window(_) => window_ratio.unwrap_or(if has_full_layer { WINDOW_POOL_SHARE } else { 1.0 }),
        };
        specs.iter().map(share).collect()
    }
}

/// Which earlier tokens a group's layers read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Retention {
    /// The whole context.
    Full,
    /// The last so many tokens, the current one included.
    Window(usize),
}

impl Retention {
    /// The most tokens that one token attends to, itself included. Attention kernels mask the rest.
    pub fn visible_tokens(self) -> usize {
        match self {
            Self::Full => usize::MAX,
            Self::Window(tokens) => tokens,
        }
    }

    fn is_independent(self) -> bool {
        match self {
            Self::Full => false,
            Self::Window(_) => true,
        }
    }
}

/// A model's list of cache groups, and the rules that follow from their retentions. A group is named by its index.
///
/// A group that keeps every page goes with the prefix tree: it has the tree's page ids, so its pages are allocated,
/// sealed and evicted with the tree's. Any other group is *independent*. It has a pool of its own, a page table holds only
/// some of its pages, and a cached prefix may have gaps in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheGroups {
    page_tokens: usize,
    retentions: PerGroup<Retention>,
    has_independent: bool,
}

impl CacheGroups {
    /// Panics unless there are 1 to [`MAX_GROUPS`] retentions, and the first is [`Retention::Full`].
    pub fn new(page_tokens: usize, retentions: impl IntoIterator<Item = Retention>) -> Self {
        let retentions: PerGroup<Retention> = retentions.into_iter().collect();
        assert_eq!(retentions.get(TREE_GROUP), Some(&Retention::Full), "the first cache group must keep every page");
        Self { page_tokens, has_independent: retentions.iter().any(|it| it.is_independent()), retentions }
    }

    /// The groups that `specs` describe.
    pub fn of(specs: &[CacheSpec]) -> Self {
        let page_tokens = specs[TREE_GROUP].layout.page_tokens;
        assert!(specs.iter().all(|spec| spec.layout.page_tokens == page_tokens), "cache groups differ in page size");
        Self::new(page_tokens, specs.iter().map(|spec| spec.retention))
    }

    /// Tokens in a page, in every group.
    #[inline]
    pub fn page_tokens(&self) -> usize {
        self.page_tokens
    }

    /// Each group's retention.
    pub fn retentions(&self) -> &[Retention] {
        &self.retentions
    }

    /// The index of every group.
    pub fn all(&self) -> Range<usize> {
        0..self.retentions.len()
    }

    /// Whether `group` has a pool of its own, and keeps only some of a sequence's pages.
    #[inline]
    pub fn is_independent(&self, group: usize) -> bool {
        self.retentions[group].is_independent()
    }

    /// The index of every independent group.
    pub fn independent(&self) -> impl Iterator<Item = usize> + '_ {
        self.all().filter(|&group| self.is_independent(group))
    }

    /// Whether any group is independent. If none is, every prefix of a hit is a hit too.
    #[inline]
    pub fn has_independent(&self) -> bool {
        self.has_independent
    }

    /// The pages of `group` that a sequence needs to resume at `boundary`. It can release those before them.
    pub fn needed(&self, group: usize, boundary: usize) -> Range<usize> {
        match self.retentions[group] {
            Retention::Full => 0..boundary,
            Retention::Window(tokens) => boundary.saturating_sub(self.window_pages(tokens))..boundary,
        }
    }

    /// `pages`, less those before the ones that are [`needed`](Self::needed) at `boundary`.
    pub fn needed_among(&self, group: usize, boundary: usize, pages: Range<usize>) -> Range<usize> {
        self.needed(group, boundary).start.max(pages.start).min(pages.end)..pages.end
    }

    /// Whether a page that is being released should stay cached for longer, because a later prompt is likely to resume at
    /// `landmark`. A prompt that ends there resumes a page earlier, since its last token is always computed.
    pub(crate) fn serves_landmark(&self, group: usize, page: usize, landmark: usize) -> bool {
        (self.needed(group, landmark.saturating_sub(1)).start..landmark).contains(&page)
    }

    /// The most pages of `group` that a sequence of `len` pages holds at once, if a step computes up to `chunk_tokens`.
    pub fn peak_pages(&self, group: usize, len: usize, chunk_tokens: usize) -> usize {
        match self.retentions[group] {
            Retention::Full => len,
            // A chunk with the window before it, and the last window of a prompt that has been offered to a peer.
            Retention::Window(tokens) => {
                len.min(2 * (self.window_pages(tokens) + 1) + chunk_tokens.div_ceil(self.page_tokens))
            }
        }
    }

    /// The most pages that a sequence should compute between two checks. It can release none until they are checked.
    pub fn max_unchecked_pages(&self) -> usize {
        let most = |retention: &Retention| match *retention {
            Retention::Full => usize::MAX,
            Retention::Window(tokens) => self.window_pages(tokens),
        };
        self.retentions.iter().map(most).min().expect("there is a first group")
    }

    /// The name in L3 of `group`'s part of the page `key`. It has the same [`tag`](PageKey::tag).
    ///
    /// Stored objects depend on it, so a model's groups must keep their order.
    pub fn storage_key(&self, group: usize, key: &PageKey) -> PageKey {
        let mut bytes = *key.as_bytes();
        bytes[31] ^= (group as u8).wrapping_neg();
        PageKey::from_bytes(bytes)
    }

    /// How a message names a page of `group`.
    pub fn describe_page(&self, group: usize, page: PageId) -> String {
        let kind = match self.retentions[group] {
            Retention::Full => "",
            Retention::Window(_) => "window ",
        };
        let is_ambiguous = self.retentions.len() > 1 + usize::from(self.has_independent);
        format!("{kind}page {}{}", page.0, if is_ambiguous { format!(" of group {group}") } else { String::new() })
    }

    /// How many pages before its own a token may see, in a window of `tokens`.
    fn window_pages(&self, tokens: usize) -> usize {
        (tokens - 1).div_ceil(self.page_tokens)
    }
}

/// Finds a hit: the longest boundary at which every group has the pages that it needs.
///
/// It asks about one run of one group's pages at a time, so that a store can answer in its own time.
pub struct HitSearch {
    groups: CacheGroups,
    boundary: usize,
    /// The last run that was found in each group.
    present: [Range<usize>; MAX_GROUPS],
}

impl HitSearch {
    /// A search among the boundaries up to `pages`.
    pub fn new(groups: &CacheGroups, pages: usize) -> Self {
        Self { groups: groups.clone(), boundary: pages, present: Default::default() }
    }

    /// The group and the pages to look for next, or `None` when the search has ended.
    pub fn question(&self) -> Option<(usize, Range<usize>)> {
        let mut needs = self.groups.all().map(|group| (group, self.groups.needed(group, self.boundary)));
        needs.find(|(group, needed)| {
            let present = &self.present[*group];
            !needed.is_empty() && (needed.start < present.start || present.end < needed.end)
        })
    }

    /// Takes how many of the [`question`](Self::question)'s pages, from the first, are there.
    pub fn answer(&mut self, found: usize) {
        let (group, asked) = self.question().expect("the search has not ended");
        self.present[group] = asked.start..asked.start + found;
        // Every later boundary needs the first missing page.
        self.boundary = asked.start + found;
    }

    /// The hit, once the search has ended.
    pub fn boundary(&self) -> usize {
        self.boundary
    }
}

/// The page counts of each group of one tier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupCounts(pub(crate) [Option<(Retention, PageCounts)>; MAX_GROUPS]);

impl GroupCounts {
    /// One for each group.
    pub fn iter(&self) -> impl Iterator<Item = PageCounts> {
        self.0.iter().flatten().map(|&(_, counts)| counts)
    }

    /// The sum over the sliding-window groups, which metrics and `/status` show.
    pub fn of_windows(&self) -> PageCounts {
        let windows = self.0.iter().flatten().filter(|(retention, _)| matches!(retention, Retention::Window(_)));
        windows.fold(PageCounts::default(), |sum, (_, counts)| PageCounts {
            total: sum.total + counts.total,
            free: sum.free + counts.free,
            cached: sum.cached + counts.cached,
            held: sum.held + counts.held,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Retention::{Full, Window};
    use super::*;

    #[test]
    fn a_search_finds_the_longest_boundary_that_has_every_visible_token_whatever_is_missing() {
        const PAGES: usize = 4;
        const PAGE_TOKENS: usize = 2;
        for retentions in
            [&[Full][..], &[Full, Window(1)], &[Full, Window(4), Full], &[Full, Full, Window(3), Window(6)]]
        {
            let groups = CacheGroups::new(PAGE_TOKENS, retentions.iter().copied());
            for present in 0..1u32 << (retentions.len() * PAGES) {
                let has = |group: usize, page: usize| present >> (group * PAGES + page) & 1 == 1;
                let can_resume = |boundary: &usize| {
                    let next = boundary * PAGE_TOKENS;
                    retentions.iter().enumerate().all(|(group, retention)| {
                        let first = (next + 1).saturating_sub(retention.visible_tokens());
                        (first..next).all(|token| has(group, token / PAGE_TOKENS))
                    })
                };
                let mut search = HitSearch::new(&groups, PAGES);
                while let Some((group, pages)) = search.question() {
                    search.answer(pages.take_while(|&page| has(group, page)).count());
                }
                assert_eq!(Some(search.boundary()), (0..=PAGES).rfind(can_resume), "{retentions:?}, {present:b}");
            }
        }
    }

    #[test]
    fn each_group_has_a_storage_key_of_its_own_with_the_pages_tag() {
        let (groups, key) = (CacheGroups::new(1, [Full, Window(2), Full, Window(3)]), PageKey::from_bytes([0x10; 32]));
        let keys: Vec<PageKey> = groups.all().map(|group| groups.storage_key(group, &key)).collect();
        // Stored objects are named by these bytes.
        assert_eq!(Vec::from_iter(keys.iter().map(|key| key.as_bytes()[31])), [0x10, 0xef, 0xee, 0xed]);
        assert!(keys.iter().all(|other| other.as_bytes()[..31] == key.as_bytes()[..31]));
    }
}
