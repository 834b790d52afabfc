//! The serving side of hand-offs and of peer fetches.

use std::collections::BTreeMap;
use std::ops::Range;

use baton_hicache::{Lease, PageKey, Tier};
use baton_request::{CachedTokens, Scored};
use baton_transfer::protocol::{ExportId, Fetch, Offer, Ready, RoomId, ToDecode};

use crate::ranks::Purpose;
use crate::sequence::SeqId;
use crate::worker::{Need, Worker};
use crate::{Action, Command, Tick};

/// With the most alternatives, this many scores take about a megabyte.
const SCORES_IN_A_MESSAGE: usize = 1024;

struct Export {
    /// None for a fetch.
    sequence: Option<SeqId>,
    /// The leading pages that the peer has already.
    have_pages: usize,
    /// The boundary at which the peer will resume.
    boundary: usize,
    /// A fetch's table, while the pages that only L2 had are copied into it, and their keys.
    staging: Option<(Lease, Vec<PageKey>)>,
    /// From admission on.
    granted: Option<Granted>,
    /// From when everything has been announced, since the wait is then the peer's.
    deadline: Option<Tick>,
    /// Whether the peer has read everything, and waits for the verdict.
    is_released: bool,
}

struct Granted {
    lease: Lease,
    /// Until the ranks have taken the grant.
    offer: Option<Box<Offer>>,
    cached_pages: usize,
    pages: usize,
}

#[derive(Default)]
pub(crate) struct Exports(BTreeMap<RoomId, Export>);

impl Exports {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn contains(&self, room: RoomId) -> bool {
        self.0.contains_key(&room)
    }

    pub fn rooms(&self) -> Vec<RoomId> {
        self.0.keys().copied().collect()
    }

    pub fn open(&mut self, room: RoomId, sequence: Option<SeqId>, have_pages: usize, boundary: usize) {
        let (staging, granted, deadline, is_released) = Default::default();
        self.0.insert(room, Export { sequence, have_pages, boundary, staging, granted, deadline, is_released });
    }

    /// The leading pages that the room's peer has already.
    pub fn have_pages(&self, room: RoomId) -> usize {
        self.0[&room].have_pages
    }

    /// Serves what L1 and L2 hold of a fetch, at once, and says whether that is anything.
    pub fn fetch(&mut self, room: RoomId, fetch: &Fetch, worker: &mut Worker) -> bool {
        let (keys, have_pages) = (&fetch.keys, fetch.have_pages as usize);
        let boundary = fetch.boundary as usize;
        let in_l1 = worker.cache.reach(keys, boundary, have_pages);
        let in_l2 = worker.host.reach(keys, boundary, have_pages.max(in_l1));
        // A shorter prefix would need other pages of an independent group, so it is of no use.
        let least = (have_pages + 1).max(if worker.config.groups.has_independent() { keys.len() } else { 0 });
        let mut staging = None;
        if in_l2 > in_l1 && in_l2 >= least {
            let (have, len, supplied) = (in_l1, in_l2, have_pages..in_l2);
            staging =
                worker.open(Need { keys, have, len, boundary, supplied, offered: None, is_computed: false, spare: 0 });
        }
        if staging.is_none() && in_l1 < least {
            return false;
        }
        self.open(room, None, have_pages, boundary);
        if let Some(table) = staging {
            // The copies stay private: this worker knows their keys, but not the tokens that it would have to announce.
            worker.load_from_host(keys, in_l1..in_l2, &table, Purpose::Stage(room));
            self.0.get_mut(&room).expect("it is open").staging = Some((table, keys[in_l1..in_l2].to_vec()));
        } else {
            let table = worker.cache.open(&keys[..in_l1], in_l1).expect("L1 has these pages");
            assert!(worker.cache.cover_needed(&table, boundary, have_pages..in_l1), "sealed pages take no room");
            self.grant(room, table, in_l1..in_l1, CachedTokens::default(), worker);
        }
        true
    }

    /// The first `good` of a fetch's copies from L2 passed their checks.
    pub fn staged(&mut self, room: RoomId, good: usize, worker: &mut Worker) {
        let Some(export) = self.0.get_mut(&room) else { return };
        let (table, keys) = export.staging.take().expect("a fetch is staged once");
        if let Some(bad) = keys.get(good) {
            worker.damaged(Tier::Host, bad, "it failed its check on the way to a peer");
        }
        let pages = worker.cache.sealed(&table) + good;
        export.have_pages = export.have_pages.min(pages);
        self.grant(room, table, pages..pages, CachedTokens::default(), worker);
    }

    /// Has the ranks serve the pages of `table` that the peer lacks. Those in `to_compute` are not ready yet.
    pub fn grant(
        &mut self,
        room: RoomId,
        table: Lease,
        to_compute: Range<usize>,
        cached: CachedTokens,
        worker: &mut Worker,
    ) {
        let export = self.0.get_mut(&room).expect("a room's sequence ends with it");
        let offer = Offer {
            export: ExportId { boot: worker.config.boot, room },
            holders: worker.config.ranks.clone(),
            pages: worker.cache.needed_pages(&table, export.boundary, export.have_pages..to_compute.end),
            cached,
        };
        let mut granted = offer.pages.clone();
        granted.iter_mut().for_each(|pages| pages.retain(|page| page.is_real()));
        worker.issue(Command::Grant(offer.export, granted), Purpose::Grant(room));
        let offer = Some(Box::new(offer));
        export.granted = Some(Granted { lease: table, offer, cached_pages: to_compute.start, pages: to_compute.end });
    }

    /// Every rank has taken the grant, so the offer can go, with the pages that were cached.
    pub fn granted(&mut self, room: RoomId, worker: &mut Worker) {
        let Some(granted) = self.0.get_mut(&room).and_then(|export| export.granted.as_mut()) else { return };
        let (offer, cached_pages) = (granted.offer.take().expect("a grant finishes once"), granted.cached_pages);
        worker.act(Action::ToDecode(room, ToDecode::Offer(offer)));
        self.ready(room, 0..cached_pages, 0..worker.config.layers, worker);
    }

    pub fn ready(&mut self, room: RoomId, pages: Range<usize>, layers: Range<u32>, worker: &mut Worker) {
        let Some(Export { have_pages, granted: Some(granted), deadline, .. }) = self.0.get_mut(&room) else { return };
        assert!(granted.offer.is_none(), "a rank ran a step before an earlier grant");
        if pages.end == granted.pages && layers.end == worker.config.layers {
            *deadline = Some(worker.now + worker.config.handoff_timeout);
        }
        let pages = pages.start.max(*have_pages) as u32..pages.end as u32;
        if !pages.is_empty() {
            worker.act(Action::ToDecode(room, ToDecode::Ready(Ready { pages, layers })));
        }
    }

    pub fn scores(&self, room: RoomId, scores: &[Scored], worker: &mut Worker) {
        for scores in scores.chunks(SCORES_IN_A_MESSAGE) {
            worker.act(Action::ToDecode(room, ToDecode::Scores(scores.to_vec())));
        }
    }

    /// Notes that the peer has read everything, and gives the room's sequence.
    pub fn release(&mut self, room: RoomId) -> Option<SeqId> {
        let export = self.0.get_mut(&room).expect("the room is open");
        export.is_released = true;
        export.sequence
    }

    pub fn is_released(&self, room: RoomId) -> bool {
        self.0.get(&room).is_some_and(|export| export.is_released)
    }

    /// Checks the cached pages that a room's peer was offered. It may have given up because one was bad.
    pub fn check_offered(&self, room: RoomId, worker: &mut Worker) {
        let granted = self.0.get(&room).and_then(|export| export.granted.as_ref());
        if let Some(last) = granted.and_then(|granted| worker.cache.keys(&granted.lease).pop()) {
            worker.check_source(&last);
        }
    }

    /// Ends a room with `verdict`, and returns its sequence. The pages are held until no peer is reading them.
    pub fn close(&mut self, room: RoomId, verdict: ToDecode, worker: &mut Worker) -> Option<SeqId> {
        let export = self.0.remove(&room).expect("the room is open");
        worker.counters.exports += u64::from(verdict == ToDecode::Intact && export.sequence.is_some());
        if let Some((table, _)) = export.staging {
            worker.cache.release(table);
        }
        worker.act(Action::ToDecode(room, verdict));
        if let Some(Granted { lease, .. }) = export.granted {
            let revoke = Command::Revoke(ExportId { boot: worker.config.boot, room });
            worker.issue_holding(revoke, Purpose::None, vec![(Tier::Device, lease)]);
        }
        export.sequence
    }

    /// The rooms that hold a page which has been condemned.
    pub fn tainted(&self, worker: &Worker) -> Vec<RoomId> {
        let is_tainted = |export: &Export| {
            let staging = export.staging.iter().map(|(table, _)| table);
            staging.chain(export.granted.iter().map(|granted| &granted.lease)).any(|it| worker.cache.is_tainted(it))
        };
        self.0.iter().filter(|(_, export)| is_tainted(export)).map(|(&room, _)| room).collect()
    }

    pub fn deadlines(&self) -> impl Iterator<Item = (RoomId, Tick)> {
        self.0.iter().filter_map(|(&room, export)| Some((room, export.deadline?)))
    }
}
