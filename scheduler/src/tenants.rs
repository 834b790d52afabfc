//! Fair queueing among tenants, by tokens. Clients that belong to no tenant count as one.
//!
//! Each tenant has a count of the tokens that steps have computed for it, and the lowest count goes first. No count lags
//! the highest by more than a few steps, so a tenant cannot save up while it is idle. A prefill worker also counts what
//! decode workers report, so a tenant's answers weigh on its next prompts.

use std::collections::{BTreeMap, BTreeSet};

use baton_hicache::{ACTIVE_PERIOD, Owner, PrefixCache, Shares, TenantId};

use crate::Tick;
use crate::ids::SeqId;

/// How many steps' worth of prompt tokens a count may lag.
const MAX_LAG_STEPS: u64 = 4;
/// A tenant that is a whole step ahead of one that awaits a first token gets one part in so many of a step.
const AHEAD_PART: usize = 4;
/// A tenant that has sent a request this lately counts as awaiting a first token, because it may send another at any time.
const RECENT: Tick = Tick::from_secs(2);

#[derive(Default)]
struct Tenant {
    /// Its sequences in any state, and those of them that hold pages.
    sequences: usize,
    running: usize,
    served: u64,
    /// The part of that count which no prefill worker has been told of.
    unreported: u64,
    limit: Option<f32>,
    last_arrival: Tick,
}

pub(crate) struct Tenants {
    chunk_tokens: usize,
    active: BTreeMap<TenantId, Tenant>,
    /// The sequences that can be admitted, for each tenant that has any.
    waiting: BTreeMap<TenantId, BTreeSet<SeqId>>,
    /// The highest count.
    level: u64,
    /// When to look next for tenants that are no longer active.
    next_expiry: Tick,
    /// Whether the last step left a tenant's prompts out although it had room.
    was_cut_short: bool,
}

impl Tenants {
    pub fn new(chunk_tokens: usize) -> Self {
        let (active, waiting, next_expiry) = Default::default();
        Self { chunk_tokens, active, waiting, level: 0, next_expiry, was_cut_short: false }
    }

    /// Counts a new sequence. Returns the tiers' new shares, if the active tenants or their limits have changed.
    pub fn arrive(&mut self, Owner { tenant, limit }: Owner, now: Tick) -> Option<Shares> {
        let mut has_changed = self.active.get(&tenant).is_none_or(|known| known.limit != limit);
        let state = self.active.entry(tenant).or_default();
        (state.sequences, state.limit, state.last_arrival) = (state.sequences + 1, limit, now);
        if now >= self.next_expiry {
            let before = self.active.len();
            self.active.retain(|_, it| it.sequences > 0 || now < it.last_arrival + ACTIVE_PERIOD);
            has_changed |= self.active.len() < before;
            self.next_expiry = now + ACTIVE_PERIOD / 60;
        }
        has_changed.then(|| self.active.iter().map(|(&tenant, it)| Owner { tenant, limit: it.limit }).collect())
    }

    /// A tenant that has nothing in progress has nothing to report, or work from long ago would hold up its next prompt.
    pub fn leave(&mut self, tenant: TenantId) {
        let state = self.state(tenant);
        state.sequences -= 1;
        if state.sequences == 0 {
            state.unreported = 0;
        }
    }

    fn state(&mut self, tenant: TenantId) -> &mut Tenant {
        self.active.get_mut(&tenant).expect("a tenant with sequences is active")
    }

    pub fn start_running(&mut self, tenant: TenantId) {
        self.state(tenant).running += 1;
    }

    pub fn stop_running(&mut self, tenant: TenantId) {
        self.state(tenant).running -= 1;
    }

    pub fn start_waiting(&mut self, tenant: TenantId, id: SeqId) {
        self.waiting.entry(tenant).or_default().insert(id);
    }

    pub fn stop_waiting(&mut self, tenant: TenantId, id: SeqId) {
        if self.waiting.get_mut(&tenant).is_some_and(|ids| ids.remove(&id) && ids.is_empty()) {
            self.waiting.remove(&tenant);
        }
    }

    pub fn waiting(&self) -> &BTreeMap<TenantId, BTreeSet<SeqId>> {
        &self.waiting
    }

    /// Whether more than one tenant is active, so that there is anything to share.
    pub fn are_several(&self) -> bool {
        self.active.len() > 1
    }

    /// The cached pages of other tenants that a sequence of `tenant` must leave in L1. A tenant's only running sequence
    /// may take any, so that everything which fits the pool can run.
    pub fn protected_pages(&self, tenant: TenantId, is_running: bool, device: &mut PrefixCache) -> usize {
        let has_company = self.are_several() && self.active[&tenant].running > usize::from(is_running);
        if has_company { device.protected_from(tenant) } else { 0 }
    }

    /// Whether others have sequences, and `tenant` has less than its part of `places`.
    pub fn is_owed_a_place(&self, tenant: TenantId, places: usize) -> bool {
        let others = self.active.iter().filter(|&(&other, it)| other != tenant && it.sequences > 0).count();
        others > 0 && self.active.get(&tenant).map_or(0, |own| own.sequences) < places / (others + 1)
    }

    pub fn served(&self, tenant: TenantId) -> u64 {
        self.active[&tenant].served.max(self.floor())
    }

    fn floor(&self) -> u64 {
        self.level.saturating_sub(MAX_LAG_STEPS * self.chunk_tokens as u64)
    }

    /// Counts `tokens` that a step computes for `tenant`.
    #[inline]
    pub fn charge(&mut self, tenant: TenantId, tokens: usize) {
        let floor = self.floor();
        let state = self.state(tenant);
        let served = state.served.max(floor) + tokens as u64;
        (state.served, state.unreported) = (served, state.unreported + tokens as u64);
        self.level = self.level.max(served);
    }

    /// Counts `tokens` that a decode worker has reported. They are in the past, so they first use up the tenant's lag.
    pub fn charge_reported(&mut self, tenant: TenantId, tokens: u32) {
        let state = self.state(tenant);
        state.served += u64::from(tokens);
        self.level = self.level.max(self.active[&tenant].served);
    }

    /// The tokens that were counted for `tenant` since this was last asked.
    pub fn report(&mut self, tenant: TenantId) -> u32 {
        std::mem::take(&mut self.state(tenant).unreported).try_into().unwrap_or(u32::MAX)
    }

    /// Divides a step's prompt tokens. `wanted` has what each tenant that awaits a first token could use, which is nothing
    /// while its pages load. It is left with what each gets.
    ///
    /// A tenant that is a whole step ahead gets only short steps, so that another's first token does not wait for a long
    /// one. It is left out of a step that the other has rows in, but never of two in a row, which bounds what that costs.
    pub fn divide(&mut self, wanted: &mut BTreeMap<TenantId, usize>, now: Tick) {
        let mut order: Vec<_> = wanted.iter_mut().map(|(&tenant, tokens)| (self.served(tenant), tokens)).collect();
        order.sort_by_key(|&(served, _)| served);
        let recent =
            self.active.iter().filter(|(_, it)| now < it.last_arrival + RECENT).map(|(&it, _)| self.served(it));
        let least = order.first().map_or(0, |&(least, _)| least);
        let [ahead, cut_at] = [recent.fold(least, u64::min), least].map(|least| least + self.chunk_tokens as u64);
        let (mut room, may_cut) = (self.chunk_tokens, !std::mem::take(&mut self.was_cut_short));
        for (served, tokens) in order {
            let is_left_out = may_cut && served >= cut_at && (1..self.chunk_tokens).contains(&room);
            self.was_cut_short |= is_left_out;
            let most = if served >= ahead { room.min(self.chunk_tokens.div_ceil(AHEAD_PART)) } else { room };
            *tokens = if is_left_out { 0 } else { most.min(*tokens) };
            room -= *tokens;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: usize = 512;

    fn two_tenants() -> (Tenants, [TenantId; 2]) {
        let (mut tenants, ids) = (Tenants::new(STEP), [TenantId(1), TenantId(2)]);
        for tenant in ids {
            tenants.arrive(Owner { tenant, limit: None }, Tick::ZERO);
        }
        (tenants, ids)
    }

    #[test]
    fn only_the_work_of_a_tenant_that_has_stayed_busy_is_reported() {
        let (mut tenants, ids) = two_tenants();
        tenants.arrive(Owner { tenant: ids[0], limit: None }, Tick::ZERO);
        for tenant in ids {
            tenants.charge(tenant, 900);
            tenants.leave(tenant);
        }
        assert_eq!(ids.map(|tenant| tenants.report(tenant)), [900, 0]);
        assert_eq!(tenants.report(ids[0]), 0);
    }

    #[test]
    fn a_report_puts_a_tenant_behind_another_only_if_it_has_had_more() {
        let (mut tenants, [quiet, flood]) = two_tenants();
        tenants.charge(flood, 100 * STEP);
        let first_in_a_step = |tenants: &mut Tenants| {
            let mut wanted = BTreeMap::from([(quiet, STEP), (flood, STEP)]);
            tenants.divide(&mut wanted, Tick::ZERO);
            wanted.into_iter().max_by_key(|&(_, tokens)| tokens).unwrap().0
        };
        tenants.charge_reported(quiet, 50 * STEP as u32);
        assert_eq!(first_in_a_step(&mut tenants), quiet);
        tenants.charge_reported(quiet, 60 * STEP as u32);
        assert_eq!(first_in_a_step(&mut tenants), flood);
    }
}
