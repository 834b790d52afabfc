//! Turns cache insertions and evictions into KV events, with no I/O. It tracks the event id of every cached page.
//!
//! An event id does not cover the weights, so pages of two versions can share one. Only the pages that a new request could
//! use are announced. The others are withdrawn, and announced again if their weights come back.

use std::collections::HashMap;
use std::sync::Arc;

use baton_hicache::{Change, EventChain, EventForm, EventId, KeyRoot, PageKey, SealedPages, Tier};
use baton_request::CacheUpdate;

use crate::batch::{Block, EventBatch};

pub(crate) struct PageTracker {
    pages: HashMap<PageKey, TrackedPage>,
    /// The form of the ids in ZMQ events, or `None` if ZMQ is off.
    form: Option<EventForm>,
    /// The roots whose pages are announced, or `None` for all.
    roots: Option<Vec<KeyRoot>>,
    /// The sequence number of the latest update.
    sequence: u64,
}

struct TrackedPage {
    chain: EventChain,
    root: KeyRoot,
    /// The number of pages before it.
    depth: u32,
    is_announced: bool,
    /// The id that Baton's router uses. It is in Dynamo's form, which covers the whole namespace.
    router_id: u64,
    /// Whether each [`Tier`] has the page. At least one does.
    tiers: [bool; 2],
    /// Whether each tier has the snapshot after it.
    snapshots: [bool; 2],
    block: Option<Box<Block>>,
}

/// The net effect of a batch of changes.
#[derive(Default)]
struct PendingEvents {
    zmq_batch: EventBatch,
    cleared: bool,
    /// For each page that was stored or removed, by router id: whether it is held in the end.
    held: HashMap<u64, bool>,
    /// The same for snapshots.
    snapshots: HashMap<u64, bool>,
}

impl TrackedPage {
    fn has_snapshot(&self) -> bool {
        self.snapshots.contains(&true)
    }

    fn set_snapshot(&mut self, tier: Tier, held: bool, pending: &mut PendingEvents) {
        let had_snapshot = self.has_snapshot();
        self.snapshots[tier as usize] = held;
        if self.has_snapshot() != had_snapshot && self.is_announced {
            pending.snapshots.insert(self.router_id, !had_snapshot);
        }
    }

    /// Says over ZMQ that `tier` has gained or lost it.
    fn announce_in(&self, tier: Tier, held: bool, pending: &mut PendingEvents) {
        match self.block.as_ref().filter(|_| self.is_announced) {
            Some(block) if held => pending.zmq_batch.store(tier, block),
            Some(block) => pending.zmq_batch.remove(tier, block),
            None => {}
        }
    }

    /// Announces it wherever it is, or withdraws it.
    fn set_announced(&mut self, is_announced: bool, pending: &mut PendingEvents) {
        self.is_announced = true;
        for tier in [Tier::Device, Tier::Host].into_iter().filter(|&tier| self.tiers[tier as usize]) {
            self.announce_in(tier, is_announced, pending);
        }
        pending.held.insert(self.router_id, is_announced);
        pending.snapshots.extend(self.has_snapshot().then_some((self.router_id, is_announced)));
        self.is_announced = is_announced;
    }
}

impl PageTracker {
    pub fn new(form: Option<EventForm>) -> Self {
        Self { pages: HashMap::new(), form, roots: None, sequence: 0 }
    }

    /// One update that lists every page that is held now.
    pub fn snapshot(&self) -> CacheUpdate {
        let pages = self.pages.values().filter(|page| page.is_announced);
        let stored = pages.clone().map(|page| page.router_id).collect();
        let snapshots_stored = pages.filter(|page| page.has_snapshot()).map(|page| page.router_id).collect();
        CacheUpdate { sequence: self.sequence, cleared: true, stored, snapshots_stored, ..CacheUpdate::default() }
    }

    /// Applies `changes`. Returns the router's update, if there is any difference, and the events for ZMQ.
    pub fn record(&mut self, changes: impl IntoIterator<Item = Change>) -> (Option<CacheUpdate>, EventBatch) {
        let mut pending = PendingEvents::default();
        for change in changes {
            match change {
                Change::Sealed(pages) => self.seal(&pages, &mut pending),
                Change::BackedUp(keys) => keys.iter().for_each(|key| self.set(key, Tier::Host, true, &mut pending)),
                Change::Evicted(tier, keys) => keys.iter().for_each(|key| self.set(key, tier, false, &mut pending)),
                Change::Snapshots(tier, changes) => {
                    for (key, held) in changes {
                        self.pages
                            .get_mut(&key)
                            .into_iter()
                            .for_each(|page| page.set_snapshot(tier, held, &mut pending));
                    }
                }
                Change::Roots(roots) => self.set_roots(roots, &mut pending),
                Change::Flushed => {
                    self.pages.clear();
                    pending.held.clear();
                    pending.snapshots.clear();
                    pending.cleared = true;
                    pending.zmq_batch.clear_all();
                }
            }
        }
        let PendingEvents { zmq_batch, cleared, held, snapshots } = pending;
        let ids = |changes: &HashMap<u64, bool>, wanted| {
            changes.iter().filter(|(_, held)| **held == wanted).map(|(id, _)| *id).collect()
        };
        let update = (cleared || !held.is_empty() || !snapshots.is_empty()).then(|| {
            self.sequence += 1;
            CacheUpdate {
                sequence: self.sequence,
                cleared,
                stored: ids(&held, true),
                removed: ids(&held, false),
                snapshots_stored: ids(&snapshots, true),
                snapshots_removed: ids(&snapshots, false),
            }
        });
        (update, zmq_batch)
    }

    /// Withdrawals come first, because a page that is announced may take over the id of one that is withdrawn.
    fn set_roots(&mut self, roots: Vec<KeyRoot>, pending: &mut PendingEvents) {
        let changes = |page: &&mut TrackedPage| page.is_announced != roots.contains(&page.root);
        let mut pages = Vec::from_iter(self.pages.values_mut().filter(changes));
        pages.sort_by_key(|page| if page.is_announced { -1 - i64::from(page.depth) } else { page.depth.into() });
        pages.into_iter().for_each(|page| page.set_announced(!page.is_announced, pending));
        self.roots = Some(roots);
    }

    fn seal(&mut self, pages: &SealedPages, pending: &mut PendingEvents) {
        let Some(page_tokens) = pages.tokens.len().checked_div(pages.keys.len()) else { return };
        let (mut parent, first_depth) = match pages.parent.map(|parent| self.pages.get(&parent)) {
            None => (EventChain::new(&pages.namespace), 0),
            Some(Some(parent)) => (parent.chain, parent.depth + 1),
            Some(None) => {
                return tracing::error!("pages were sealed before their parent, so routers will not see them");
            }
        };
        let (root, is_announced) = (pages.root, self.roots.as_ref().is_none_or(|roots| roots.contains(&pages.root)));
        for (depth, (key, tokens)) in (first_depth..).zip(pages.keys.iter().zip(pages.tokens.chunks_exact(page_tokens)))
        {
            let page = self.pages.entry(*key).or_insert_with(|| {
                let chain = parent.child(tokens);
                let id = |form| chain.id(form).expect("a child ends a page");
                let block = self.form.map(|form| Block {
                    id: id(form).signed(),
                    parent: parent.id(form).map(EventId::signed),
                    tokens: tokens.into(),
                    namespace: Arc::clone(&pages.namespace),
                });
                let router_id = id(EventForm::Dynamo).unsigned();
                pending.held.extend(is_announced.then_some((router_id, true)));
                let (tiers, snapshots, block) = ([false; 2], [false; 2], block.map(Box::new));
                TrackedPage { chain, root, depth, is_announced, router_id, tiers, snapshots, block }
            });
            parent = page.chain;
            self.set(key, Tier::Device, true, pending);
        }
    }

    fn set(&mut self, key: &PageKey, tier: Tier, held: bool, pending: &mut PendingEvents) {
        let Some(page) = self.pages.get_mut(key).filter(|page| page.tiers[tier as usize] != held) else { return };
        page.tiers[tier as usize] = held;
        page.set_snapshot(tier, false, pending);
        page.announce_in(tier, held, pending);
        if page.tiers == [false; 2] {
            pending.held.extend(page.is_announced.then_some((page.router_id, false)));
            self.pages.remove(key);
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use baton_hicache::KeyChain;
    use baton_request::{Namespace, TokenId};
    use serde_json::Value;

    use super::*;

    /// The pages of `tokens` from page `first` on, two tokens to a page.
    pub fn pages(namespace: &Namespace, tokens: &[TokenId], first: usize) -> SealedPages {
        pages_under(KeyRoot::new([]), namespace, tokens, first)
    }

    fn pages_under(root: KeyRoot, namespace: &Namespace, tokens: &[TokenId], first: usize) -> SealedPages {
        let mut chain = KeyChain::new(&root, namespace, 2);
        chain.extend(tokens);
        let (before, keys) = chain.keys().split_at(first);
        let (parent, tokens) = (before.last().copied(), tokens[2 * first..].to_vec());
        SealedPages { root, namespace: Arc::new(namespace.clone()), parent, keys: keys.to_vec(), tokens }
    }

    #[test]
    fn batches_equal_sglangs_byte_for_byte() {
        let file: Value = serde_json::from_str(include_str!("../../fixtures/sglang-hashes.json")).unwrap();
        let batches = file["event_batches"].as_array().unwrap();
        let cases = [("", EventForm::Default), ("tenant-A", EventForm::Default), ("tenant-A", EventForm::Dynamo)];
        assert_eq!(batches.len(), cases.len());
        for (batch, (salt, form)) in batches.iter().zip(cases) {
            let namespace = Namespace { cache_salt: salt.into(), ..Namespace::default() };
            let whole = pages(&namespace, &[1, 2, 3, 4], 0);
            let (_, zmq_batch) = PageTracker::new(Some(form)).record([
                Change::Sealed(pages(&namespace, &[1, 2], 0)),
                Change::Sealed(pages(&namespace, &[1, 2, 3, 4], 1)),
                Change::Sealed(whole.clone()),
                Change::BackedUp(whole.keys.clone()),
                Change::BackedUp(whole.keys.clone()),
                Change::Evicted(Tier::Device, whole.keys[..1].to_vec()),
                Change::Evicted(Tier::Device, whole.keys.clone()),
                Change::Flushed,
            ]);
            let hex: String = zmq_batch.encode(1_700_000_000.5).unwrap().iter().map(|b| format!("{b:02x}")).collect();
            assert_eq!(hex, batch["msgpack_hex"], "{}", batch["name"]);
        }
    }

    #[test]
    fn a_router_hears_when_a_page_enters_its_first_tier_and_leaves_its_last() {
        let namespace = Namespace { extra_key: "lora".into(), ..Namespace::default() };
        let page = pages(&namespace, &[1, 2], 0);
        let id = EventChain::new(&namespace).child(&[1, 2]).id(EventForm::Dynamo).unwrap().unsigned();
        let mut tracker = PageTracker::new(None);
        let mut record = |changes: &[Change]| {
            tracker.record(changes.to_vec()).0.map(|update| (update.sequence, update.stored, update.removed))
        };
        let (sealed, evicted) = (Change::Sealed(page.clone()), |tier| Change::Evicted(tier, page.keys.clone()));

        assert_eq!(record(std::slice::from_ref(&sealed)), Some((1, vec![id], vec![])));
        assert_eq!(record(&[Change::BackedUp(page.keys.clone()), evicted(Tier::Device)]), None);
        assert_eq!(record(&[sealed.clone(), evicted(Tier::Host)]), None);
        assert_eq!(record(&[evicted(Tier::Device), sealed.clone()]), Some((2, vec![id], vec![])));
        assert_eq!(record(&[evicted(Tier::Device)]), Some((3, vec![], vec![id])));
        assert_eq!(record(&[sealed, Change::Flushed]), Some((4, vec![], vec![])));
        assert_eq!(tracker.snapshot().stored, [0; 0]);
    }

    #[test]
    fn pages_of_other_weights_are_withdrawn_until_those_return_and_their_eviction_hides_no_page() {
        let roots = ["old", "new"].map(|weights| KeyRoot::new([("weights", weights)]));
        let [old, new] = roots.map(|root| pages_under(root, &Namespace::default(), &[1, 2, 3, 4], 0));
        let mut tracker = PageTracker::new(Some(EventForm::Default));
        let mut record = |change| {
            let update = tracker.record([change]).0.unwrap_or_default();
            [update.stored.len(), update.removed.len(), tracker.snapshot().stored.len()]
        };
        assert_eq!(record(Change::Sealed(old.clone())), [2, 0, 2]);
        assert_eq!(record(Change::Roots(vec![roots[1]])), [0, 2, 0]);
        assert_eq!(record(Change::Sealed(new)), [2, 0, 2]);
        assert_eq!(record(Change::Evicted(Tier::Device, old.keys[1..].to_vec())), [0, 0, 2]);
        assert_eq!(record(Change::Roots(vec![roots[0]])), [1, 1, 1]);
    }

    #[test]
    fn an_adapters_pages_have_its_name_and_ids_of_their_own() {
        let event = |adapter: &str| {
            let page = pages(&Namespace { adapter: adapter.into(), ..Namespace::default() }, &[1, 2], 0);
            let bytes = PageTracker::new(Some(EventForm::Default)).record([Change::Sealed(page)]).1.encode(0.0);
            rmp_serde::from_slice::<Value>(&bytes.unwrap()).unwrap()[1][0].take()
        };
        let (base, adapted) = (event(""), event("poet"));
        assert_eq!((base.get("lora_name"), &adapted["lora_name"]), (None, &"poet".into()));
        assert_ne!(base["block_hashes"], adapted["block_hashes"]);
    }

    #[test]
    fn a_router_hears_when_a_snapshot_enters_its_first_tier_and_leaves_its_last() {
        let page = pages(&Namespace::default(), &[1, 2], 0);
        let mut tracker = PageTracker::new(None);
        tracker.record([Change::Sealed(page.clone()), Change::BackedUp(page.keys.clone())]);
        let snapshot = |tier, held| Change::Snapshots(tier, vec![(page.keys[0], held)]);
        for (change, counts) in [
            (snapshot(Tier::Device, true), [1, 0, 1]),
            (snapshot(Tier::Host, true), [0, 0, 1]),
            (snapshot(Tier::Device, false), [0, 0, 1]),
            (Change::Evicted(Tier::Host, page.keys.clone()), [0, 1, 0]),
        ] {
            let update = tracker.record([change.clone()]).0.unwrap_or_default();
            let lists = [update.snapshots_stored, update.snapshots_removed, tracker.snapshot().snapshots_stored];
            assert_eq!(lists.map(|ids| ids.len()), counts, "{change:?}");
        }
    }
}
