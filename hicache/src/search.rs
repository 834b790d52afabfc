//! The search for a hit, which serves every tier.

use std::ops::Range;

use crate::{CacheGroups, MAX_GROUPS};

/// Finds a hit: the longest boundary at which every group has the pages that it needs.
///
/// It asks about one run of one group's pages at a time, so that a store can answer in its own time.
pub struct HitSearch {
    groups: CacheGroups,
    boundary: usize,
    /// The last run that was found in each group.
    present: [Range<usize>; MAX_GROUPS],
}

/// What a [`HitSearch`] asks about some pages of one group. The answer is a number of them, counted from the first.
pub struct Question {
    /// The cache group.
    pub group: usize,
    /// The pages, by their place in the sequence.
    pub pages: Range<usize>,
    /// Whether to count through the last that is there. Otherwise, the count stops at the first that is missing.
    pub skips_gaps: bool,
}

impl Question {
    /// The answer of a tier that `has` these pages.
    pub fn count(&self, has: impl Fn(usize) -> bool) -> usize {
        match self.skips_gaps {
            true => self.pages.clone().rposition(has).map_or(0, |last| last + 1),
            false => self.pages.clone().take_while(|&page| has(page)).count(),
        }
    }
}

impl HitSearch {
    /// A search among the boundaries up to `pages`.
    pub fn new(groups: &CacheGroups, pages: usize) -> Self {
        Self { groups: groups.clone(), boundary: pages, present: Default::default() }
    }

    /// What to look for next, or `None` when the search has ended.
    pub fn question(&self) -> Option<Question> {
        let mut needs = self.groups.all().map(|group| (group, self.groups.needed(group, self.boundary)));
        let (group, needed) = needs.find(|(group, needed)| {
            let present = &self.present[*group];
            !needed.is_empty() && (needed.start < present.start || present.end < needed.end)
        })?;
        // Most pages have no snapshot, so one question finds the last that has.
        let skips_gaps = self.groups.is_snapshot(group);
        Some(Question { group, pages: if skips_gaps { 0..needed.end } else { needed }, skips_gaps })
    }

    /// Takes the answer to the [`question`](Self::question).
    pub fn answer(&mut self, count: usize) {
        let Question { group, pages, skips_gaps } = self.question().expect("the search has not ended");
        // Every later boundary needs a missing page.
        self.boundary = pages.start + count;
        let first = if skips_gaps { self.boundary.saturating_sub(1) } else { pages.start };
        self.present[group] = first..self.boundary;
    }

    /// The hit, once the search has ended.
    pub fn boundary(&self) -> usize {
        self.boundary
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Retention::{Full, Snapshot, Window};

    #[test]
    fn a_search_finds_the_longest_boundary_that_has_every_visible_token_whatever_is_missing() {
        const PAGES: usize = 4;
        const PAGE_TOKENS: usize = 2;
        for retentions in [
            &[Full][..],
            &[Full, Window(1)],
            &[Full, Window(4), Full],
            &[Full, Full, Window(3), Window(6)],
            &[Full, Snapshot, Window(4), Snapshot],
        ] {
            let groups = CacheGroups::new(PAGE_TOKENS, retentions.iter().copied());
            for present in 0..1u32 << (retentions.len() * PAGES) {
                let has = |group: usize, page: usize| present >> (group * PAGES + page) & 1 == 1;
                let can_resume = |boundary: &usize| {
                    let next = boundary * PAGE_TOKENS;
                    retentions.iter().enumerate().all(|(group, retention)| {
                        let visible = if *retention == Snapshot { 2 } else { retention.visible_tokens() };
                        let first = (next + 1).saturating_sub(visible);
                        (first..next).all(|token| has(group, token / PAGE_TOKENS))
                    })
                };
                let mut search = HitSearch::new(&groups, PAGES);
                while let Some(question) = search.question() {
                    search.answer(question.count(|page| has(question.group, page)));
                }
                assert_eq!(Some(search.boundary()), (0..=PAGES).rfind(can_resume), "{retentions:?}, {present:b}");
            }
        }
    }

    #[test]
    fn one_question_passes_any_number_of_missing_snapshots() {
        let mut search = HitSearch::new(&CacheGroups::new(16, [Full, Snapshot]), 1000);
        for _ in 0..2 {
            let question = search.question().unwrap();
            search.answer(question.count(|page| question.group == 0 || page == 2));
        }
        assert!(search.question().is_none());
        assert_eq!(search.boundary(), 3);
    }
}
