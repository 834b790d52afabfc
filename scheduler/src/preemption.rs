//! Chooses the answers that give up their place and their pages.
//!
//! A tenant's share is the larger of its parts of the running requests and of the pool. A newcomer takes from another tenant
//! only if that one is left with at least the newcomer's share, so two tenants never take from each other in turn.

use std::collections::BTreeMap;

use baton_hicache::{PrefixCache, TREE_GROUP, TenantId};

use crate::Config;
use crate::ids::SeqId;
use crate::queue::Queue;

/// What one tenant's running sequences hold. A page that several of them share counts for each.
#[derive(Default)]
struct Holding {
    sequences: usize,
    pages: usize,
    /// Its answers and their pages, in the order of their ids. An export is never preempted: it has all its pages, or is
    /// sure to get them from other exports that end.
    answers: Vec<(SeqId, usize)>,
}

pub(crate) struct Holdings<'a> {
    config: &'a Config,
    tenants: BTreeMap<TenantId, Holding>,
}

impl<'a> Holdings<'a> {
    pub fn new(queue: &Queue, device: &PrefixCache, config: &'a Config) -> Self {
        let mut tenants = BTreeMap::<_, Holding>::new();
        for running in queue.running.values() {
            let (holding, pages) =
                (tenants.entry(running.sequence.owner.tenant).or_default(), device.len(&running.lease));
            holding.sequences += 1;
            holding.pages += pages;
            let is_open_answer = running.sequence.answer().is_some() && !running.sequence.has_ended();
            holding.answers.extend(is_open_answer.then_some((running.id, pages)));
        }
        Self { config, tenants }
    }

    /// A share, times the sizes of both resources.
    fn scaled(&self, sequences: usize, pages: usize) -> usize {
        (sequences * self.config.pages[TREE_GROUP]).max(pages * self.config.max_running)
    }

    /// The share that `tenant` would have with so many more sequences and pages.
    pub fn share_with(&self, tenant: TenantId, sequences: usize, pages: usize) -> usize {
        let own = self.tenants.get(&tenant).map_or((0, 0), |own| (own.sequences, own.pages));
        self.scaled(own.0 + sequences, own.1 + pages)
    }

    /// Who gives way when running answers have outgrown the pool: the last answer of the tenant with the most pages.
    pub fn heaviest_answer(&self) -> Option<SeqId> {
        let answers = self.tenants.values().filter_map(|holding| Some((holding.pages, holding.answers.last()?.0)));
        answers.max().map(|(_, id)| id)
    }

    /// Who gives way to the waiting sequence `id`, which needs `len` pages: at least one answer, and enough to free
    /// `lacking` pages. It is nobody if that cannot be had.
    pub fn victims_for(mut self, id: SeqId, tenant: TenantId, len: usize, lacking: usize) -> Vec<SeqId> {
        let (mut victims, mut freed, wanted) = (Vec::new(), 0, self.share_with(tenant, 1, len));
        while victims.is_empty() || freed < lacking {
            let Some(loser) = self.richer_than(tenant, wanted).or_else(|| self.outranks_own(id, tenant)) else {
                return Vec::new();
            };
            let holding = self.tenants.get_mut(&loser).expect("it has an answer");
            let (victim, pages) = holding.answers.pop().expect("it has an answer");
            (holding.sequences, holding.pages) = (holding.sequences - 1, holding.pages - pages);
            victims.push(victim);
            freed += pages;
        }
        victims
    }

    /// The other tenant that has the largest share without its last answer, if that is at least `share`.
    fn richer_than(&self, tenant: TenantId, share: usize) -> Option<TenantId> {
        let left = |(&other, it): (&TenantId, &Holding)| {
            let (_, pages) = it.answers.last().filter(|_| other != tenant)?;
            Some((self.scaled(it.sequences - 1, it.pages - pages), other))
        };
        self.tenants.iter().filter_map(left).max().filter(|&(left, _)| left >= share).map(|(_, other)| other)
    }

    /// `tenant`, if `id` is urgent enough to preempt that tenant's own last answer.
    fn outranks_own(&self, id: SeqId, tenant: TenantId) -> Option<TenantId> {
        let (policy, (last, _)) = (self.config.policies.priority?, self.tenants.get(&tenant)?.answers.last()?);
        (last.rank - id.rank > policy.preemption_threshold.into()).then_some(tenant)
    }
}
