//! The pulling side of hand-offs and of peer fetches. It believes nothing: a peer's messages must add up to exactly the tiles that were
//! claimed, and each tile is checked against a tag made here.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use baton_hicache::{Lease, PageId, PageKey, PerGroup, Tag, Tier};
use baton_request::{CachedTokens, Scored};
use baton_transfer::protocol::{Claim, ExportId, Fetch, Holder, Offer, Ready, RoomId, ToDecode, ToPrefill};
use baton_transfer::{PageRead, Read};

use crate::ranks::Purpose;
use crate::sequence::{Resident, SeqId};
use crate::worker::Worker;
use crate::{Action, Command, Outcome, Tick};

/// Each finished read puts off the deadline, so a slow link that keeps moving is not mistaken for a stalled one.
const PAGES_IN_A_READ: usize = 256;

/// What a hand-off brought.
#[derive(Default)]
pub(crate) struct Landed {
    pub cached: CachedTokens,
    pub pages: usize,
    pub tokens: usize,
    pub scores: Vec<Scored>,
    /// When the offer came, and the last announcement.
    pub offered: Tick,
    pub computed: Tick,
}

/// How a room ended, for whose sake.
pub(crate) type Ending = (RoomId, SeqId, Result<Landed, String>);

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
    /// Whether an offer of only the first of them will do.
    takes_fewer: bool,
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
}

impl Imports {
    pub fn len(&self) -> usize {
        self.rooms.len()
    }

    pub fn contains(&self, room: RoomId) -> bool {
        self.rooms.contains_key(&room)
    }

    /// Asks the sequence's prefill worker for the pages of its prompt that follow the first `have`.
    pub fn claim(&mut self, id: SeqId, resident: &Resident, have: usize, worker: &mut Worker) -> RoomId {
        let sequence = &resident.sequence;
        let tokens = sequence.all_but_last();
        let tags = (have..worker.config.pages_for(tokens.len())).map(|page| sequence.chain.tag(page, tokens)).collect();
        let mut import = Import::new(id, &resident.lease, have, tags, worker);
        import.scores_wanted = sequence.scoring.map_or(0, |scoring| sequence.tokens.len() - scoring.from as usize);
        import.landed.tokens = tokens.len() - have * worker.config.page_tokens();
        let claim = Claim {
            prompt: sequence.tokens.clone(),
            namespace: (*sequence.namespace).clone(),
            have_pages: have as u32,
            scoring: sequence.scoring,
            hint: sequence.sources.hint.clone(),
            id: sequence.answer().map(|answer| answer.name.clone()).unwrap_or_default(),
        };
        self.open(sequence.prefill.expect("a hand-off has a peer"), ToPrefill::Claim(claim), import, worker)
    }

    /// Asks `peer` for those of `keys` that come after the table's sealed pages.
    pub fn fetch(
        &mut self,
        id: SeqId,
        peer: SocketAddr,
        (keys, boundary): (&[PageKey], usize),
        table: &Lease,
        worker: &mut Worker,
    ) -> RoomId {
        let have = worker.cache.sealed(table);
        let mut import = Import::new(id, table, have, keys[have..].iter().map(PageKey::tag).collect(), worker);
        import.takes_fewer = true;
        // A peer answers a fetch without queueing or computing.
        import.deadline = Some(worker.now + worker.config.handoff_timeout);
        let fetch = Fetch { keys: keys.to_vec(), have_pages: have as u32, boundary: boundary as u32 };
        self.open(peer, ToPrefill::Fetch(fetch), import, worker)
    }

    fn open(&mut self, peer: SocketAddr, first: ToPrefill, import: Import, worker: &mut Worker) -> RoomId {
        let room = RoomId(self.opened);
        self.opened += 1;
        worker.act(Action::Open(room, peer));
        worker.act(Action::ToPrefill(room, Box::new(first)));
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
                return self.close(room, worker).map(|(id, landed)| (room, id, Ok(landed)));
            }
            ToDecode::Intact => false,
            ToDecode::Revoked(reason) => return self.fail(room, reason, worker),
        };
        if !accepted {
            return self.fail(room, "the peer broke the protocol".into(), worker);
        }
        import.advance(room, worker);
        None
    }

    pub fn read_finished(&mut self, room: RoomId, outcome: Outcome, worker: &mut Worker) -> Option<Ending> {
        let import = self.rooms.get_mut(&room)?;
        import.reads -= 1;
        if let Outcome::Failed(reason) = outcome {
            return self.fail(room, reason, worker);
        }
        import.deadline = None;
        import.advance(room, worker);
        None
    }

    pub fn fail(&mut self, room: RoomId, reason: String, worker: &mut Worker) -> Option<Ending> {
        self.cancel(room, worker).map(|id| (room, id, Err(reason)))
    }

    /// Ends a room, unless it has ended. Its reads keep their own leases until the ranks have drained them.
    pub fn cancel(&mut self, room: RoomId, worker: &mut Worker) -> Option<SeqId> {
        let (id, _) = self.close(room, worker)?;
        worker.act(Action::ToPrefill(room, Box::new(ToPrefill::Cancel)));
        Some(id)
    }

    fn close(&mut self, room: RoomId, worker: &mut Worker) -> Option<(SeqId, Landed)> {
        let import = self.rooms.remove(&room)?;
        worker.issue(Command::Fence(room), Purpose::None);
        worker.cache.release(import.lease);
        Some((import.sequence, import.landed))
    }

    pub fn deadlines(&self) -> impl Iterator<Item = (RoomId, Tick)> {
        self.rooms.iter().filter_map(|(&room, import)| Some((room, import.deadline?)))
    }
}

/// The handlers say whether the message was in order.
impl Import {
    fn new(sequence: SeqId, table: &Lease, have: usize, tags: Vec<Tag>, worker: &mut Worker) -> Self {
        Self {
            sequence,
            lease: worker.cache.share(table),
            pages: have..have + tags.len(),
            takes_fewer: false,
            scores_wanted: 0,
            offer: None,
            announced: Ready { pages: have as u32..have as u32, layers: 0..worker.config.layers },
            reads: 0,
            released: false,
            deadline: None,
            landed: Landed { pages: tags.len(), ..Landed::default() },
            tags,
        }
    }

    fn offered(&mut self, Offer { export, holders, pages, cached }: Offer, worker: &Worker) -> bool {
        if self.takes_fewer {
            self.landed.pages = self.landed.pages.min(pages.first().map_or(0, Vec::len));
            self.pages.end = self.pages.start + self.landed.pages;
        }
        let whole = pages.len() == worker.config.groups.all().len()
            && pages.iter().all(|pages| pages.len() == self.pages.len());
        (self.landed.cached, self.landed.offered, self.landed.computed) = (cached, worker.now, worker.now);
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
                ends.map(|((&dst, &src), &tag)| PageRead { src, dst, tag }).filter(|page| page.dst.is_real()).collect()
            };
            let pages = own.iter().zip(&offer.pages).map(pair).collect();
            let holders = Arc::clone(&offer.holders);
            let read = Read { room, export: offer.export, holders, layers: ready.layers.clone(), pages };
            let lease = worker.cache.share(&self.lease);
            worker.issue_holding(Command::Read(read), Purpose::Read(room), vec![(Tier::Device, lease)]);
            self.reads += 1;
        }
        (self.announced, self.landed.computed) = (ready, worker.now);
        true
    }

    /// Sends the release once everything has arrived, and keeps a deadline while the wait is on the link.
    fn advance(&mut self, room: RoomId, worker: &mut Worker) {
        let Ready { pages, layers } = &self.announced;
        let announced =
            self.offer.is_some() && pages.end as usize == self.pages.end && layers.end == worker.config.layers;
        if announced && self.reads == 0 && self.landed.scores.len() == self.scores_wanted && !self.released {
            self.released = true;
            worker.act(Action::ToPrefill(room, Box::new(ToPrefill::Release)));
        }
        if self.reads > 0 || self.released {
            self.deadline.get_or_insert(worker.now + worker.config.handoff_timeout);
        }
    }
}
