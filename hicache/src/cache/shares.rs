//! The part of a cache that keeps one tenant from pushing out another's pages.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::PrefixCache;
use crate::{Lease, Owner, Shares, TenantId};

/// Cached pages keep running requests out of at most one part in so many of the pool.
const PROTECTED_PART: usize = 4;

impl PrefixCache {
    /// Says which tenants are active from now on.
    pub fn set_shares(&mut self, shares: &Arc<Shares>) {
        self.tree.victims.set_shares(shares);
        self.independent.iter_mut().for_each(|independent| independent.victims.set_shares(shares));
    }

    /// Counts toward each tenant's share the unsealed pages of its `tables`, and the pages that a `newcomer` is about to take.
    pub fn count_unsealed<'a>(
        &mut self,
        tables: impl Iterator<Item = (TenantId, &'a Lease)>,
        newcomer: Option<(TenantId, usize)>,
    ) {
        let mut unsealed = BTreeMap::from_iter(newcomer);
        for (tenant, lease) in tables {
            *unsealed.entry(tenant).or_default() += self.len(lease) - self.sealed(lease);
        }
        self.tree.victims.set_unsealed(unsealed);
    }

    /// The owner of the table's sealed pages.
    pub fn owner(&self, lease: &Lease) -> Owner {
        let tenant = self.tables[lease.0].sealed.first().map(|&node| self.tree[node].tenant);
        self.tree.victims.shares().owner(tenant.unwrap_or_default())
    }

    /// How many cached pages `tenant` should leave for the sake of other tenants.
    pub fn protected_from(&mut self, tenant: TenantId) -> usize {
        self.tree.victims.protected_from(tenant).min(self.pool.total() / PROTECTED_PART)
    }
}
