//! Reuses the start of the page in which a prompt parts from an earlier one.
//!
//! The earlier prompt's page is copied whole into the sequence's own, and checked as any page that moves is. The sequence
//! then writes over the rows that differ.

use std::collections::HashMap;

use baton_hicache::{PageKey, Pages, Tag, Tier};
use baton_request::{CachedTokens, TokenId};

use crate::ranks::Purpose;
use crate::restore::{Coming, Job, Restore, Wait};
use crate::sequence::{Resident, SeqId};
use crate::worker::Worker;
use crate::{Command, PrefetchPolicy};

/// A page's latest children are the likeliest to be in a tier still.
const CHILDREN_KEPT: usize = 4;
/// When it has noted this many tokens, it forgets those that came before them.
const GENERATION_TOKENS: usize = 1 << 19;
/// A smaller page takes as much memory as one of this size.
const LEAST_PAGE_TOKENS: usize = 16;

/// The tokens of pages that were sealed lately, by their parent. It outlives L1 and L2, since L3 cannot be asked for them.
///
/// It holds no key to copy by. That is worked out from the borrower's own chain, and so is of the borrower's namespace.
#[derive(Default)]
pub(crate) struct Children {
    /// The newer first. Each parent has its latest child's tokens first.
    generations: [HashMap<Tag, Vec<TokenId>>; 2],
    noted_tokens: usize,
}

impl Children {
    pub fn note(&mut self, pages: &Pages, page_tokens: usize) {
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

    fn of(&self, parent: Tag, page_tokens: usize) -> impl Iterator<Item = &[TokenId]> {
        let children = self.generations.iter().find_map(|generation| generation.get(&parent));
        children.into_iter().flat_map(move |children| children.chunks_exact(page_tokens))
    }
}

/// A page that is on its way into a sequence's first private one.
pub(crate) struct Loan {
    key: PageKey,
    /// None is L3.
    tier: Option<Tier>,
    /// The rows that the sequence can use.
    tokens: usize,
}

impl Loan {
    /// Starts to copy the page that has the most of the tokens after `resident`'s sealed pages, if a tier may have one.
    pub fn start(id: SeqId, resident: &Resident, worker: &mut Worker) -> Option<Box<Restore>> {
        Self::start_from(worker.config.has_near_storage, id, resident, worker)
    }

    /// After this one has failed. L3 is only guessed to have a page, so L1 or L2 may have the next best.
    pub fn replace(&self, id: SeqId, resident: &Resident, worker: &mut Worker) -> Option<Box<Restore>> {
        self.tier.is_none().then(|| Self::start_from(false, id, resident, worker))?
    }

    fn start_from(storage_too: bool, id: SeqId, resident: &Resident, worker: &mut Worker) -> Option<Box<Restore>> {
        let (Resident { sequence, lease, .. }, page_tokens) = (resident, worker.config.page_tokens());
        let page = worker.cache.sealed(lease);
        let prefix = &sequence.chain.keys()[..page];
        let (parent, wanted) = (prefix.last()?, sequence.skippable_tokens().get(page * page_tokens..)?);
        let chain = |key| [prefix, &[key]].concat();
        let offer = |child: &[TokenId]| {
            let tokens = wanted.iter().zip(child).take(page_tokens - 1).take_while(|(a, b)| a == b).count();
            let key = (tokens > 0).then(|| parent.child(child))?;
            let tiers = [(Tier::Device, &worker.cache), (Tier::Host, &worker.host)];
            let tier = tiers.into_iter().find(|(_, cache)| cache.contains(&key)).map(|(tier, _)| tier);
            (tier.is_some() || storage_too).then_some(Self { key, tier, tokens })
        };
        let offers = worker.children.as_ref()?.of(parent.tag(), page_tokens).filter_map(offer);
        let loan = offers.min_by_key(|it| (std::cmp::Reverse(it.tokens), it.tier.map_or(2, |tier| tier as u8)))?;

        let (to, purpose) = (worker.cache.block(lease, page), Purpose::Restore(id));
        let wait = match loan.tier {
            Some(Tier::Device) => {
                let source = worker.cache.hold(&chain(loan.key));
                let command = Command::Duplicate { from: worker.cache.block(&source, page), to, tag: loan.key.tag() };
                let leases = vec![(Tier::Device, source), (Tier::Device, worker.cache.share(lease))];
                Wait { job: Job::Copy(worker.issue_holding(command, purpose, leases)), deadline: None }
            }
            Some(Tier::Host) => {
                let copy = worker.load_from_host(&chain(loan.key), page..page + 1, lease, purpose);
                Wait { job: Job::Copy(copy), deadline: None }
            }
            // Others may be queueing behind it, and a few tokens are worth only a moment.
            None => Wait::load(id, (vec![loan.key], vec![to]), PrefetchPolicy::BestEffort, lease, worker),
        };
        Some(Box::new(Restore { what: Coming::Part(loan), wait }))
    }

    /// The tokens that it brought, by tier.
    pub fn end(self, is_good: bool, worker: &mut Worker) -> CachedTokens {
        let mut cached = CachedTokens::default();
        match (self.tier, is_good) {
            (Some(Tier::Device), true) => cached.device = self.tokens as u32,
            (Some(Tier::Host), true) => cached.host = self.tokens as u32,
            (None, true) => cached.storage = self.tokens as u32,
            (Some(tier), false) => worker.damaged(tier, &self.key, "it failed its check when part of it was reused"),
            (None, false) => {}
        }
        worker.counters.host_tokens += u64::from(cached.host);
        worker.counters.storage_tokens += u64::from(cached.storage);
        worker.counters.partial_page_tokens += u64::from(cached.total());
        cached
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parent(number: u32) -> PageKey {
        PageKey::from_bytes(std::array::from_fn(|at| number.to_le_bytes()[at % 4]))
    }

    fn note(children: &mut Children, number: u32, token: TokenId) {
        let (namespace, keys) = (Default::default(), vec![parent(u32::MAX)]);
        children.note(&Pages { namespace, parent: Some(parent(number)), keys, tokens: vec![token; 2] }, 2);
    }

    fn first_tokens(children: &Children, number: u32) -> Vec<TokenId> {
        children.of(parent(number).tag(), 2).map(|child| child[0]).collect()
    }

    #[test]
    fn a_page_keeps_its_latest_children_once_each() {
        let mut children = Children::default();
        [1, 2, 3, 4, 2, 5].into_iter().for_each(|token| note(&mut children, 0, token));
        assert_eq!(first_tokens(&children, 0), [5, 2, 4, 3]);
    }

    #[test]
    fn what_is_not_sealed_again_is_forgotten() {
        let (mut children, generation) = (Children::default(), (GENERATION_TOKENS / LEAST_PAGE_TOKENS) as u32);
        for number in 1..=3 * generation {
            note(&mut children, number, 1);
            note(&mut children, 0, 2);
        }
        assert!(children.generations.iter().map(HashMap::len).sum::<usize>() <= 2 * generation as usize);
        assert_eq!([0, 1, 3 * generation].map(|number| first_tokens(&children, number)), [vec![2], vec![], vec![1]]);
    }
}
