use baton_request::Namespace;

use super::*;
use crate::{KeyChain, KeyRoot};

/// With one token to a page.
fn keys(tokens: &[u32]) -> Vec<PageKey> {
    let mut chain = KeyChain::new(&KeyRoot::new([]), &Namespace::default(), 1);
    chain.extend(tokens);
    chain.keys().to_vec()
}

fn compute(cache: &mut Cache, tokens: &[u32]) -> Lease {
    let keys = keys(tokens);
    let lease = cache.open(&keys, keys.len()).expect("it fits");
    cache.seal(&lease, &keys[cache.sealed(&lease)..]);
    lease
}

fn warm(cache: &mut Cache, tokens: &[u32]) {
    let lease = compute(cache, tokens);
    cache.release(lease);
}

#[test]
fn only_sealed_pages_can_be_found() {
    let mut cache = Cache::new(&[4], Eviction::Lru);
    let keys = keys(&[1, 2, 3]);
    let lease = cache.open(&keys, 3).unwrap();
    assert_eq!(cache.probe(&keys), 0);
    cache.seal(&lease, &keys[..2]);
    assert_eq!(cache.probe(&keys), 2);
    cache.release(lease);
    assert_eq!(cache.counts(), PageCounts { total: 4, free: 2, cached: 2, held: 0 });
}

#[test]
fn the_least_recently_used_prefix_is_evicted_from_its_end() {
    let mut cache = Cache::new(&[6], Eviction::Lru);
    warm(&mut cache, &[1, 2, 3]);
    warm(&mut cache, &[4, 5, 6]);
    warm(&mut cache, &[1, 2, 3]);
    warm(&mut cache, &[7, 8]);
    assert_eq!([[1, 2, 3], [4, 5, 6]].map(|tokens| cache.probe(&keys(&tokens))), [3, 1]);
    assert_eq!(cache.take_evicted(), [keys(&[4, 5, 6])[2], keys(&[4, 5])[1]]);
}

#[test]
fn a_table_that_does_not_fit_evicts_nothing() {
    let mut cache = Cache::new(&[4], Eviction::Lru);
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
    let mut cache = Cache::new(&[2, 2], Eviction::Lru);
    let request = cache.open(&[], 2).unwrap();
    let step = cache.share(&request);
    cache.release(request);
    cache.flush();
    assert!(cache.open(&[], 1).is_none());
    assert_eq!(cache.counts().held, 4);
    cache.release(step);
    assert_eq!(cache.counts().free, 4);
}

#[test]
fn a_duplicate_page_is_given_up_only_when_nobody_else_may_be_using_it() {
    let mut cache = Cache::new(&[4], Eviction::Lru);
    let keys = keys(&[1, 2]);
    let [first, second] = [(); 2].map(|()| cache.open(&keys, 2).unwrap());
    cache.seal(&first, &keys);
    cache.seal(&second, &keys);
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
fn the_scratch_page_is_never_given_out() {
    let mut cache = Cache::new(&[3], Eviction::Lru);
    let lease = cache.open(&[], 3).unwrap();
    assert!(!cache.pages(&lease, 0..3)[0].contains(&PageId::SCRATCH));
    cache.release(lease);
}

#[test]
fn each_policy_evicts_its_own_choice() {
    // Used twice, three times, twice and once, in that order.
    let history = [1, 1, 2, 2, 2, 3, 3, 4];
    for (eviction, order) in
        [(Eviction::Lru, [1, 2, 3, 4]), (Eviction::Lfu, [4, 1, 3, 2]), (Eviction::Slru, [4, 1, 2, 3])]
    {
        let mut cache = Cache::new(&[4], eviction);
        history.iter().for_each(|&token| warm(&mut cache, &[token]));
        cache.flush();
        assert_eq!(cache.take_evicted(), order.map(|token| keys(&[token])[0]), "{eviction:?}");
    }
}

#[test]
fn touching_makes_a_prefix_recent_and_holding_or_probing_does_not() {
    let mut cache = Cache::new(&[3], Eviction::Lru);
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
    let mut cache = Cache::new(&[3], Eviction::Lru);
    warm(&mut cache, &[1, 2, 3]);
    assert_eq!(cache.evict_saved(2), Some(keys(&[1, 2, 3])));
    assert_eq!(cache.free(), 0);
    assert_eq!((cache.evict_saved(2), cache.free()), (None, 2));
}
