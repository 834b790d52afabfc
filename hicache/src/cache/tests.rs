use baton_request::Namespace;

use super::*;
use crate::{KeyChain, KeyRoot, Retention};

const WINDOW: usize = 1;

fn full_cache(pages: usize, eviction: EvictionPolicy) -> PrefixCache {
    PrefixCache::new(&CacheGroups::new(1, [Retention::Full]), &[pages], eviction)
}

/// The keys of `tokens`, with one token to a page.
pub(super) fn keys(tokens: &[u32]) -> Vec<PageKey> {
    let mut chain = KeyChain::new(&KeyRoot::new([]), &Namespace::default(), 1);
    chain.extend(tokens);
    chain.keys().to_vec()
}

fn compute(cache: &mut PrefixCache, tokens: &[u32]) -> Lease {
    let keys = keys(tokens);
    let lease = cache.open(&keys, keys.len()).expect("it fits");
    cache.seal(&lease, &keys[cache.sealed(&lease)..], TenantId::default());
    lease
}

fn warm(cache: &mut PrefixCache, tokens: &[u32]) {
    let lease = compute(cache, tokens);
    cache.release(lease);
}

#[test]
fn only_sealed_pages_can_be_found() {
    let mut cache = full_cache(4, EvictionPolicy::Lru);
    let keys = keys(&[1, 2, 3]);
    let lease = cache.open(&keys, 3).unwrap();
    assert_eq!(cache.probe(&keys), 0);
    cache.seal(&lease, &keys[..2], TenantId::default());
    assert_eq!(cache.probe(&keys), 2);
    cache.release(lease);
    assert_eq!(cache.counts(), PageCounts { total: 4, free: 2, cached: 2, held: 0 });
}

#[test]
fn the_least_recently_used_prefix_is_evicted_from_its_end() {
    let mut cache = full_cache(6, EvictionPolicy::Lru);
    warm(&mut cache, &[1, 2, 3]);
    warm(&mut cache, &[4, 5, 6]);
    warm(&mut cache, &[1, 2, 3]);
    warm(&mut cache, &[7, 8]);
    assert_eq!([[1, 2, 3], [4, 5, 6]].map(|tokens| cache.probe(&keys(&tokens))), [3, 1]);
    assert_eq!(cache.take_evicted(), [keys(&[4, 5, 6])[2], keys(&[4, 5])[1]]);
}

#[test]
fn a_table_that_does_not_fit_evicts_nothing() {
    let mut cache = full_cache(4, EvictionPolicy::Lru);
    warm(&mut cache, &[1, 2]);
    let other = compute(&mut cache, &[9]);
    assert!(cache.open(&keys(&[1, 2]), 4).is_none());
    assert_eq!([&[1, 2], &[9, 1]].map(|tokens| cache.room_for(&keys(tokens))), [3, 4]);
    assert!(!cache.grow(&other, 5));
    assert_eq!(cache.counts(), PageCounts { total: 4, free: 1, cached: 2, held: 1 });
    cache.release(other);
}

#[test]
fn pages_stay_held_until_the_last_lease_ends() {
    let mut cache = full_cache(2, EvictionPolicy::Lru);
    let request = cache.open(&[], 2).unwrap();
    let step = cache.share(&request);
    cache.release(request);
    cache.flush();
    assert!(cache.open(&[], 1).is_none());
    assert_eq!(cache.counts().held, 2);
    cache.release(step);
    assert_eq!(cache.counts().free, 2);
}

#[test]
fn a_duplicate_page_is_given_up_only_when_nobody_else_may_be_using_it() {
    let mut cache = full_cache(4, EvictionPolicy::Lru);
    let keys = keys(&[1, 2]);
    let [first, second] = [(); 2].map(|()| cache.open(&keys, 2).unwrap());
    cache.seal(&first, &keys, TenantId::default());
    cache.seal(&second, &keys, TenantId::default());
    let step = cache.share(&second);
    cache.drop_duplicates(&second);
    assert_ne!(cache.pages(&first, 0..2), cache.pages(&second, 0..2));
    cache.release(step);
    cache.drop_duplicates(&second);
    assert_eq!(cache.pages(&first, 0..2), cache.pages(&second, 0..2));
    assert_eq!(cache.counts(), PageCounts { total: 4, free: 2, cached: 0, held: 2 });
    cache.release(first);
    cache.release(second);
}

#[test]
fn one_seal_shares_the_pages_that_the_tree_has_and_adds_the_rest() {
    let mut cache = full_cache(6, EvictionPolicy::Lru);
    let keys = keys(&[1, 2, 3, 4]);
    let lease = cache.open(&keys, 4).unwrap();
    warm(&mut cache, &[1, 2]);
    cache.seal(&lease, &keys[..1], TenantId::default());
    cache.seal(&lease, &keys[1..], TenantId::default());
    assert_eq!(cache.keys(&lease), keys);
    cache.release(lease);
    assert_eq!(cache.counts(), PageCounts { total: 6, free: 2, cached: 4, held: 0 });
    assert!(keys.iter().all(|key| cache.contains(key)));
    assert_eq!(cache.audit(), Vec::<String>::new());
    cache.flush();
    assert!(!keys.iter().any(|key| cache.contains(key)));
}

#[test]
fn the_scratch_page_is_never_given_out() {
    let mut cache = full_cache(3, EvictionPolicy::Lru);
    let lease = cache.open(&[], 3).unwrap();
    assert!(!cache.pages(&lease, 0..3)[0].contains(&PageId::SCRATCH));
    cache.release(lease);
}

#[test]
fn each_policy_evicts_its_own_choice() {
    // Used twice, three times, twice and once, in that order.
    let history = [1, 1, 2, 2, 2, 3, 3, 4];
    for (eviction, order) in
        [(EvictionPolicy::Lru, [1, 2, 3, 4]), (EvictionPolicy::Lfu, [4, 1, 3, 2]), (EvictionPolicy::Slru, [4, 1, 2, 3])]
    {
        let mut cache = full_cache(4, eviction);
        history.iter().for_each(|&token| warm(&mut cache, &[token]));
        cache.flush();
        assert_eq!(cache.take_evicted(), order.map(|token| keys(&[token])[0]), "{eviction:?}");
    }
}

#[test]
fn touching_makes_a_prefix_recent_and_holding_or_probing_does_not() {
    let mut cache = full_cache(3, EvictionPolicy::Lru);
    [1, 2, 3].iter().for_each(|&token| warm(&mut cache, &[token]));
    cache.touch(&keys(&[1]));
    let held = cache.hold(&keys(&[2]));
    cache.release(held);
    assert_eq!((cache.probe(&keys(&[2])), cache.probe_reused(&keys(&[2]))), (1, 0));
    cache.flush();
    assert_eq!(cache.take_evicted(), [2, 3, 1].map(|token| keys(&[token])[0]));
}

#[test]
fn a_write_back_tier_is_offered_a_victims_whole_path_once() {
    let mut cache = full_cache(3, EvictionPolicy::Lru);
    warm(&mut cache, &[1, 2, 3]);
    assert_eq!(cache.evict_saved(2), Some(keys(&[1, 2, 3])));
    assert_eq!(cache.free(), 0);
    assert_eq!((cache.evict_saved(2), cache.free()), (None, 2));
}

/// A window of two pages before a token's own.
fn windowed(window_pages: usize) -> PrefixCache {
    PrefixCache::new(
        &CacheGroups::new(1, [Retention::Full, Retention::Window(3)]),
        &[64, window_pages],
        EvictionPolicy::Lru,
    )
}

/// Computes `tokens` a page at a time, and gives the most window pages that it held.
fn warm_sliding(cache: &mut PrefixCache, tokens: &[u32], landmarks: &[usize]) -> usize {
    let keys = keys(tokens);
    let hit = cache.hit(&keys);
    let lease = cache.open(&keys[..hit], keys.len()).unwrap();
    let step = |page: usize| {
        assert!(cache.cover_needed(&lease, page, 0..page + 1));
        let held = cache.group_counts().of_windows().held;
        cache.seal(&lease, &keys[page..=page], TenantId::default());
        cache.release_unneeded(&lease, false, landmarks);
        held
    };
    let most = (hit..keys.len()).map(step).max().unwrap_or(0);
    cache.release(lease);
    assert_eq!(cache.audit(), [""; 0]);
    most
}

#[test]
fn a_hit_ends_at_the_last_boundary_that_has_its_window() {
    let (mut cache, tokens) = (windowed(5), Vec::from_iter(0..20));
    assert_eq!(warm_sliding(&mut cache, &tokens, &[]), 3);
    let keys = keys(&tokens);
    assert_eq!([20, 17, 16, 3].map(|len| cache.hit(&keys[..len])), [20, 17, 0, 0]);
    assert_eq!((cache.probe(&keys), cache.reach(&keys[..16], 16, 16), cache.reach(&keys, 16, 0)), (20, 16, 14));
}

#[test]
fn a_recomputed_window_revives_its_tombstones_and_a_landmark_outlives_what_was_passed_through() {
    let (mut cache, tokens) = (windowed(8), Vec::from_iter(0..20));
    warm_sliding(&mut cache, &tokens, &[]);
    assert_eq!(cache.hit(&keys(&tokens[..6])), 0);
    warm_sliding(&mut cache, &[&tokens[..6], &[50; 20]].concat(), &[6]);
    assert_eq!([6, 20].map(|len| cache.hit(&keys(&tokens[..len]))), [6, 20]);
    assert_eq!(cache.counts().cached, 40);
    cache.flush();
    assert_eq!(cache.group_counts().of_windows().free, 8);
}

#[test]
fn a_round_gives_each_cached_page_once_and_passes_over_leases_and_tombstones() {
    let mut cache = windowed(3);
    warm_sliding(&mut cache, &[1, 2, 3, 4, 5, 6, 7], &[]);
    let leased = cache.hold(&keys(&[1, 2]));
    cache.start_round();
    let mut seen = Vec::new();
    while let Some(sweep) = Some(cache.sweep(2)).filter(|sweep| !sweep.pages.is_empty()) {
        assert!(sweep.pages.len() <= 2);
        seen.extend(sweep.pages.iter().map(|(key, block)| (*key, block[WINDOW].is_real())));
        sweep.leases.into_iter().for_each(|lease| cache.release(lease));
    }
    let keys = keys(&[1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(seen, [5, 6, 3, 4, 1, 2, 0].map(|at| (keys[at], at >= 4)));
    cache.release(leased);
}

#[test]
fn a_condemned_page_and_its_descendants_vanish_at_once_and_are_freed_after_their_leases() {
    let mut cache = full_cache(16, EvictionPolicy::Lfu);
    [&[1, 2, 3, 4][..], &[1, 2, 5], &[1, 6]].iter().for_each(|tokens| warm(&mut cache, tokens));
    let (longer, user) = (keys(&[1, 2, 5, 7]), cache.open(&keys(&[1, 2, 5]), 4).unwrap());
    cache.condemn(&longer[1]);
    assert_eq!((cache.take_evicted().len(), cache.probe(&longer), cache.probe(&keys(&[1, 6]))), (4, 1, 2));
    warm(&mut cache, &[1, 2, 5]);
    assert!(cache.is_tainted(&user) && !cache.seal(&user, &longer[3..], TenantId::default()));
    cache.release(user);
    assert_eq!((cache.probe(&longer), cache.counts().cached, cache.take_evicted().len()), (3, 4, 0));
    assert_eq!(cache.audit(), [""; 0]);
}

#[test]
fn an_audit_names_a_page_that_the_pool_and_the_tree_disagree_on() {
    let mut cache = full_cache(4, EvictionPolicy::Lru);
    warm(&mut cache, &[1, 2]);
    cache.pool.give_back(PageId(2));
    assert_eq!(cache.audit(), ["page 2 of group 0 is free in generation 1, which no owner accounts for"]);
}
