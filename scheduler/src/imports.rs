//! The decode side of hand-offs. It believes nothing: a peer's messages must add up to exactly the tiles that were
//! claimed, and each tile is checked against a tag made here.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use baton_hicache::{Lease, PageId, PerGroup, Tag};
use baton_request::{CachedTokens, Scored};
use baton_transfer::protocol::{Claim, ExportId, Holder, Offer, Ready, RoomId, ToDecode, ToPrefill};
use baton_transfer::{PageRead, Read};

use crate::ranks::{Purpose, Worker};
use crate::sequence::{Resident, SeqId};
use crate::{Action, Command, Outcome, Tick};

/// Each finished read puts off the deadline, so a slow link that keeps moving is not mistaken for a stalled one.
const PAGES_IN_A_READ: usize = 256;

/// What a hand-off brought.
pub(crate) struct Landed {
    pub cached: CachedTokens,
    pub tokens: usize,
    pub scores: Vec<Scored>,
}

/// How a room ended, for whose sake.
pub(crate) type Ending = (SeqId, Result<Landed, String>);

struct Offered {
    export: ExportId,
    holders: Arc<[Holder]>,
    pages: PerGroup<Vec<PageId>>,
}

struct Import {
    sequence: SeqId,
    lease: Lease,
    /// The pages that are wanted, and the tag of each.
    pages: Range<usize>,
    tags: Vec<Tag>,
    scores_wanted: usize,
    offer: Option<Offered>,
    /// The last rectangle that was announced.
    announced: Ready,
    reads: usize,
    released: bool,
    /// Unset while the wait is for prefill's queue or arithmetic, which may take any time; the link says if it dies.
    deadline: Option<Tick>,
    landed: Landed,
}

#[derive(Default)]
pub(crate) struct Imports {
    rooms: BTreeMap<RoomId, Import>,
    opened: u64,
    /// Unfinished reads of rooms that have ended.
    fenced_reads: usize,
}

impl Imports {
    pub fn len(&self) -> usize {
        self.rooms.len()
    }

    /// Whether pages will come back without anything more being preempted.
    pub fn is_draining(&self) -> bool {
        self.fenced_reads > 0
    }

    /// Asks the sequence's prefill worker for the pages that `resident` has reserved and not found in the cache.
    pub fn claim(&mut self, id: SeqId, resident: &Resident, worker: &mut Worker) -> RoomId {
        let sequence = &resident.sequence;
        let (peer, namespace) = sequence.prefill.clone().expect("a hand-off has a peer");
        let tokens = sequence.all_but_last();
        let pages = worker.cache.sealed(&resident.lease)..worker.config.pages_for(tokens.len());
        let have_pages = pages.start as u32;
        let room = RoomId(self.opened);
        self.opened += 1;
        let claim = Claim { prompt: sequence.tokens.clone(), namespace, have_pages, scoring: sequence.scoring };
        worker.act(Action::Open(room, peer));
        worker.act(Action::ToPrefill(room, ToPrefill::Claim(claim)));
        let import = Import {
            sequence: id,
            lease: worker.cache.share(&resident.lease),
            tags: pages.clone().map(|page| sequence.chain.tag(page, tokens)).collect(),
            scores_wanted: sequence.scoring.map_or(0, |scoring| sequence.tokens.len() - scoring.from as usize),
            offer: None,
            announced: Ready { pages: have_pages..have_pages, layers: 0..worker.config.layers },
            reads: 0,
            released: false,
            deadline: None,
            landed: Landed {
                cached: CachedTokens::default(),
                tokens: tokens.len() - pages.start * worker.config.page_tokens,
                scores: Vec::new(),
            },
            pages,
        };
        self.rooms.insert(room, import);
        room
    }

    pub fn message(&mut self, room: RoomId, message: ToDecode, worker: &mut Worker) -> Option<Ending> {
        let import = self.rooms.get_mut(&room)?;
        let accepted = match message {
            ToDecode::Offer(offer) => import.offered(*offer, worker),
            ToDecode::Ready(ready) => import.read(room, ready, worker),
            ToDecode::Scores(scores) => import.scored(scores, worker),
            ToDecode::Intact if import.released => {
                return self.close(room, worker).map(|(id, landed)| (id, Ok(landed)));
            }
            ToDecode::Intact => false,
            ToDecode::Revoked(reason) => return self.fail(room, reason, worker),
        };
        if !accepted {
            return self.fail(room, "the prefill worker broke the protocol".into(), worker);
        }
        import.advance(room, worker);
        None
    }

    pub fn read_finished(&mut self, room: RoomId, outcome: Outcome, worker: &mut Worker) -> Option<Ending> {
        let Some(import) = self.rooms.get_mut(&room) else {
            self.fenced_reads -= 1;
            return None;
        };
        import.reads -= 1;
        if let Err(reason) = outcome {
            return self.fail(room, reason, worker);
        }
        import.deadline = None;
        import.advance(room, worker);
        None
    }

    pub fn fail(&mut self, room: RoomId, reason: String, worker: &mut Worker) -> Option<Ending> {
        self.cancel(room, worker).map(|id| (id, Err(reason)))
    }

    /// Ends a room, unless it has ended. Its reads keep their own leases until the ranks have drained them.
    pub fn cancel(&mut self, room: RoomId, worker: &mut Worker) -> Option<SeqId> {
        let (id, _) = self.close(room, worker)?;
        worker.act(Action::ToPrefill(room, ToPrefill::Cancel));
        Some(id)
    }

    fn close(&mut self, room: RoomId, worker: &mut Worker) -> Option<(SeqId, Landed)> {
        let import = self.rooms.remove(&room)?;
        self.fenced_reads += import.reads;
        worker.issue(Command::Fence(room), Purpose::Fence);
        worker.cache.release(import.lease);
        Some((import.sequence, import.landed))
    }

    pub fn deadlines(&self) -> impl Iterator<Item = (RoomId, Tick)> {
        self.rooms.iter().filter_map(|(&room, import)| Some((room, import.deadline?)))
    }
}

/// The handlers say whether the message was in order.
impl Import {
    fn offered(&mut self, Offer { export, holders, pages, cached }: Offer, worker: &Worker) -> bool {
        let whole =
            pages.len() == worker.config.pages.len() && pages.iter().all(|pages| pages.len() == self.pages.len());
        self.landed.cached = cached;
        self.offer.replace(Offered { export, holders: holders.into(), pages }).is_none() && whole
    }

    fn scored(&mut self, scores: Vec<Scored>, worker: &Worker) -> bool {
        let known = |id| id < worker.config.vocab_size;
        let valid = scores.iter().all(|score| known(score.id) && score.top.iter().all(|other| known(other.id)));
        self.landed.scores.extend(scores);
        valid && self.landed.scores.len() <= self.scores_wanted
    }

    fn read(&mut self, room: RoomId, ready: Ready, worker: &mut Worker) -> bool {
        let (last, layers) = (&self.announced, worker.config.layers);
        let follows = if last.layers.end == layers {
            ready.pages.start == last.pages.end && ready.layers.start == 0
        } else {
            ready.pages == last.pages && ready.layers.start == last.layers.end
        };
        let inside = ready.pages.end as usize <= self.pages.end && ready.layers.end <= layers;
        let empty = ready.pages.is_empty() || ready.layers.is_empty();
        let Some(offer) = self.offer.as_ref().filter(|_| follows && inside && !empty) else { return false };
        for start in (ready.pages.start as usize..ready.pages.end as usize).step_by(PAGES_IN_A_READ) {
            let own = worker.cache.pages(&self.lease, start..(start + PAGES_IN_A_READ).min(ready.pages.end as usize));
            let skip = start - self.pages.start;
            let pair = |(own, theirs): (&Vec<PageId>, &Vec<PageId>)| {
                let ends = own.iter().zip(&theirs[skip..]).zip(&self.tags[skip..]);
                ends.map(|((&dst, &src), &tag)| PageRead { src, dst, tag }).collect()
            };
            let pages = own.iter().zip(&offer.pages).map(pair).collect();
            let holders = Arc::clone(&offer.holders);
            let read = Read { room, export: offer.export, holders, layers: ready.layers.clone(), pages };
            let lease = worker.cache.share(&self.lease);
            worker.issue(Command::Read(read), Purpose::Read(room, lease));
            self.reads += 1;
        }
        self.announced = ready;
        true
    }

    /// Sends the release once everything has arrived, and keeps a deadline while the wait is on the link.
    fn advance(&mut self, room: RoomId, worker: &mut Worker) {
        let Ready { pages, layers } = &self.announced;
        let announced =
            self.offer.is_some() && pages.end as usize == self.pages.end && layers.end == worker.config.layers;
        if announced && self.reads == 0 && self.landed.scores.len() == self.scores_wanted && !self.released {
            self.released = true;
            worker.act(Action::ToPrefill(room, ToPrefill::Release));
        }
        if self.reads > 0 || self.released {
            self.deadline.get_or_insert(worker.now + worker.config.handoff_timeout);
        }
    }
}
