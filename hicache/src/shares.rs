//! How tenants share a tier that is full. A tier that has room keeps everybody's pages.

use std::collections::BTreeMap;
use std::time::Duration;

use baton_request::Namespace;
use serde::{Deserialize, Serialize};

/// A tenant counts as active for this long after its last request.
pub const ACTIVE_PERIOD: Duration = Duration::from_secs(600);

/// A digest of a tenant's name. All clients that belong to no tenant have the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct TenantId(pub u64);

impl TenantId {
    /// The tenant of `namespace`.
    pub fn of(namespace: &Namespace) -> Self {
        let digest = |name: &str| blake3::derive_key("baton tenant id v1", name.as_bytes());
        Self(namespace.tenant().map_or(0, |name| u64::from_le_bytes(digest(name).as_chunks().0[0])))
    }
}

/// The tenant that pages belong to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    /// Who it is.
    pub tenant: TenantId,
    /// Its limit on each tier, as a fraction.
    pub limit: Option<f32>,
}

/// Whose pages are evicted first. The eviction policy decides among those of one standing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Standing {
    /// The tenant holds more than its limit.
    OverLimit,
    /// It holds more than an equal share, or is not active.
    Unprotected,
    /// It is active, and holds no more than an equal share.
    Protected,
}

/// The active tenants, and their limits.
#[derive(Clone, Debug, Default)]
pub struct Shares(BTreeMap<TenantId, Option<f32>>);

impl FromIterator<Owner> for Shares {
    fn from_iter<T: IntoIterator<Item = Owner>>(active: T) -> Self {
        Self(active.into_iter().map(|Owner { tenant, limit }| (tenant, limit)).collect())
    }
}

impl Shares {
    /// The standing of a tenant that holds `held` of a tier's `total`, in any unit.
    pub fn standing(&self, tenant: TenantId, held: usize, total: usize) -> Standing {
        if self.owner(tenant).limit.is_some_and(|limit| held > part(limit, total)) {
            Standing::OverLimit
        } else if held > self.protected(tenant, total) {
            Standing::Unprotected
        } else {
            Standing::Protected
        }
    }

    /// How much of `total` no other tenant takes from `tenant`.
    pub(crate) fn protected(&self, tenant: TenantId, total: usize) -> usize {
        self.0.get(&tenant).map_or(0, |limit| limit.map_or(total, |it| part(it, total)).min(total / self.0.len()))
    }

    pub(crate) fn owner(&self, tenant: TenantId) -> Owner {
        Owner { tenant, limit: self.0.get(&tenant).copied().flatten() }
    }
}

fn part(fraction: f32, total: usize) -> usize {
    (f64::from(fraction) * total as f64).round() as usize
}
