//! The order in which a folder's pages are evicted: by their tenant's [`Standing`], and then by their last use.
//!
//! A tenant's page has its owner in an extended attribute. On a file system without those, all pages count as one tenant's.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::Path;
use std::time::SystemTime;

use baton_hicache::{ACTIVE_PERIOD, Owner, Shares, Standing, TenantId};
use rustix::fs::{XattrFlags, lgetxattr, lsetxattr};

use super::Recency;
use super::page_dir::Entry;

/// The tenant's id, and then its limit as an f32, where 0 is none. Both are little-endian.
const OWNER_ATTRIBUTE: &str = "user.baton.owner";
/// A scan keeps one page in this many as an eviction victim, and at least `MIN_VICTIMS`.
const VICTIM_SHARE: usize = 8;
const MIN_VICTIMS: usize = 64;

/// A page as a scan found it.
#[derive(Clone, Copy)]
pub(super) struct ScannedPage {
    pub entry: Entry,
    pub recency: Recency,
    pub bytes: u64,
    pub owner: Owner,
}

pub(super) fn set_owner(path: &Path, Owner { tenant, limit }: Owner) {
    if tenant != TenantId::default() {
        let value = [&tenant.0.to_le_bytes()[..], &limit.unwrap_or(0.0).to_le_bytes()].concat();
        // A page without an owner is still a good page.
        let _ = lsetxattr(path, OWNER_ATTRIBUTE, &value, XattrFlags::empty());
    }
}

pub(super) fn owner_of(path: &Path) -> Owner {
    let mut value = [0; 12];
    let _ = lgetxattr(path, OWNER_ATTRIBUTE, &mut value[..]);
    let [tenant @ .., a, b, c, d] = value;
    let limit = Some(f32::from_le_bytes([a, b, c, d])).filter(|&limit| limit > 0.0);
    Owner { tenant: TenantId(u64::from_le_bytes(tenant)), limit }
}

/// The pages to evict before the next scan, with the first to go last.
pub(super) fn victims(mut pages: Vec<ScannedPage>) -> Vec<ScannedPage> {
    pages.sort_unstable_by_key(|page| (page.recency, page.entry));
    let (total, active_since) = (pages.iter().map(|page| page.bytes).sum::<u64>(), SystemTime::now() - ACTIVE_PERIOD);
    // Collecting keeps each tenant's last limit, which is its newest page's.
    let shares: Shares = pages.iter().filter(|page| page.recency.0 > active_since).map(|page| page.owner).collect();
    let mut newer_bytes = HashMap::<TenantId, u64>::new();
    // A protected page goes only if its tenant holds the most, so a tenant that writes makes room from its own pages.
    let mut place = |page: &ScannedPage| {
        let held = newer_bytes.entry(page.owner.tenant).or_default();
        *held += page.bytes;
        let standing = shares.standing(page.owner.tenant, *held as usize, total as usize);
        (Reverse(standing), if standing == Standing::Protected { *held } else { 0 })
    };
    let mut ranked: Vec<_> = pages.iter().rev().map(|page| (place(page), page)).collect();
    ranked.sort_by_key(|&(place, _)| place);
    let batch = (pages.len() / VICTIM_SHARE).max(MIN_VICTIMS).min(pages.len());
    ranked[ranked.len() - batch..].iter().map(|&(_, page)| *page).collect()
}
