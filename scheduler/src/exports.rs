//! The serving side of hand-offs and of peer fetches.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use baton_hicache::{Lease, PageKey, PrefixCache, Tier};
use baton_request::{CachedTokens, Scored};
use baton_transfer::protocol::{ExportId, Fetch, Holder, Offer, Ready, RoomId, ToDecode};

use crate::cache::{CacheManager, TableRequest, Tiers};
use crate::ids::SeqId;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::{Action, Command, Config, Tick};

/// With the most alternatives and asked tokens, this many scores take about a megabyte.
const SCORES_IN_A_MESSAGE: usize = 256;

struct Export {
    /// The sequence that computes the pages. None for a fetch.
    sequence: Option<SeqId>,
    /// The leading pages that the peer has already.
    have_pages: usize,
    /// The boundary at which the peer will resume.
    boundary: usize,
    /// A fetch's table, while the pages that only L2 had are copied into it, and their keys.
    staging: Option<(Lease, Vec<PageKey>)>,
    /// Set when the sequence is admitted.
    granted: Option<Granted>,
    /// Set when everything has been announced, since only the peer is then waited for.
    deadline: Option<Tick>,
    /// Whether the peer has read everything, and waits for the verdict.
    is_released: bool,
}

struct Granted {
    lease: Lease,
    /// The offer, which is sent once the ranks have taken the grant.
    offer: Option<Box<Offer>>,
    cached_pages: usize,
    pages: usize,
}

pub(crate) struct Exports {
    config: Arc<Config>,
    /// Where the ranks serve pages.
    pub holders: Vec<Holder>,
    rooms: BTreeMap<RoomId, Export>,
}

impl Exports {
    pub fn new(config: &Arc<Config>) -> Self {
        Self { config: Arc::clone(config), holders: config.ranks.clone(), rooms: BTreeMap::new() }
    }

    pub fn len(&self) -> usize {
        self.rooms.len()
    }

    pub fn contains(&self, room: RoomId) -> bool {
        self.rooms.contains_key(&room)
    }

    pub fn rooms(&self) -> Vec<RoomId> {
        self.rooms.keys().copied().collect()
    }

    pub fn open(&mut self, room: RoomId, sequence: Option<SeqId>, have_pages: usize, boundary: usize) {
        let (staging, granted, deadline, is_released) = Default::default();
        self.rooms.insert(room, Export { sequence, have_pages, boundary, staging, granted, deadline, is_released });
    }

    /// The leading pages that the room's peer has already.
    pub fn have_pages(&self, room: RoomId) -> usize {
        self.rooms[&room].have_pages
    }

    /// Serves what L1 and L2 hold of a fetch, at once, and says whether that is anything.
    pub fn fetch(&mut self, room: RoomId, fetch: &Fetch, cache: &mut CacheManager, out: &mut Outbox) -> bool {
        let (mut keys, have_pages, mut boundary) =
            (&fetch.keys[..], fetch.have_pages as usize, fetch.boundary as usize);
        // A hint cannot tell which pages have a snapshot, so the peer is offered the prefix that ends with the last one.
        if self.config.groups.has_snapshots() && boundary == keys.len() {
            boundary = cache.tiers.hit(keys);
            keys = &keys[..boundary];
            if boundary < self.config.groups.min_fetch_pages() {
                return false;
            }
        }
        let in_l1 = cache.tiers.device.reach(keys, boundary, have_pages);
        let in_l2 = cache.tiers.host.reach(keys, boundary, have_pages.max(in_l1));
        // A shorter prefix would need other pages of an independent group, so it is of no use.
        let least = (have_pages + 1).max(if self.config.groups.has_independent() { keys.len() } else { 0 });
        let mut staging = None;
        if in_l2 > in_l1 && in_l2 >= least {
            let (have, len, supplied) = (in_l1, in_l2, have_pages..in_l2);
            let (offered, is_computed, spare, protected) = (None, false, 0, 0);
            let request = TableRequest { keys, have, len, boundary, supplied, offered, is_computed, spare, protected };
            staging = cache.open(request, out);
        }
        if staging.is_none() && in_l1 < least {
            return false;
        }
        self.open(room, None, have_pages, boundary);
        let tiers = &mut cache.tiers;
        if let Some(table) = staging {
            // The copies stay private: this worker knows their keys, but not the tokens that it would have to announce.
            tiers.load_from_host(keys, in_l1..in_l2, &table, Purpose::Stage(room), out);
            self.rooms.get_mut(&room).expect("it is open").staging = Some((table, keys[in_l1..in_l2].to_vec()));
        } else {
            let table = tiers.device.open(&keys[..in_l1], in_l1).expect("L1 has these pages");
            assert!(tiers.device.cover_needed(&table, boundary, have_pages..in_l1), "sealed pages take no room");
            self.grant(room, table, in_l1..in_l1, Default::default(), tiers, out);
        }
        true
    }

    /// The first `good` of a fetch's copies from L2 passed their checks.
    pub fn staged(&mut self, room: RoomId, good: usize, cache: &mut CacheManager, out: &mut Outbox) {
        let Some(export) = self.rooms.get_mut(&room) else { return };
        let (table, keys) = export.staging.take().expect("a fetch is staged once");
        if let Some(bad) = keys.get(good) {
            cache.damaged(Tier::Host, bad, "it failed its check on the way to a peer", out);
        }
        let pages = cache.tiers.device.sealed(&table) + good;
        export.have_pages = export.have_pages.min(pages);
        self.grant(room, table, pages..pages, Default::default(), &mut cache.tiers, out);
    }

    /// Has the ranks serve the pages of `table` that the peer lacks. Those in `to_compute` are not ready yet.
    pub fn grant(
        &mut self,
        room: RoomId,
        table: Lease,
        to_compute: Range<usize>,
        (cached, tokens_without_snapshot): (CachedTokens, u32),
        tiers: &mut Tiers,
        out: &mut Outbox,
    ) {
        let export = self.rooms.get_mut(&room).expect("a room's sequence ends with it");
        let offer = Offer {
            export: ExportId { boot: self.config.boot, room },
            holders: self.holders.clone(),
            pages: tiers.device.needed_pages(&table, export.boundary, export.have_pages..to_compute.end),
            cached,
            tokens_without_snapshot,
        };
        let mut granted = offer.pages.clone();
        granted.iter_mut().for_each(|pages| pages.retain(|page| page.is_real()));
        tiers.issue(Command::Grant(offer.export, granted), Purpose::Grant(room), out);
        let offer = Some(Box::new(offer));
        export.granted = Some(Granted { lease: table, offer, cached_pages: to_compute.start, pages: to_compute.end });
    }

    /// Every rank has taken the grant, so the offer can go, with the pages that were cached.
    pub fn granted(&mut self, room: RoomId, out: &mut Outbox) {
        let Some(granted) = self.rooms.get_mut(&room).and_then(|export| export.granted.as_mut()) else { return };
        let (offer, cached_pages) = (granted.offer.take().expect("a grant finishes once"), granted.cached_pages);
        out.push(Action::ToDecode(room, ToDecode::Offer(offer)));
        self.ready(room, 0..cached_pages, 0..self.config.layers, out);
    }

    /// Tells the peer that these layers of these pages can be read.
    pub fn ready(&mut self, room: RoomId, pages: Range<usize>, layers: Range<u32>, out: &mut Outbox) {
        let Some(Export { have_pages, granted: Some(granted), deadline, .. }) = self.rooms.get_mut(&room) else {
            return;
        };
        assert!(granted.offer.is_none(), "a rank ran a step before an earlier grant");
        if pages.end == granted.pages && layers.end == self.config.layers {
            *deadline = Some(out.now + self.config.handoff_timeout);
        }
        let pages = pages.start.max(*have_pages) as u32..pages.end as u32;
        if !pages.is_empty() {
            out.push(Action::ToDecode(room, ToDecode::Ready(Ready { pages, layers })));
        }
    }

    pub fn scores(&self, room: RoomId, scores: &[Scored], out: &mut Outbox) {
        for scores in scores.chunks(SCORES_IN_A_MESSAGE) {
            out.push(Action::ToDecode(room, ToDecode::Scores(scores.to_vec())));
        }
    }

    /// Notes that the peer has read everything, and gives the room's sequence.
    pub fn release(&mut self, room: RoomId) -> Option<SeqId> {
        let export = self.rooms.get_mut(&room).expect("the room is open");
        export.is_released = true;
        export.sequence
    }

    pub fn is_released(&self, room: RoomId) -> bool {
        self.rooms.get(&room).is_some_and(|export| export.is_released)
    }

    /// Checks the cached pages that a room's peer was offered. It may have given up because one was bad.
    pub fn check_offered(&self, room: RoomId, cache: &mut CacheManager, out: &mut Outbox) {
        let granted = self.rooms.get(&room).and_then(|export| export.granted.as_ref());
        if let Some(last) = granted.and_then(|granted| cache.tiers.device.keys(&granted.lease).pop()) {
            cache.check_source(&last, out);
        }
    }

    /// Ends a room with `verdict`, and returns its sequence. The pages are held until no peer is reading them.
    pub fn close(&mut self, room: RoomId, verdict: ToDecode, tiers: &mut Tiers, out: &mut Outbox) -> Option<SeqId> {
        let export = self.rooms.remove(&room).expect("the room is open");
        out.counters.exports += u64::from(verdict == ToDecode::Intact && export.sequence.is_some());
        if let Some((table, _)) = export.staging {
            tiers.device.release(table);
        }
        out.push(Action::ToDecode(room, verdict));
        if let Some(Granted { lease, .. }) = export.granted {
            let revoke = Command::Revoke(ExportId { boot: self.config.boot, room });
            tiers.issue_holding(revoke, Purpose::None, vec![(Tier::Device, lease)], out);
        }
        export.sequence
    }

    /// The rooms that hold a page which has been condemned.
    pub fn tainted(&self, device: &PrefixCache) -> Vec<RoomId> {
        let is_tainted = |export: &Export| {
            let staging = export.staging.iter().map(|(table, _)| table);
            staging.chain(export.granted.iter().map(|granted| &granted.lease)).any(|it| device.is_tainted(it))
        };
        self.rooms.iter().filter(|(_, export)| is_tainted(export)).map(|(&room, _)| room).collect()
    }

    pub fn deadlines(&self) -> impl Iterator<Item = (RoomId, Tick)> {
        self.rooms.iter().filter_map(|(&room, export)| Some((room, export.deadline?)))
    }
}
