//! The prefill side of hand-offs.

use std::collections::BTreeMap;
use std::ops::Range;

use baton_hicache::Lease;
use baton_request::{CachedTokens, Scored};
use baton_transfer::protocol::{ExportId, Offer, Ready, RoomId, ToDecode};

use crate::ranks::{Purpose, Worker};
use crate::sequence::{Resident, SeqId};
use crate::{Action, Command, Tick};

/// With the most alternatives, this many scores take about a megabyte.
const SCORES_IN_A_MESSAGE: usize = 1024;

struct Export {
    sequence: SeqId,
    /// The leading pages that the peer has already.
    have_pages: usize,
    /// From admission on.
    granted: Option<Granted>,
    /// From when everything has been announced, since the wait is then the peer's.
    deadline: Option<Tick>,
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

    pub fn open(&mut self, room: RoomId, sequence: SeqId, have_pages: usize) {
        self.0.insert(room, Export { sequence, have_pages, granted: None, deadline: None });
    }

    /// The room's sequence has its pages: has the ranks serve those that the peer lacks.
    pub fn start(&mut self, room: RoomId, resident: &Resident, cached: CachedTokens, worker: &mut Worker) {
        let export = self.0.get_mut(&room).expect("a room's sequence ends with it");
        let pages = worker.config.pages_for(resident.sequence.wanted().len());
        let offer = Offer {
            export: ExportId { boot: worker.config.boot, room },
            holders: worker.config.ranks.clone(),
            pages: worker.cache.pages(&resident.lease, export.have_pages..pages),
            cached,
        };
        worker.issue(Command::Grant(offer.export, offer.pages.clone()), Purpose::Grant(room));
        let (lease, cached_pages) = (worker.cache.share(&resident.lease), worker.cache.sealed(&resident.lease));
        export.granted = Some(Granted { lease, offer: Some(Box::new(offer)), cached_pages, pages });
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

    /// Ends a room with `verdict`, and returns its sequence. The pages are held until no peer is reading them.
    pub fn close(&mut self, room: RoomId, verdict: ToDecode, worker: &mut Worker) -> SeqId {
        let export = self.0.remove(&room).expect("the room is open");
        worker.counters.exports += u64::from(verdict == ToDecode::Intact);
        worker.act(Action::ToDecode(room, verdict));
        if let Some(Granted { lease, .. }) = export.granted {
            worker.issue(Command::Revoke(ExportId { boot: worker.config.boot, room }), Purpose::Revoke(lease));
        }
        export.sequence
    }

    pub fn deadlines(&self) -> impl Iterator<Item = (RoomId, Tick)> {
        self.0.iter().filter_map(|(&room, export)| Some((room, export.deadline?)))
    }
}
