//! A store that is damaged, slow or absent is a miss, and is used again once it works.

use std::sync::mpsc::TryRecvError;

use baton_storage::{Location, Scrubbed};

use crate::rig::{Rank, chain, eventually, model, split, wide_model};
use crate::stores::{Kind, State, Store};

on_every_store!(
    a_damaged_page_is_counted_removed_and_saved_again,
    a_scrub_removes_what_is_damaged_and_nothing_else,
    a_forgotten_page_goes_both_whole_and_in_parts_and_can_be_saved_again,
    one_round_mends_a_chain_with_many_faults,
    a_damaged_part_is_a_miss_only_for_the_ranks_that_need_it,
    an_object_of_a_later_version_is_a_miss_and_is_left_alone,
    a_stalled_load_delays_no_other_and_writes_nothing_once_fenced,
    a_stalled_load_ends_by_itself,
    dropping_the_storage_ends_a_stalled_load,
    a_store_that_has_gone_is_a_miss_until_it_is_back,
    a_silent_store_holds_no_lease_and_is_used_again_when_it_answers,
);

/// `object` after `change`, with a digest that fits again.
fn resealed(object: &[u8], change: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut content = object[..object.len() - 32].to_vec();
    change(&mut content);
    [&content[..], blake3::hash(&content).as_bytes()].concat()
}

/// Every kind of damage to the object `good`. `other` is the next page's.
fn faults(good: Vec<u8>, other: Vec<u8>) -> Vec<(&'static str, Vec<u8>)> {
    let flipped = |at: usize| [&good[..at], &[good[at] ^ 4], &good[at + 1..]].concat();
    vec![
        ("empty", vec![]),
        ("cut short", good[..good.len() / 2].to_vec()),
        ("one byte too long", [&good[..], &[0]].concat()),
        ("far too long", [good.clone(), vec![0; 3 << 20]].concat()),
        ("zeros", vec![0; good.len()]),
        ("a bit of the version", flipped(8)),
        ("a bit of a tile", flipped(good.len() / 2)),
        ("a bit of the digest", flipped(good.len() - 1)),
        ("another page", other.clone()),
        ("another page's tiles", resealed(&other, |content| content[..48].copy_from_slice(&good[..48]))),
        ("a bad tile under a good digest", resealed(&good, |content| content[good.len() / 2] ^= 1)),
        ("a tile too few under a good digest", resealed(&good, |content| content.truncate(content.len() - 128))),
        ("half a header under a good digest", resealed(&good, |content| content.truncate(60))),
        ("sizes that overflow under a good digest", resealed(&good, |content| content[48..80].fill(0xff))),
    ]
}

fn a_scrub_removes_what_is_damaged_and_nothing_else(store: Store) {
    let (rank, keys, wide) = (Rank::whole(&store), chain("", 200), wide_model(1));
    rank.save(&keys);
    split(&wide, 2, 1).iter().for_each(|own| Rank::new(&store, own, &wide, None).save(&chain("other", 60)));
    let object = |page: usize| store.get(&keys[page], "all").unwrap();
    let kinds = faults(object(0), object(1)).len();
    for (page, key) in keys[..kinds].iter().enumerate() {
        store.put(key, "all", &faults(object(page), object(page + 1))[page].1);
    }
    store.put(&keys[50], "l0-6h0-1", &object(50));
    store.put(&keys[51], "notes", b"theirs");
    store.put(&keys[199], "all", &resealed(&object(199), |content| content[8] = 2));

    let found = Scrubbed { sound: 319 - kinds as u64, damaged: kinds as u64 + 1, passed_over: 1 };
    assert_eq!([store.scrub().unwrap(), store.scrub().unwrap()], [found, Scrubbed { damaged: 0, ..found }]);
    assert_eq!((rank.load(&keys[kinds..]), store.get(&keys[51], "notes")), (199 - kinds, Some(b"theirs".into())));
    store.set(State::Gone);
    assert!(store.scrub().is_err());
}

fn a_damaged_page_is_counted_removed_and_saved_again(store: Store) {
    let (rank, keys) = (Rank::whole(&store), chain("", 3));
    rank.save(&keys);
    let faults = faults(store.get(&keys[1], "all").unwrap(), store.get(&keys[2], "all").unwrap());
    for (count, (fault, object)) in (1..).zip(faults) {
        store.put(&keys[1], "all", &object);
        assert_eq!((rank.load(&keys), rank.counter("pages_damaged")), (1, count), "{fault}");
        assert_eq!(rank.lookup(&keys), 1, "{fault}");
        rank.save(&keys);
        assert_eq!(rank.load(&keys), 3, "{fault}");
    }
    assert_eq!(rank.counter("errors"), 0);
}

fn a_forgotten_page_goes_both_whole_and_in_parts_and_can_be_saved_again(store: Store) {
    let (rank, keys) = (Rank::whole(&store), chain("", 1));
    rank.save(&keys);
    // Nobody writes a page that the store has, so the whole is set aside while the parts are saved.
    let whole = store.get(&keys[0], "all").unwrap();
    store.delete(&keys[0], "all");
    split(&model(), 3, 1).iter().for_each(|own| Rank::new(&store, own, &model(), None).save(&keys));
    store.put(&keys[0], "all", &whole);
    assert_eq!(store.scrub().unwrap().sound, 4);

    rank.storage.forget(keys.clone());
    assert_eq!(rank.load(&keys), 0);
    eventually("nothing is left of it", || store.scrub().is_ok_and(|found| found.sound == 0));
    eventually("it is no longer blocklisted", || {
        rank.save(&keys);
        rank.load(&keys) == 1
    });
}

fn one_round_mends_a_chain_with_many_faults(store: Store) {
    let (rank, keys) = (Rank::whole(&store), chain("", 40));
    rank.save(&keys);
    store.delete(&keys[9], "all");
    [2, 5, 39].iter().for_each(|&page| store.put(&keys[page], "all", b"torn"));
    assert_eq!((rank.lookup(&keys), rank.load(&keys[..9])), (9, 2));
    rank.save(&keys);
    assert_eq!(rank.load(&keys), 40);
}

fn a_damaged_part_is_a_miss_only_for_the_ranks_that_need_it(store: Store) {
    let keys = chain("", 1);
    let ranks: Vec<Rank> = split(&model(), 3, 1).iter().map(|own| Rank::new(&store, own, &model(), None)).collect();
    ranks.iter().for_each(|rank| rank.save(&keys));
    store.put(&keys[0], "l0-6h1-2", &store.get(&keys[0], "l0-6h0-1").unwrap());
    assert_eq!(ranks.iter().map(|rank| rank.load(&keys)).collect::<Vec<_>>(), [1, 0, 1]);
    assert_eq!(ranks[0].lookup(&keys), 0);
    ranks.iter().for_each(|rank| rank.save(&keys));
    assert_eq!(ranks.iter().map(|rank| rank.counter("pages_written")).collect::<Vec<_>>(), [1, 2, 1]);
    assert_eq!(Rank::whole(&store).load(&keys), 1);
}

fn an_object_of_a_later_version_is_a_miss_and_is_left_alone(store: Store) {
    let (rank, keys) = (Rank::whole(&store), chain("", 1));
    rank.save(&keys);
    let later = resealed(&store.get(&keys[0], "all").unwrap(), |content| content[8] = 2);
    store.put(&keys[0], "all", &later);
    assert_eq!((rank.load(&keys), rank.counter("pages_damaged")), (0, 0));
    rank.save(&keys);
    assert_eq!(store.get(&keys[0], "all"), Some(later));
}

fn a_stalled_load_delays_no_other_and_writes_nothing_once_fenced(store: Store) {
    let (rank, keys, others) = (Rank::whole(&store), chain("", 8), chain("other", 8));
    rank.save(&others);
    rank.save(&keys);
    store.set(State::AboutToStall);
    let stalled = rank.start_load(0, &keys);
    eventually("a read has stalled", || store.state() == State::Stalled);

    assert_eq!(rank.start_load(8, &others).wait(), 8);
    assert_eq!(stalled.count.try_recv(), Err(TryRecvError::Empty));
    rank.storage.fence(stalled.number);
    let count = stalled.wait();
    assert!(count < 8 && rank.arena.holds(0, &keys[..count]));
    assert_eq!(rank.counter("errors"), 0, "the fence ended it, not a deadline");

    rank.arena.blank(8);
    store.set(State::Working);
    assert_eq!(rank.start_load(8, &keys).wait(), 8);
    assert!(rank.arena.holds(8, &keys) && rank.arena.is_blank(8));
}

fn a_stalled_load_ends_by_itself(store: Store) {
    let (rank, keys) = (Rank::whole(&store), chain("", 1));
    rank.save(&keys);
    store.set(State::AboutToStall);
    assert_eq!((rank.load(&keys), rank.counter("errors")), (0, 1));
    assert_eq!(rank.load(&keys), 1);
}

fn dropping_the_storage_ends_a_stalled_load(store: Store) {
    let (rank, keys) = (Rank::whole(&store), chain("", 1));
    rank.save(&keys);
    store.set(State::AboutToStall);
    let stalled = rank.start_load(0, &keys);
    eventually("a read has stalled", || store.state() == State::Stalled);
    drop(rank);
    assert_eq!(stalled.wait(), 0);
}

fn a_store_that_has_gone_is_a_miss_until_it_is_back(store: Store) {
    let (rank, keys) = (Rank::whole(&store), chain("", 6));
    rank.save(&keys[..3]);
    store.set(State::Gone);
    assert_eq!((rank.lookup(&keys), rank.load(&keys)), (0, 0));
    rank.save(&keys);
    assert!(rank.counter("errors") > 0);
    assert_eq!([rank.counter("pages_dropped"), rank.counter("pages_damaged")], [6, 0]);

    store.set(State::Working);
    eventually("the store is used again", || rank.lookup(&keys) == 3);
    rank.save(&keys);
    assert_eq!(Rank::whole(&store).load(&keys), 6);
}

/// The pages are more than a rank will buffer.
fn a_silent_store_holds_no_lease_and_is_used_again_when_it_answers(store: Store) {
    let (model, keys) = (wide_model(1024), chain("", 70));
    let rank = Rank::new(&store, &model, &model, None);
    rank.arena.compute(&keys);
    store.set(State::Silent);
    rank.offer(&keys);
    assert!((1..70).contains(&rank.counter("pages_dropped")), "the lease ended before the store was given up");
    assert_eq!(rank.load(&keys[..1]), 1, "a page is read from its copy while that waits");
    eventually("a call has timed out", || rank.counter("errors") > 0);

    store.set(State::Working);
    rank.flush();
    let (keys, reader) = (chain("other", 1), Rank::new(&store, &model, &model, None));
    eventually("pages are stored again", || {
        rank.save(&keys);
        reader.load(&keys) == 1
    });
}

#[test]
fn a_save_says_that_a_page_was_bad_and_stores_nothing_from_there_on() {
    let (store, keys) = (Store::new(Kind::Folder).unwrap(), chain("", 4));
    let rank = Rank::whole(&store);
    rank.arena.compute(&[&keys[..2], &chain("other", 2)].concat());
    assert_eq!([&keys[..2], &keys].map(|keys| rank.start_save(keys).wait()), [0, 1]);
    rank.flush();
    assert_eq!(rank.lookup(&keys), 2);
}

/// The pages are more than a rank will buffer. Each wait for a buffer that runs out takes a second.
#[test]
fn behind_a_locked_folder_a_fenced_save_does_not_wait_and_only_one_other_does() {
    let (store, model, keys) = (Store::new(Kind::Folder).unwrap(), wide_model(1024), chain("", 70));
    let rank = Rank::new(&store, &model, &model, None);
    let ledger = std::fs::File::open(std::path::Path::new(&store.address()).join("baton-pages/ledger")).unwrap();
    ledger.lock().unwrap();
    rank.arena.compute(&keys);
    // Saves that all waited would outlast the first write's deadline, which counts an error.
    for _ in 0..20 {
        let fenced = rank.start_save(&keys);
        rank.storage.fence(fenced.number);
        fenced.wait();
    }
    (0..20).for_each(|_| rank.offer(&keys));
    assert_eq!(rank.counter("errors"), 0);
    drop(ledger);
    rank.flush();
    assert!((1..70).contains(&rank.lookup(&keys)));
}

mod a_wrong_password_is_a_miss {
    use super::*;

    fn on(store: Store) {
        let keys = chain("", 2);
        Rank::whole(&store).save(&keys);
        let wrong = |text: String| text.replace(&store.secret, "wrong");
        let variables = store.variables().into_iter().map(|(name, value)| (name, wrong(value)));
        let location = Location::new(&wrong(store.address()), variables).unwrap();
        let rank = Rank::open(location, &model(), &model(), None).unwrap();
        assert_eq!((rank.lookup(&keys), rank.load(&keys)), (0, 0));
        assert!(rank.counter("errors") > 0);
    }

    #[test]
    fn redis() {
        Store::new(Kind::Redis).into_iter().for_each(on);
    }

    #[test]
    fn s3() {
        Store::new(Kind::S3).into_iter().for_each(on);
    }
}
