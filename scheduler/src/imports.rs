//! The pulling side of hand-offs and of peer fetches.
//!
//! The peer is not trusted: its messages must add up to exactly the tiles that were claimed, and each tile is checked
//! against a tag made here.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;

use baton_hicache::{Lease, PageId, PageKey, PerGroup, PrefixCache, Tag};
use baton_request::{CachedTokens, Scored};
use baton_transfer::protocol::{Claim, ExportId, Fetch, Holder, Offer, Ready, RoomId, ToDecode, ToPrefill};
use baton_transfer::{PageRead, Read};

use crate::cache::Tiers;
use crate::ids::SeqId;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::sequence::Sequence;
use crate::{Action, Command, Config, Outcome, Tick};

/// Each finished read puts off the deadline, so a slow link that keeps moving is not mistaken for a stalled one.
const PAGES_IN_A_READ: usize = 256;

/// What a hand-off or a fetch brought.
#[derive(Default)]
pub(crate) struct Imported {
    pub cached: CachedTokens,
    pub without_snapshot: u32,
    pub pages: usize,
    pub tokens: usize,
    pub scores: Vec<Scored>,
    /// When the offer came.
    pub offered: Tick,
    /// When the last announcement came.
    pub computed: Tick,
}

/// A room that has ended, its sequence, and what it brought or why it failed.
pub(crate) type ImportEnd = (RoomId, SeqId, Result<Imported, String>);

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
    /// The last pages and layers that the peer announced.
    announced: Ready,
    reads: usize,
    released: bool,
    /// None while prefill queues or computes, which may take any time. If prefill dies, the control channel reports it.
    deadline: Option<Tick>,
    imported: Imported,
}

pub(crate) struct Imports {
    config: Arc<Config>,
    rooms: BTreeMap<RoomId, Import>,
    opened: u64,
}

impl Imports {
    pub fn new(config: &Arc<Config>) -> Self {
        Self { config: Arc::clone(config), rooms: BTreeMap::new(), opened: 0 }
    }

    pub fn len(&self) -> usize {
        self.rooms.len()
    }

    pub fn contains(&self, room: RoomId) -> bool {
        self.rooms.contains_key(&room)
    }

    /// Asks the sequence's prefill worker for the pages of its prompt that follow the first `have`.
    pub fn claim(
        &mut self,
        id: SeqId,
        sequence: &Sequence,
        table: &Lease,
        have: usize,
        tiers: &mut Tiers,
        out: &mut Outbox,
    ) -> RoomId {
        let tokens = sequence.all_but_last();
        let tags = (have..self.config.pages_for(tokens.len())).map(|page| sequence.chain.tag(page, tokens)).collect();
        let mut import = Import::new(id, tiers.device.share(table), have, tags, &self.config);
        import.scores_wanted = sequence.scoring.map_or(0, |scoring| sequence.tokens.len() - scoring.from as usize);
        import.imported.tokens = tokens.len() - have * self.config.page_tokens();
        let claim = Claim {
            prompt: sequence.tokens.clone(),
            namespace: (*sequence.namespace).clone(),
            have_pages: have as u32,
            scoring: sequence.scoring,
            hint: sequence.sources.hint.clone(),
            id: sequence.answer().map(|answer| answer.name.clone()).unwrap_or_default(),
            priority: sequence.priority,
            cache_share: sequence.owner.limit,
            lineage: sequence.variant.lineage(),
            asked_tokens: sequence.asked_tokens.as_deref().unwrap_or_default().to_vec(),
            tenant_tokens: sequence.sources.tenant_tokens,
        };
        self.open(sequence.prefill.expect("a hand-off has a peer"), ToPrefill::Claim(Box::new(claim)), import, out)
    }

    /// Asks `peer` for those of `keys` that come after the table's sealed pages.
    pub fn fetch(
        &mut self,
        id: SeqId,
        peer: SocketAddr,
        (keys, boundary): (&[PageKey], usize),
        table: &Lease,
        tiers: &mut Tiers,
        out: &mut Outbox,
    ) -> RoomId {
        let have = tiers.device.sealed(table);
        let tags = keys[have..].iter().map(PageKey::tag).collect();
        let mut import = Import::new(id, tiers.device.share(table), have, tags, &self.config);
        import.takes_fewer = true;
        // A peer answers a fetch without queueing or computing.
        import.deadline = Some(out.now + self.config.handoff_timeout);
        let fetch = Fetch { keys: keys.to_vec(), have_pages: have as u32, boundary: boundary as u32 };
        self.open(peer, ToPrefill::Fetch(fetch), import, out)
    }

    fn open(&mut self, peer: SocketAddr, first: ToPrefill, import: Import, out: &mut Outbox) -> RoomId {
        let room = RoomId(self.opened);
        self.opened += 1;
        out.push(Action::Open(room, peer));
        out.push(Action::ToPrefill(room, Box::new(first)));
        self.rooms.insert(room, import);
        room
    }

    pub fn message(
        &mut self,
        room: RoomId,
        message: ToDecode,
        tiers: &mut Tiers,
        out: &mut Outbox,
    ) -> Option<ImportEnd> {
        let import = self.rooms.get_mut(&room)?;
        let accepted = match message {
            ToDecode::Offer(offer) => import.offered(*offer, &mut tiers.device, &self.config, out.now),
            ToDecode::Ready(ready) => import.read(room, ready, &self.config, tiers, out),
            ToDecode::Scores(scores) => import.scored(scores, &self.config),
            ToDecode::Intact if import.released => {
                return self.close(room, tiers, out).map(|(id, imported)| (room, id, Ok(imported)));
            }
            ToDecode::Intact => false,
            ToDecode::Revoked(reason) => return self.fail(room, reason, tiers, out),
        };
        if !accepted {
            return self.fail(room, "the peer broke the protocol".into(), tiers, out);
        }
        import.advance(room, &self.config, out);
        None
    }

    pub fn read_finished(
        &mut self,
        room: RoomId,
        outcome: Outcome,
        tiers: &mut Tiers,
        out: &mut Outbox,
    ) -> Option<ImportEnd> {
        let import = self.rooms.get_mut(&room)?;
        import.reads -= 1;
        if let Outcome::Failed(reason) = outcome {
            return self.fail(room, reason, tiers, out);
        }
        import.deadline = None;
        import.advance(room, &self.config, out);
        None
    }

    pub fn fail(&mut self, room: RoomId, reason: String, tiers: &mut Tiers, out: &mut Outbox) -> Option<ImportEnd> {
        self.cancel(room, tiers, out).map(|id| (room, id, Err(reason)))
    }

    /// Ends a room, unless it has ended. Its reads keep their own leases until the ranks have drained them.
    pub fn cancel(&mut self, room: RoomId, tiers: &mut Tiers, out: &mut Outbox) -> Option<SeqId> {
        let (id, _) = self.close(room, tiers, out)?;
        out.push(Action::ToPrefill(room, Box::new(ToPrefill::Cancel)));
        Some(id)
    }

    fn close(&mut self, room: RoomId, tiers: &mut Tiers, out: &mut Outbox) -> Option<(SeqId, Imported)> {
        let import = self.rooms.remove(&room)?;
        tiers.issue(Command::Fence(room), Purpose::None, out);
        tiers.device.release(import.lease);
        Some((import.sequence, import.imported))
    }

    pub fn deadlines(&self) -> impl Iterator<Item = (RoomId, Tick)> {
        self.rooms.iter().filter_map(|(&room, import)| Some((room, import.deadline?)))
    }
}

/// Each handler of a message says whether the message was in order.
impl Import {
    fn new(sequence: SeqId, lease: Lease, have: usize, tags: Vec<Tag>, config: &Config) -> Self {
        Self {
            sequence,
            lease,
            pages: have..have + tags.len(),
            takes_fewer: false,
            scores_wanted: 0,
            offer: None,
            announced: Ready { pages: have as u32..have as u32, layers: 0..config.layers },
            reads: 0,
            released: false,
            deadline: None,
            imported: Imported { pages: tags.len(), ..Imported::default() },
            tags,
        }
    }

    fn offered(&mut self, offer: Offer, device: &mut PrefixCache, config: &Config, now: Tick) -> bool {
        let (Offer { export, holders, pages, cached, tokens_without_snapshot }, asked) = (offer, self.pages.end);
        if self.takes_fewer {
            self.imported.pages = self.imported.pages.min(pages.first().map_or(0, Vec::len));
            self.pages.end = self.pages.start + self.imported.pages;
        }
        let whole =
            pages.len() == config.groups.all().len() && pages.iter().all(|pages| pages.len() == self.pages.len());
        if whole && self.offer.is_none() && self.pages.end < asked {
            // A shorter prefix may end with a snapshot of its own.
            for group in config.groups.snapshots().filter(|&group| pages[group].last().is_some_and(|it| it.is_real())) {
                device.move_state(&self.lease, group, asked - 1, self.pages.end - 1);
            }
        }
        self.imported.without_snapshot = tokens_without_snapshot;
        (self.imported.cached, self.imported.offered, self.imported.computed) = (cached, now, now);
        self.offer.replace(Offered { export, holders: holders.into(), pages }).is_none() && whole
    }

    fn scored(&mut self, scores: Vec<Scored>, config: &Config) -> bool {
        let known = |id| id < config.vocab_size;
        let valid = scores.iter().all(|score| known(score.id) && score.top.iter().all(|other| known(other.id)));
        self.imported.scores.extend(scores);
        valid && self.imported.scores.len() <= self.scores_wanted
    }

    fn read(&mut self, room: RoomId, ready: Ready, config: &Config, tiers: &mut Tiers, out: &mut Outbox) -> bool {
        let (last, layers) = (&self.announced, config.layers);
        let follows = if last.layers.end == layers {
            ready.pages.start == last.pages.end && ready.layers.start == 0
        } else {
            ready.pages == last.pages && ready.layers.start == last.layers.end
        };
        let inside = ready.pages.end as usize <= self.pages.end && ready.layers.end <= layers;
        let empty = ready.pages.is_empty() || ready.layers.is_empty();
        let Some(offer) = self.offer.as_ref().filter(|_| follows && inside && !empty) else { return false };
        for start in (ready.pages.start as usize..ready.pages.end as usize).step_by(PAGES_IN_A_READ) {
            let own = tiers.device.pages(&self.lease, start..(start + PAGES_IN_A_READ).min(ready.pages.end as usize));
            let skip = start - self.pages.start;
            let pair = |(own, theirs): (&Vec<PageId>, &Vec<PageId>)| {
                let ends = own.iter().zip(&theirs[skip..]).zip(&self.tags[skip..]);
                ends.map(|((&dst, &src), &tag)| PageRead { src, dst, tag }).filter(|page| page.dst.is_real()).collect()
            };
            let pages = own.iter().zip(&offer.pages).map(pair).collect();
            let holders = Arc::clone(&offer.holders);
            let read = Read { room, export: offer.export, holders, layers: ready.layers.clone(), pages };
            tiers.issue_on(&self.lease, Command::Read(read), Purpose::Read(room), out);
            self.reads += 1;
        }
        (self.announced, self.imported.computed) = (ready, out.now);
        true
    }

    /// Sends the release once everything has arrived, and keeps a deadline while the wait is on the link.
    fn advance(&mut self, room: RoomId, config: &Config, out: &mut Outbox) {
        let Ready { pages, layers } = &self.announced;
        let announced = self.offer.is_some() && pages.end as usize == self.pages.end && layers.end == config.layers;
        if announced && self.reads == 0 && self.imported.scores.len() == self.scores_wanted && !self.released {
            self.released = true;
            out.push(Action::ToPrefill(room, Box::new(ToPrefill::Release)));
        }
        if self.reads > 0 || self.released {
            self.deadline.get_or_insert(out.now + config.handoff_timeout);
        }
    }
}
