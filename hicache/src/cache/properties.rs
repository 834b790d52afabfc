//! Seeded random use of a cache, under several lists of groups, against a record of what each page was filled with.

use std::collections::HashMap;

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

use super::tests::keys;
use super::*;
use crate::Retention::{self, Full, Snapshot, Window};

const LONGEST: usize = 10;

struct Rig {
    cache: PrefixCache,
    /// What each page of each group was last filled with.
    contents: HashMap<(usize, PageId), PageKey>,
    /// Each sequence's table, its keys, and the boundary that it has reached.
    sequences: Vec<(Lease, Vec<PageKey>, usize)>,
    /// Hits that an independent group made shorter than the tree's prefix.
    shortened_hits: usize,
}

impl Rig {
    /// The pages that the token at `boundary` reads, in each group. A page has one token.
    fn visible(&self, boundary: usize) -> impl Iterator<Item = (usize, usize)> {
        self.cache.groups.retentions().iter().enumerate().flat_map(move |(group, retention)| {
            let visible = if *retention == Snapshot { 2 } else { retention.visible_tokens() };
            ((boundary + 1).saturating_sub(visible)..boundary).map(move |page| (group, page))
        })
    }

    fn admit(&mut self, keys: Vec<PageKey>) {
        let path: Vec<NodeId> = self.cache.tree.path(&keys).collect();
        let has = |(group, page): (usize, usize)| {
            self.cache.independent_group(group).is_none_or(|it| it.page_of(path[page]).is_some())
        };
        let hit = self.cache.hit(&keys);
        assert_eq!(Some(hit), (0..=path.len()).rfind(|&boundary| self.visible(boundary).all(has)));
        assert_eq!(self.cache.reach(&keys[..hit], hit, 0), hit);
        self.shortened_hits += usize::from(hit < path.len());
        if let Some(lease) = self.cache.open(&keys[..hit], keys.len()) {
            assert!(self.cache.cover_needed(&lease, hit, 0..hit));
            self.sequences.push((lease, keys, hit));
        }
    }

    /// Computes a sequence's next page, after reading all that it can see. Says whether it could.
    fn step(&mut self, sequence: usize) -> bool {
        let (lease, keys, next) = &self.sequences[sequence];
        let next = *next;
        for (group, page) in self.visible(next) {
            assert_eq!(self.contents.get(&(group, self.cache.block(lease, page)[group])), Some(&keys[page]));
        }
        if next == keys.len() || !self.cache.cover(lease, next..next + 1) {
            return false;
        }
        self.contents.extend(self.cache.block(lease, next).into_iter().enumerate().map(|place| (place, keys[next])));
        self.cache.seal(lease, &keys[next..=next], TenantId::default());
        self.cache.drop_duplicates(lease);
        self.cache.release_unneeded(lease, false, &[keys.len()]);
        self.sequences[sequence].2 += 1;
        true
    }
}

/// Returns how many hits were shortened.
fn run(retentions: &[Retention], seed: u64) -> usize {
    let (rng, groups) = (&mut SmallRng::seed_from_u64(seed), CacheGroups::new(1, retentions.iter().copied()));
    let size = |group| if groups.is_independent(group) { rng.random_range(6..16) } else { 3 * LONGEST };
    let pages: Vec<usize> = groups.all().map(size).collect();
    let cache = PrefixCache::new(&groups, &pages, EvictionPolicy::Lru);
    let mut rig = Rig { cache, contents: HashMap::new(), sequences: Vec::new(), shortened_hits: 0 };
    for _ in 0..300 {
        let tokens: Vec<u32> = (0..rng.random_range(1..=LONGEST)).map(|_| rng.random_bool(0.15).into()).collect();
        let sequence = rng.random_range(0..3);
        if rng.random_bool(0.01) {
            rig.cache.condemn(&keys(&tokens)[tokens.len() - 1]);
        } else if sequence >= rig.sequences.len() {
            rig.admit(keys(&tokens));
        } else if !rig.step(sequence) || rng.random_bool(0.05) {
            rig.cache.release(rig.sequences.swap_remove(sequence).0);
        }
        assert_eq!(rig.cache.audit(), [""; 0], "{retentions:?}, seed {seed}");
    }
    rig.sequences.into_iter().for_each(|(lease, ..)| rig.cache.release(lease));
    rig.cache.flush();
    assert_eq!(Vec::from_iter(rig.cache.group_counts().iter().map(|counts| counts.free)), pages);
    rig.shortened_hits
}

#[test]
fn a_hit_is_the_longest_boundary_with_every_groups_data_and_every_page_comes_back() {
    for retentions in [
        &[Full][..],
        &[Full, Full],
        &[Full, Window(3)],
        &[Full, Full, Window(2), Window(5)],
        &[Full, Snapshot, Window(3)],
    ] {
        let shortened_hits: usize = (0..40).map(|seed| run(retentions, seed)).sum();
        assert_eq!(shortened_hits > 0, retentions.iter().any(|&retention| retention != Full), "{retentions:?}");
    }
}
