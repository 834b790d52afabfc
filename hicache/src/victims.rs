//! The order in which a pool's sealed pages are evicted: by their tenant's [`Standing`], and then by the policy.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::node_id::NodeId;
use crate::{Shares, Standing, TenantId};

/// A page's class, the logical time of its last use, and its node. Pages of class 0 are of no worth to anybody, so they
/// go first whoever holds them.
pub(crate) type Place = (u32, u64, NodeId);

/// A tenant's first victim: whether it is of any worth, its tenant's standing, and its place.
type Head = (bool, Standing, Place);

/// One tenant's sealed pages.
#[derive(Default)]
pub(crate) struct Holding {
    pub pages: usize,
    /// How many of those are under a lease.
    pub pinned: usize,
    /// Those that can be evicted now.
    pub order: BTreeSet<Place>,
    /// Whether the fields below have yet to follow those above.
    is_stale: bool,
    head: Option<Head>,
    /// Its unpinned pages within its protected share.
    protected: usize,
}

pub(crate) struct Victims {
    pool_pages: usize,
    shares: Arc<Shares>,
    holdings: BTreeMap<TenantId, Holding>,
    /// The pages that each tenant's requests are filling or are about to take. They count toward its standing.
    unsealed: BTreeMap<TenantId, usize>,
    stale: Vec<TenantId>,
    heads: BTreeSet<Head>,
    /// The sum of the holdings' `protected`.
    protected: usize,
}

impl Victims {
    pub fn new(pool_pages: usize) -> Self {
        let (shares, holdings, unsealed, stale, heads) = Default::default();
        Self { pool_pages, shares, holdings, unsealed, stale, heads, protected: 0 }
    }

    pub fn shares(&self) -> &Shares {
        &self.shares
    }

    pub fn set_shares(&mut self, shares: &Arc<Shares>) {
        self.shares = Arc::clone(shares);
        self.stale = self.holdings.keys().copied().collect();
        self.unsealed.clear();
    }

    pub fn set_unsealed(&mut self, unsealed: BTreeMap<TenantId, usize>) {
        let before = std::mem::take(&mut self.unsealed);
        for tenant in before.keys().chain(unsealed.keys()).filter(|it| before.get(it) != unsealed.get(it)) {
            self.of(*tenant);
        }
        self.unsealed = unsealed;
    }

    /// A tenant's holding, to be changed.
    #[inline]
    pub fn of(&mut self, tenant: TenantId) -> &mut Holding {
        let holding = self.holdings.entry(tenant).or_default();
        if !std::mem::replace(&mut holding.is_stale, true) {
            self.stale.push(tenant);
        }
        holding
    }

    /// The next page to be evicted.
    pub fn first(&mut self) -> Option<NodeId> {
        let place = if self.holdings.len() == 1 {
            self.holdings.values().next()?.order.first()
        } else {
            self.refresh();
            self.heads.first().map(|(.., place)| place)
        };
        place.map(|&(.., node)| node)
    }

    /// The unpinned pages that other tenants than `tenant` hold within their protected shares.
    pub fn protected_from(&mut self, tenant: TenantId) -> usize {
        self.refresh();
        self.protected - self.holdings.get(&tenant).map_or(0, |own| own.protected)
    }

    fn refresh(&mut self) {
        while let Some(tenant) = self.stale.pop() {
            let Some(holding) = self.holdings.get_mut(&tenant) else { continue };
            if let Some(head) = holding.head {
                self.heads.remove(&head);
            }
            let held = holding.pages + self.unsealed.get(&tenant).unwrap_or(&0);
            let standing = self.shares.standing(tenant, held, self.pool_pages);
            holding.head = holding.order.first().map(|&place| (place.0 > 0, standing, place));
            self.heads.extend(holding.head);
            let kept = holding.pages.min(self.shares.protected(tenant, self.pool_pages));
            self.protected -= holding.protected;
            holding.protected = kept.saturating_sub(holding.pinned);
            self.protected += holding.protected;
            holding.is_stale = false;
            if holding.pages == 0 {
                self.holdings.remove(&tenant);
            }
        }
    }
}
