//! Which pages a worker holds and what they are called. It turns changes into news, with no I/O.

use std::collections::HashMap;
use std::sync::Arc;

use baton_hicache::{Change, EventChain, EventForm, EventId, PageKey, Pages, Tier};
use baton_server::CacheUpdate;

use crate::payload::{Block, Payload};

pub(crate) struct Ledger {
    pages: HashMap<PageKey, Page>,
    /// The form of the ids in payloads. With none, no payload is wanted.
    form: Option<EventForm>,
    /// Of the latest update.
    sequence: u64,
}

struct Page {
    chain: EventChain,
    /// Baton's router knows pages by the dynamo form, because it covers the whole namespace.
    routed_id: u64,
    /// Whether each [`Tier`] has it. One always does.
    tiers: [bool; 2],
    block: Option<Box<Block>>,
}

/// What some changes come to, without repeats.
#[derive(Default)]
struct News {
    payload: Payload,
    cleared: bool,
    /// By routed id, whether a page that came or went is held in the end.
    held: HashMap<u64, bool>,
}

impl Ledger {
    pub fn new(form: Option<EventForm>) -> Self {
        Self { pages: HashMap::new(), form, sequence: 0 }
    }

    /// All that the updates so far add up to.
    pub fn snapshot(&self) -> CacheUpdate {
        let stored = self.pages.values().map(|page| page.routed_id).collect();
        CacheUpdate { sequence: self.sequence, cleared: true, stored, removed: Vec::new() }
    }

    /// Gives the next update, if a router would see any difference, and the events for ZMQ.
    pub fn record(&mut self, changes: impl IntoIterator<Item = Change>) -> (Option<CacheUpdate>, Payload) {
        let mut news = News::default();
        for change in changes {
            match change {
                Change::Sealed(pages) => self.seal(&pages, &mut news),
                Change::BackedUp(keys) => keys.iter().for_each(|key| self.set(key, Tier::Host, true, &mut news)),
                Change::Evicted(tier, keys) => keys.iter().for_each(|key| self.set(key, tier, false, &mut news)),
                Change::Flushed => {
                    self.pages.clear();
                    news.held.clear();
                    news.cleared = true;
                    news.payload.clear_all();
                }
            }
        }
        let ids = |wanted| news.held.iter().filter(|(_, held)| **held == wanted).map(|(id, _)| *id).collect();
        let update = (news.cleared || !news.held.is_empty()).then(|| {
            self.sequence += 1;
            CacheUpdate { sequence: self.sequence, cleared: news.cleared, stored: ids(true), removed: ids(false) }
        });
        (update, news.payload)
    }

    fn seal(&mut self, pages: &Pages, news: &mut News) {
        let Some(page_tokens) = pages.tokens.len().checked_div(pages.keys.len()) else { return };
        let mut parent = match pages.parent.map(|parent| self.pages.get(&parent)) {
            None => EventChain::new(&pages.namespace),
            Some(Some(parent)) => parent.chain,
            Some(None) => {
                return tracing::error!("pages were sealed before their parent, so routers will not see them");
            }
        };
        let cache_salt: Arc<str> = pages.namespace.cache_salt.as_str().into();
        for (key, tokens) in pages.keys.iter().zip(pages.tokens.chunks_exact(page_tokens)) {
            let page = self.pages.entry(*key).or_insert_with(|| {
                let chain = parent.child(tokens);
                let id = |form| chain.id(form).expect("a child ends a page");
                let block = self.form.map(|form| Block {
                    id: id(form).signed(),
                    parent: parent.id(form).map(EventId::signed),
                    tokens: tokens.into(),
                    cache_salt: Arc::clone(&cache_salt),
                });
                let routed_id = id(EventForm::Dynamo).unsigned();
                news.held.insert(routed_id, true);
                Page { chain, routed_id, tiers: [false; 2], block: block.map(Box::new) }
            });
            parent = page.chain;
            self.set(key, Tier::Device, true, news);
        }
    }

    fn set(&mut self, key: &PageKey, tier: Tier, held: bool, news: &mut News) {
        let Some(page) = self.pages.get_mut(key).filter(|page| page.tiers[tier as usize] != held) else { return };
        page.tiers[tier as usize] = held;
        match &page.block {
            Some(block) if held => news.payload.store(tier, block),
            Some(block) => news.payload.remove(tier, block),
            None => {}
        }
        if page.tiers == [false; 2] {
            news.held.insert(page.routed_id, false);
            self.pages.remove(key);
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use baton_hicache::{KeyChain, KeyRoot};
    use baton_request::{Namespace, TokenId};
    use serde_json::Value;

    use super::*;

    /// The pages of `tokens` from page `first` on, two tokens to a page.
    pub fn pages(namespace: &Namespace, tokens: &[TokenId], first: usize) -> Pages {
        let mut chain = KeyChain::new(&KeyRoot::new([]), namespace, 2);
        chain.extend(tokens);
        let (before, keys) = chain.keys().split_at(first);
        let (parent, tokens) = (before.last().copied(), tokens[2 * first..].to_vec());
        Pages { namespace: Arc::new(namespace.clone()), parent, keys: keys.to_vec(), tokens }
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
            let (_, payload) = Ledger::new(Some(form)).record([
                Change::Sealed(pages(&namespace, &[1, 2], 0)),
                Change::Sealed(pages(&namespace, &[1, 2, 3, 4], 1)),
                Change::Sealed(whole.clone()),
                Change::BackedUp(whole.keys.clone()),
                Change::BackedUp(whole.keys.clone()),
                Change::Evicted(Tier::Device, whole.keys[..1].to_vec()),
                Change::Evicted(Tier::Device, whole.keys.clone()),
                Change::Flushed,
            ]);
            let hex: String = payload.encode(1_700_000_000.5).unwrap().iter().map(|b| format!("{b:02x}")).collect();
            assert_eq!(hex, batch["msgpack_hex"], "{}", batch["name"]);
        }
    }

    #[test]
    fn a_router_hears_when_a_page_enters_its_first_tier_and_leaves_its_last() {
        let namespace = Namespace { extra_key: "lora".into(), ..Namespace::default() };
        let page = pages(&namespace, &[1, 2], 0);
        let id = EventChain::new(&namespace).child(&[1, 2]).id(EventForm::Dynamo).unwrap().unsigned();
        let mut ledger = Ledger::new(None);
        let mut hear = |changes: &[Change]| {
            ledger.record(changes.to_vec()).0.map(|update| (update.sequence, update.stored, update.removed))
        };
        let (sealed, evicted) = (Change::Sealed(page.clone()), |tier| Change::Evicted(tier, page.keys.clone()));

        assert_eq!(hear(std::slice::from_ref(&sealed)), Some((1, vec![id], vec![])));
        assert_eq!(hear(&[Change::BackedUp(page.keys.clone()), evicted(Tier::Device)]), None);
        assert_eq!(hear(&[sealed.clone(), evicted(Tier::Host)]), None);
        assert_eq!(hear(&[evicted(Tier::Device), sealed.clone()]), Some((2, vec![id], vec![])));
        assert_eq!(hear(&[evicted(Tier::Device)]), Some((3, vec![], vec![id])));
        assert_eq!(hear(&[sealed, Change::Flushed]), Some((4, vec![], vec![])));
        assert_eq!(ledger.snapshot().stored, [0; 0]);
    }
}
