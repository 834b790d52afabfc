//! Remembers which pages have followed a page, so that part of one can be reused.

use std::collections::HashMap;

use baton_hicache::{SealedPages, Tag};
use baton_request::TokenId;

/// A page's latest children are the likeliest to be in a tier still.
const CHILDREN_KEPT: usize = 4;
/// When it has noted this many tokens, it forgets those that came before them.
const GENERATION_TOKENS: usize = 1 << 19;
/// A smaller page takes as much memory as one of this size.
const LEAST_PAGE_TOKENS: usize = 16;

/// The tokens of pages that were sealed lately, by their parent. It outlives L1 and L2, since L3 cannot be asked for them.
///
/// It holds no page keys. A sequence derives the key from its own chain, so it finds only pages of its own namespace.
#[derive(Default)]
pub(crate) struct ChildIndex {
    /// The newer generation comes first. Each parent has its latest child's tokens first.
    generations: [HashMap<Tag, Vec<TokenId>>; 2],
    noted_tokens: usize,
}

impl ChildIndex {
    pub fn note(&mut self, pages: &SealedPages, page_tokens: usize) {
        let parents = [pages.parent].into_iter().chain(pages.keys.iter().copied().map(Some));
        for (parent, tokens) in parents.zip(pages.tokens.chunks_exact(page_tokens)) {
            let Some(parent) = parent.map(|parent| parent.tag()) else { continue };
            if self.noted_tokens >= GENERATION_TOKENS {
                let newer = std::mem::take(&mut self.generations[0]);
                *self = Self { generations: [HashMap::new(), newer], noted_tokens: 0 };
            }
            let others = self.of(parent, page_tokens).filter(|&other| other != tokens).take(CHILDREN_KEPT - 1);
            let children = [tokens].into_iter().chain(others).collect::<Vec<_>>().concat();
            let known = self.generations[0].get(&parent).map_or(0, Vec::len);
            self.noted_tokens += (children.len() - known) / page_tokens * page_tokens.max(LEAST_PAGE_TOKENS);
            self.generations[0].insert(parent, children);
        }
    }

    /// The tokens of each of `parent`'s children, the latest first.
    pub fn of(&self, parent: Tag, page_tokens: usize) -> impl Iterator<Item = &[TokenId]> {
        let children = self.generations.iter().find_map(|generation| generation.get(&parent));
        children.into_iter().flat_map(move |children| children.chunks_exact(page_tokens))
    }
}

#[cfg(test)]
mod tests {
    use baton_hicache::PageKey;

    use super::*;

    fn parent(number: u32) -> PageKey {
        PageKey::from_bytes(std::array::from_fn(|at| number.to_le_bytes()[at % 4]))
    }

    fn note(children: &mut ChildIndex, number: u32, token: TokenId) {
        let (namespace, keys) = (Default::default(), vec![parent(u32::MAX)]);
        children.note(
            &SealedPages {
                root: baton_hicache::KeyRoot::new([]),
                namespace,
                parent: Some(parent(number)),
                keys,
                tokens: vec![token; 2],
            },
            2,
        );
    }

    fn first_tokens(children: &ChildIndex, number: u32) -> Vec<TokenId> {
        children.of(parent(number).tag(), 2).map(|child| child[0]).collect()
    }

    #[test]
    fn a_page_keeps_its_latest_children_once_each() {
        let mut children = ChildIndex::default();
        [1, 2, 3, 4, 2, 5].into_iter().for_each(|token| note(&mut children, 0, token));
        assert_eq!(first_tokens(&children, 0), [5, 2, 4, 3]);
    }

    #[test]
    fn what_is_not_sealed_again_is_forgotten() {
        let (mut children, generation) = (ChildIndex::default(), (GENERATION_TOKENS / LEAST_PAGE_TOKENS) as u32);
        for number in 1..=3 * generation {
            note(&mut children, number, 1);
            note(&mut children, 0, 2);
        }
        assert!(children.generations.iter().map(HashMap::len).sum::<usize>() <= 2 * generation as usize);
        assert_eq!([0, 1, 3 * generation].map(|number| first_tokens(&children, number)), [vec![2], vec![], vec![1]]);
    }
}
