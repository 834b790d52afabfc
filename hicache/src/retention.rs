//! What each [`Retention`] means. The rules that tell one retention from another are in this file.
//!
//! A *boundary* is a number of whole pages from a sequence's start. To *resume* at one is to compute the tokens after it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Layout, PageId, PageKey, PerGroup, TREE_GROUP};

/// The default size of a window group's pool, as a share of the first group's.
const WINDOW_POOL_SHARE: f64 = 0.8;
/// The default bytes of the snapshots' pool, for one byte of the pages that are kept whole.
const SNAPSHOT_MEMORY_RATIO: f64 = 0.9;
/// The bounds of the default number of tokens between two snapshots.
const SNAPSHOT_INTERVALS: (usize, usize) = (256, 8192);
/// A snapshot is worth a trip over the network only with pages of at least one part in this many of its size.
const MAX_SNAPSHOT_OVERHEAD: usize = 16;
/// The snapshots of a sequence that decodes: its live state, the state after its last whole page, and the next page's.
const RUNNING_SNAPSHOTS: usize = 3;
/// A running sequence's share of the snapshots' pool. It leaves two cached ones, where a prompt and an answer have ended.
const SNAPSHOTS_PER_SEQUENCE: usize = RUNNING_SNAPSHOTS + 2;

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
    /// Each group's pages for one page of the first group. The ratios are `--swa-full-tokens-ratio` and
    /// `--mamba-full-memory-ratio`.
    pub fn pool_shares(specs: &[Self], window_ratio: Option<f64>, snapshot_ratio: Option<f64>) -> PerGroup<f64> {
        let has_full_layer = Self::page_bytes(specs, Retention::Full) > 0;
        let share = |spec: &Self| match spec.retention {
            Retention::Full => 1.0,
            Retention::Window(_) => window_ratio.unwrap_or(if has_full_layer { WINDOW_POOL_SHARE } else { 1.0 }),
            // A page has one snapshot at most.
            Retention::Snapshot => {
                (snapshot_ratio.unwrap_or(SNAPSHOT_MEMORY_RATIO) / Self::pages_like_a_snapshot(specs)).min(1.0)
            }
        };
        specs.iter().map(share).collect()
    }

    fn page_bytes(specs: &[Self], retention: Retention) -> usize {
        specs.iter().filter(|spec| spec.retention == retention).map(|spec| spec.layout.page_bytes()).sum()
    }

    /// How many of the pages that are kept whole take as much memory as one snapshot.
    fn pages_like_a_snapshot(specs: &[Self]) -> f64 {
        match [Retention::Snapshot, Retention::Full].map(|retention| Self::page_bytes(specs, retention)) {
            [_, 0] => SNAPSHOT_INTERVALS.1.div_ceil(specs[TREE_GROUP].layout.page_tokens) as f64,
            [snapshot, page] => snapshot as f64 / page as f64,
        }
    }
}

/// Which earlier tokens a group's layers read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Retention {
    /// The whole context.
    Full,
    /// The last so many tokens, the current one included.
    Window(usize),
    /// A recurrent state, which sums up the whole context. Entry `i` of a page table holds the state after the last token
    /// that has been computed of page `i`, or is the scratch page if that state is not kept.
    ///
    /// - A chunk that starts at position `p > 0` reads entry `(p - 1) / page_tokens`. At position 0 the state is zero.
    /// - It writes each real entry whose tokens it computes. The entry of its last token is always real.
    /// - So the entry of a partly filled page is the *live state*, which is updated in place, and no token may be computed
    ///   into it twice. The entry of a whole page is a *snapshot*, which is only read.
    Snapshot,
}

impl Retention {
    /// The most tokens that one token attends to, itself included. Attention kernels mask the rest.
    pub fn visible_tokens(self) -> usize {
        match self {
            Self::Full | Self::Snapshot => usize::MAX,
            Self::Window(tokens) => tokens,
        }
    }

    fn is_independent(self) -> bool {
        match self {
            Self::Full => false,
            Self::Window(_) | Self::Snapshot => true,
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
    has_windows: bool,
    has_snapshots: bool,
    /// Pages between two snapshots that are taken for no other reason.
    snapshot_stride: usize,
    /// How many whole pages of K and V are as large as a snapshot.
    snapshot_size: usize,
}

impl CacheGroups {
    /// Panics unless there are 1 to [`MAX_GROUPS`](crate::MAX_GROUPS) retentions, and the first is [`Retention::Full`].
    pub fn new(page_tokens: usize, retentions: impl IntoIterator<Item = Retention>) -> Self {
        let retentions: PerGroup<Retention> = retentions.into_iter().collect();
        assert_eq!(retentions.get(TREE_GROUP), Some(&Retention::Full), "the first cache group must keep every page");
        Self {
            page_tokens,
            has_independent: retentions.iter().any(|it| it.is_independent()),
            has_windows: retentions.iter().any(|it| matches!(it, Retention::Window(_))),
            has_snapshots: retentions.contains(&Retention::Snapshot),
            snapshot_stride: SNAPSHOT_INTERVALS.0.div_ceil(page_tokens),
            snapshot_size: 0,
            retentions,
        }
    }

    /// The groups that `specs` describe. The snapshots of a long sequence take about as much memory as its other pages.
    pub fn of(specs: &[CacheSpec]) -> Self {
        let page_tokens = specs[TREE_GROUP].layout.page_tokens;
        assert!(specs.iter().all(|spec| spec.layout.page_tokens == page_tokens), "cache groups differ in page size");
        let groups = Self::new(page_tokens, specs.iter().map(|spec| spec.retention));
        if !groups.has_snapshots {
            return groups;
        }
        let pages = CacheSpec::pages_like_a_snapshot(specs);
        let interval = ((pages * page_tokens as f64) as usize).clamp(SNAPSHOT_INTERVALS.0, SNAPSHOT_INTERVALS.1);
        Self { snapshot_size: pages as usize, ..groups }.with_snapshot_interval(interval.next_power_of_two())
    }

    /// The same groups, with a snapshot after every so many `tokens`, rounded up to whole pages.
    #[must_use]
    pub fn with_snapshot_interval(self, tokens: usize) -> Self {
        Self { snapshot_stride: tokens.div_ceil(self.page_tokens).max(1), ..self }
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

    /// Whether any group has a sliding window.
    #[inline]
    pub fn has_windows(&self) -> bool {
        self.has_windows
    }

    /// Whether any group holds a recurrent state.
    #[inline]
    pub fn has_snapshots(&self) -> bool {
        self.has_snapshots
    }

    /// Whether `group` holds a recurrent state.
    #[inline]
    pub fn is_snapshot(&self, group: usize) -> bool {
        self.retentions[group] == Retention::Snapshot
    }

    /// The index of every group that holds a recurrent state.
    pub fn snapshots(&self) -> impl Iterator<Item = usize> + '_ {
        self.all().filter(|&group| self.is_snapshot(group))
    }

    /// Whether a sequence keeps its state after `page`. It does at each of its `marks`, which are boundaries, and at a stride.
    pub(crate) fn keeps_snapshot(&self, page: usize, marks: &[usize]) -> bool {
        (page + 1).is_multiple_of(self.snapshot_stride) || marks.contains(&(page + 1))
    }

    /// The fewest pages by which a peer or L3 must lengthen a hit. Fewer are computed sooner than their snapshot is moved.
    pub fn min_fetch_pages(&self) -> usize {
        self.snapshot_size / MAX_SNAPSHOT_OVERHEAD
    }

    /// What a restore of so many `pages` moves, in tokens of K and V. It includes their snapshot.
    pub fn tokens_moved(&self, pages: usize) -> usize {
        (pages + self.snapshot_size) * self.page_tokens
    }

    /// The pages of `group` that a sequence needs to resume at `boundary`. It can release those before them.
    pub fn needed(&self, group: usize, boundary: usize) -> Range<usize> {
        match self.retentions[group] {
            Retention::Full => 0..boundary,
            Retention::Window(tokens) => boundary.saturating_sub(self.window_pages(tokens))..boundary,
            Retention::Snapshot => boundary.saturating_sub(1)..boundary,
        }
    }

    /// Those of `pages` that must be copied to a sequence which resumes at `boundary`, or inside the page after it if that
    /// is among them.
    pub fn needed_among(&self, group: usize, boundary: usize, pages: Range<usize>) -> Range<usize> {
        self.first_needed(group, boundary, pages.end > boundary).max(pages.start).min(pages.end)..pages.end
    }

    /// The first page of `group` that is needed by a sequence which is at `boundary`, or which `is_past` it.
    pub fn first_needed(&self, group: usize, boundary: usize, is_past: bool) -> usize {
        // A later state replaces the snapshot.
        if is_past && self.is_snapshot(group) { boundary } else { self.needed(group, boundary).start }
    }

    /// Whether a chunk that computes `pages` must have a real page of `group` for page `index`, which is among them.
    /// `starts_inside` says that the first of them is partly filled already.
    pub fn must_write(&self, group: usize, index: usize, pages: &Range<usize>, starts_inside: bool) -> bool {
        !self.is_snapshot(group) || index + 1 == pages.end || starts_inside && index == pages.start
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
            // A prompt also holds the state that has been offered to a peer. It takes other snapshots only if there is room.
            Retention::Snapshot => len.min(RUNNING_SNAPSHOTS + 1),
        }
    }

    /// The pages of `group` with which so many `sequences` can decode at once and leave room for cached snapshots. None if
    /// that depends on their length.
    pub fn pages_to_run(&self, group: usize, sequences: usize) -> Option<usize> {
        self.is_snapshot(group).then(|| sequences.saturating_mul(SNAPSHOTS_PER_SEQUENCE))
    }

    /// The most sequences that should run at once in pools of these sizes, however short they are. More would evict every
    /// cached snapshot.
    pub fn max_running(&self, pools: &[usize]) -> usize {
        let scarce = self.snapshots().filter(|&group| pools[group] < pools[TREE_GROUP]);
        scarce.map(|group| (pools[group] / SNAPSHOTS_PER_SEQUENCE).max(1)).min().unwrap_or(usize::MAX)
    }

    /// The most pages that a sequence should compute between two checks. It can release none until they are checked.
    pub fn max_unchecked_pages(&self) -> usize {
        let most = |retention: &Retention| match *retention {
            Retention::Full | Retention::Snapshot => usize::MAX,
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
            Retention::Snapshot => "snapshot ",
        };
        let is_ambiguous = self.retentions.len() > 1 + usize::from(self.has_independent);
        format!("{kind}page {}{}", page.0, if is_ambiguous { format!(" of group {group}") } else { String::new() })
    }

    /// How many pages before its own a token may see, in a window of `tokens`.
    fn window_pages(&self, tokens: usize) -> usize {
        (tokens - 1).div_ceil(self.page_tokens)
    }
}

#[cfg(test)]
mod tests {
    use super::Retention::{Full, Snapshot, Window};
    use super::*;

    #[test]
    fn snapshots_are_spaced_and_budgeted_by_their_size() {
        let spec = |retention, layers: u32, heads, head_dim| CacheSpec {
            layout: Layout { page_tokens: 16, head_dim, layers: (0..layers).collect(), heads: 0..heads },
            retention,
        };
        // Qwen3-Next has 0.4 MB of K and V in a page, and a state of 75 MB, which is 191 pages.
        let specs = [spec(Full, 12, 2, 256), spec(Snapshot, 36, 32, 1024)];
        let groups = CacheGroups::of(&specs);
        assert_eq!(
            (0..1024).filter(|&page| groups.keeps_snapshot(page, &[7])).collect::<Vec<_>>(),
            [6, 255, 511, 767, 1023]
        );
        assert_eq!([&specs[..], &specs[..1]].map(|specs| CacheGroups::of(specs).min_fetch_pages()), [11, 0]);
        assert_eq!(
            [&specs[..], &specs[..1]].map(|specs| CacheGroups::of(specs).tokens_moved(11)),
            [(11 + 191) * 16, 11 * 16]
        );
        let snapshots = |ratio| (100_000.0 * CacheSpec::pool_shares(&specs, None, ratio)[1]) as usize;
        assert_eq!([None, Some(0.1), Some(1000.0)].map(snapshots), [470, 52, 100_000]);
        assert_eq!([4, 52, 100].map(|pool| groups.max_running(&[100, pool])), [1, 10, usize::MAX]);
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
