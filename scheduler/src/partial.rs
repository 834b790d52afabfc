//! Reuses the start of the page in which a prompt parts from an earlier one.
//!
//! The earlier prompt's page is copied whole into the sequence's own, and checked as any page that moves is. The sequence
//! then writes over the rows that differ.

use baton_hicache::{Lease, PageKey, Tier};
use baton_request::{CachedTokens, TokenId};

use crate::cache::{CacheManager, Tiers};
use crate::ids::SeqId;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::restore::{Job, Wait};
use crate::sequence::Sequence;
use crate::{Command, PrefetchPolicy};

/// Another prompt's page, whose first rows a sequence can use.
pub(crate) struct PartialPage {
    key: PageKey,
    /// Where the page is. None is L3.
    tier: Option<Tier>,
    /// The rows that the sequence can use.
    tokens: usize,
}

impl PartialPage {
    /// The page that has the most of the sequence's tokens after its first `page` pages, if a tier may have one.
    pub fn find(sequence: &Sequence, page: usize, tiers: &Tiers, tries_storage: bool) -> Option<Self> {
        let (children, page_tokens) = (tiers.children()?, sequence.page_tokens);
        let parent = sequence.chain.keys()[..page].last()?;
        let wanted = sequence.skippable_tokens().get(page * page_tokens..)?;
        let candidate = |child: &[TokenId]| {
            let tokens = wanted.iter().zip(child).take(page_tokens - 1).take_while(|(a, b)| a == b).count();
            let key = (tokens > 0).then(|| parent.child(child))?;
            let caches = [(Tier::Device, &tiers.device), (Tier::Host, &tiers.host)];
            let tier = caches.into_iter().find(|(_, cache)| cache.contains(&key)).map(|(tier, _)| tier);
            (tier.is_some() || tries_storage).then_some(Self { key, tier, tokens })
        };
        let candidates = children.of(parent.tag(), page_tokens).filter_map(candidate);
        candidates.min_by_key(|it| (std::cmp::Reverse(it.tokens), it.tier.map_or(2, |tier| tier as u8)))
    }

    /// Whether the page is in neither L1 nor L2, so that L3 is only guessed to have it.
    pub fn is_guess(&self) -> bool {
        self.tier.is_none()
    }

    /// Starts to copy the page into the table's first private one.
    pub fn start(
        &self,
        (id, sequence, table): (SeqId, &Sequence, &Lease),
        tiers: &mut Tiers,
        out: &mut Outbox,
    ) -> Wait {
        let page = tiers.device.sealed(table);
        let chain = [&sequence.chain.keys()[..page], &[self.key]].concat();
        let (to, purpose) = (tiers.device.block(table, page), Purpose::Restore(id));
        match self.tier {
            Some(Tier::Device) => {
                let source = tiers.device.hold(&chain);
                let command = Command::Duplicate { from: tiers.device.block(&source, page), to, tag: self.key.tag() };
                let leases = vec![(Tier::Device, source), (Tier::Device, tiers.device.share(table))];
                Wait::for_copy(tiers.issue_holding(command, purpose, leases, out))
            }
            Some(Tier::Host) => Wait::for_copy(tiers.load_from_host(&chain, page..page + 1, table, purpose, out)),
            None => {
                let load = tiers.issue_on(table, Command::Load(vec![self.key], vec![to]), purpose, out);
                // Others may be queueing behind it, and a few tokens are worth only a moment.
                Wait::new(Job::Store(load), PrefetchPolicy::BestEffort, sequence.page_tokens, out.now)
            }
        }
    }

    /// The copy has ended. Returns the tokens that it brought, by tier.
    pub fn end(self, is_good: bool, cache: &mut CacheManager, out: &mut Outbox) -> CachedTokens {
        let mut cached = CachedTokens::default();
        match (self.tier, is_good) {
            (Some(Tier::Device), true) => cached.device = self.tokens as u32,
            (Some(Tier::Host), true) => cached.host = self.tokens as u32,
            (None, true) => cached.storage = self.tokens as u32,
            (Some(tier), false) => {
                cache.damaged(tier, &self.key, "it failed its check when part of it was reused", out)
            }
            (None, false) => {}
        }
        out.counters.host_tokens += u64::from(cached.host);
        out.counters.storage_tokens += u64::from(cached.storage);
        out.counters.partial_page_tokens += u64::from(cached.total());
        cached
    }
}
