//! The numbered command stream to the ranks, and the gathering of their reports.
//!
//! Ranks have no policy and no clock. Each runs its steps in order, and carries out a `Grant` before it starts any later
//! command. Everything else finishes in any order. A command leaves out any page of a block that is the scratch page.

use std::collections::HashMap;
use std::sync::Arc;

use baton_batch::{Batch, SamplingParams};
use baton_hicache::{Block, CacheGroups, Lease, PageId, PageKey, PerGroup, Tag, Tier};
use baton_request::Scored;
use baton_transfer::Read;
use baton_transfer::protocol::{ExportId, Holder, RoomId};
use serde::{Deserialize, Serialize};

use crate::consensus::explain;
use crate::sequence::SeqId;
use crate::{Divergence, Order};

/// A command's place in the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CommandId(pub u64);

/// The same for every rank, as page ids are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Run a forward pass.
    Step {
        /// Its work.
        batch: Batch,
        /// Whether a peer is waiting for its pages, so that [`Report::Layers`] is worth sending often.
        streams: bool,
    },
    /// Give a step in flight its late draws, in order.
    SamplingParams(CommandId, Vec<SamplingParams>),
    /// Let peers read these pages.
    Grant(ExportId, PerGroup<Vec<PageId>>),
    /// End a grant. It finishes when no peer is reading.
    Revoke(ExportId),
    /// Pull pages. It finishes, well or badly, when nothing more will be written to them.
    Read(Read),
    /// Cut off a room's reads, and forget the room.
    Fence(RoomId),
    /// Copy pages to this tier from the other of L1 and L2, and check them. It counts the good ones, from the first.
    Copy(Tier, Vec<PageCopy>),
    /// Check these pages of a tier, which are sealed or have been stamped, against their trailers.
    Check(Tier, Vec<(Block, Tag)>),
    /// Count how many of these consecutive pages L3 has, with all that each group needs to resume after them.
    Lookup(Vec<PageKey>),
    /// Fill these pages from L3. It counts the good ones, from the first, when nothing more will be written.
    Load(Vec<PageKey>, Vec<Block>),
    /// Offer L3 the last pages of a chain of keys. It finishes when they are no longer being read, and fails if one was bad.
    Save(Vec<PageKey>, Vec<Block>),
    /// Remove these pages from L3. No later load finds them.
    Forget(Vec<PageKey>),
    /// Have a lookup, a load or a save finish with what it has, without waiting for L3.
    Cancel(CommandId),
    /// Copy a page within L1, and check it. It counts 1 if the page is good.
    Duplicate {
        /// A sealed page.
        from: Block,
        /// One that is filling.
        to: Block,
        /// What it must be.
        tag: Tag,
    },
}

impl Command {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Step { .. } => "step",
            Self::SamplingParams(..) => "draws",
            Self::Grant(..) => "grant",
            Self::Revoke(_) => "revoke",
            Self::Read(_) => "read",
            Self::Fence(_) => "fence",
            Self::Copy(..) => "copy",
            Self::Check(..) => "check",
            Self::Lookup(_) => "lookup",
            Self::Load(..) => "load",
            Self::Save(..) => "save",
            Self::Forget(_) => "forget",
            Self::Cancel(_) => "cancel",
            Self::Duplicate { .. } => "duplicate",
        }
    }
}

/// One page of a [`Command::Copy`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PageCopy {
    /// In L1.
    pub device: Block,
    /// In L2.
    pub host: Block,
    /// What it must be.
    pub tag: Tag,
}

/// From one rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// This step's stamps are written in all of the rank's layers below this one.
    Layers(CommandId, u32),
    /// The rank has finished this command.
    Finished(CommandId, Outcome),
    /// The rank's [`ConsensusChecker`](crate::ConsensusChecker) has stopped it at this command.
    Divergence(CommandId, Divergence),
    /// The rank is computing. It is a sign of health, and changes nothing.
    Busy,
}

/// How a command ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// There is nothing to say.
    Done,
    /// A step's picks. Ranks that do not have the logits make none.
    Sampled(Vec<Scored>),
    /// What a copy, a lookup or a load counted.
    Pages(usize),
    /// Why a read or a save failed.
    Failed(String),
    /// The pages that failed a check, by their place in the command, and why.
    Bad(Vec<(usize, String)>),
}

impl Outcome {
    /// A page is good only if it is good on every rank. Fails if two ranks have picked different tokens.
    fn and(self, other: Self) -> Option<Self> {
        Some(match (self, other) {
            (Self::Pages(one), Self::Pages(other)) => Self::Pages(one.min(other)),
            (Self::Bad(mut one), Self::Bad(mut other)) => {
                other.retain(|(page, _)| one.iter().all(|(known, _)| known != page));
                one.append(&mut other);
                Self::Bad(one)
            }
            (Self::Sampled(one), Self::Sampled(other)) if one.is_empty() => Self::Sampled(other),
            (Self::Sampled(one), Self::Sampled(other)) if one.iter().zip(&other).any(|(a, b)| a.id != b.id) => {
                return None;
            }
            (Self::Done, outcome) | (outcome, _) => outcome,
        })
    }

    pub(crate) fn bad_pages(self) -> Vec<(usize, String)> {
        if let Self::Bad(pages) = self { pages } else { unreachable!("{self:?} is not a check's") }
    }

    pub(crate) fn pages(&self) -> usize {
        if let Self::Pages(pages) = *self { pages } else { unreachable!("{self:?} is not a count of pages") }
    }
}

/// What a command was issued for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Step,
    Grant(RoomId),
    Read(RoomId),
    Lookup(SeqId),
    /// Cached pages, for a sequence.
    Restore(SeqId),
    /// Pages from L2, for a peer.
    Stage(RoomId),
    BackUp,
    Save,
    Sweep,
    Check,
    /// Nothing waits for it.
    None,
}

/// A command that has not ended, with the leases on L1 and L2 that must outlive it.
pub(crate) struct Pending {
    pub order: Arc<Order>,
    pub purpose: Purpose,
    pub leases: Vec<(Tier, Lease)>,
    pub outcome: Outcome,
    /// For each rank, the layers that it has done; [`FINISHED`] once it has finished.
    layers: Vec<u32>,
}

const FINISHED: u32 = u32::MAX;

pub(crate) struct Ranks {
    groups: CacheGroups,
    /// Each rank's, since it has nothing to do in the layers before that.
    first_layers: Vec<u32>,
    issued: u64,
    pending: HashMap<CommandId, Pending>,
}

impl Ranks {
    pub fn new(ranks: &[Holder], groups: &CacheGroups) -> Self {
        let first = |rank: &Holder| rank.layouts.iter().flat_map(|layout| layout.layers.first()).copied().min();
        Self {
            first_layers: ranks.iter().map(|rank| first(rank).unwrap_or(0)).collect(),
            groups: groups.clone(),
            issued: 0,
            pending: HashMap::new(),
        }
    }

    pub fn next_id(&self) -> CommandId {
        CommandId(self.issued)
    }

    pub fn expect(&mut self, order: Arc<Order>, purpose: Purpose, leases: Vec<(Tier, Lease)>) {
        self.issued += 1;
        let layers = self.first_layers.clone();
        self.pending.insert(order.id, Pending { order, purpose, leases, outcome: Outcome::Done, layers });
    }

    /// Takes one rank's report, and gives the command once every rank has finished it. Fails if the rank has diverged.
    pub fn gather(&mut self, rank: usize, report: Report) -> Result<Option<Pending>, String> {
        let (Report::Layers(id, _) | Report::Finished(id, _) | Report::Divergence(id, _)) = report else {
            return Ok(None);
        };
        let diverged = |how| format!("rank {rank} diverged from the leader at command {}: {how}", id.0);
        let pending = self.pending.get_mut(&id).filter(|pending| pending.layers[rank] != FINISHED);
        let pending = pending.ok_or_else(|| diverged("it reported on a command that it had finished or never had"))?;
        match report {
            Report::Divergence(_, dissent) => return Err(explain(&self.groups, rank, &pending.order, &dissent)),
            Report::Busy => {}
            Report::Layers(_, layers) => pending.layers[rank] = layers,
            Report::Finished(_, outcome) => {
                pending.layers[rank] = FINISHED;
                let so_far = std::mem::replace(&mut pending.outcome, Outcome::Done);
                pending.outcome =
                    so_far.and(outcome).ok_or_else(|| diverged("it picked other tokens than another rank"))?;
            }
        }
        Ok(if pending.layers.iter().all(|&layers| layers == FINISHED) { self.pending.remove(&id) } else { None })
    }

    /// The layers of a step that every rank has done, or more than there are if it has finished.
    pub fn layers_done(&self, step: CommandId) -> u32 {
        // A later stage has nothing to do in the first layers, so they can be done before it has taken their grant.
        if self.pending.iter().any(|(&id, pending)| id < step && matches!(pending.purpose, Purpose::Grant(_))) {
            return 0;
        }
        self.pending.get(&step).and_then(|pending| pending.layers.iter().copied().min()).unwrap_or(FINISHED)
    }

    /// Whether a command that came after `command`, for such a purpose, has yet to end.
    pub fn any_since(&self, command: CommandId, is_such: impl Fn(Purpose) -> bool) -> bool {
        self.pending.iter().any(|(&id, pending)| id > command && is_such(pending.purpose))
    }

    /// Whether a command holds pages of a table that nothing else wants, which will come back by themselves.
    pub fn is_draining(&self, is_wanted: impl Fn(Purpose, CommandId) -> bool) -> bool {
        self.pending.iter().any(|(&id, pending)| !pending.leases.is_empty() && !is_wanted(pending.purpose, id))
    }
}
