//! The numbered command stream to the ranks, and the gathering of their reports.
//!
//! Ranks have no policy and no clock. Each runs its steps in order, and carries out a `Grant` before it starts any later
//! command. Everything else finishes in any order.

use std::collections::HashMap;

use baton_batch::Batch;
use baton_hicache::{Block, Lease, PageId, PageKey, PerGroup, Tag, Tier};
use baton_request::Scored;
use baton_transfer::Read;
use baton_transfer::protocol::{ExportId, RoomId};
use serde::{Deserialize, Serialize};

use crate::sequence::SeqId;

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
        /// Whether a peer is waiting for its pages, so that [`Report::Layers`] is worth sending.
        streams: bool,
    },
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
    /// Count how many of these consecutive pages L3 has.
    Lookup(Vec<PageKey>),
    /// Fill these pages from L3. It counts the good ones, from the first, when nothing more will be written.
    Load(Vec<PageKey>, Vec<Block>),
    /// Offer L3 the last pages of a chain of keys. It finishes when they are no longer being read.
    Save(Vec<PageKey>, Vec<Block>),
    /// Have a lookup or a load finish with what it has.
    Cancel(CommandId),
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
}

/// How a command ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Outcome {
    /// There is nothing to say.
    Done,
    /// A step's picks, from the rank that has the logits.
    Picks(Vec<Scored>),
    /// What a copy, a lookup or a load counted.
    Pages(usize),
    /// Why a read failed.
    Failed(String),
}

impl Outcome {
    /// A page is good only if it is good on every rank.
    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::Pages(one), Self::Pages(other)) => Self::Pages(one.min(other)),
            (Self::Done, outcome) | (outcome, _) => outcome,
        }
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
    /// Pages from L2 or L3, for a sequence.
    Restore(SeqId),
    /// Pages from L2, for a peer.
    Stage(RoomId),
    BackUp,
    Save,
    /// Nothing waits for it.
    None,
}

/// A command that has not ended, with the leases on L1 and L2 that must outlive it.
pub(crate) struct Pending {
    pub purpose: Purpose,
    pub leases: Vec<(Tier, Lease)>,
    pub outcome: Outcome,
    /// For each rank, the layers that it has done; [`FINISHED`] once it has finished.
    layers: Vec<u32>,
}

const FINISHED: u32 = u32::MAX;

pub(crate) struct Ranks {
    count: usize,
    issued: u64,
    pending: HashMap<CommandId, Pending>,
}

impl Ranks {
    pub fn new(count: usize) -> Self {
        Self { count, issued: 0, pending: HashMap::new() }
    }

    pub fn expect(&mut self, purpose: Purpose, leases: Vec<(Tier, Lease)>) -> CommandId {
        let id = CommandId(self.issued);
        self.issued += 1;
        self.pending.insert(id, Pending { purpose, leases, outcome: Outcome::Done, layers: vec![0; self.count] });
        id
    }

    /// Takes one rank's report, and gives the command once every rank has finished it.
    pub fn gather(&mut self, rank: usize, report: Report) -> Option<(CommandId, Pending)> {
        let (id, layers, outcome) = match report {
            Report::Layers(id, layers) => (id, layers, Outcome::Done),
            Report::Finished(id, outcome) => (id, FINISHED, outcome),
        };
        let pending =
            self.pending.get_mut(&id).unwrap_or_else(|| panic!("rank {rank} reported on {id:?}, which has ended"));
        pending.layers[rank] = layers;
        pending.outcome = std::mem::replace(&mut pending.outcome, Outcome::Done).and(outcome);
        if pending.layers.iter().all(|&layers| layers == FINISHED) { self.pending.remove_entry(&id) } else { None }
    }

    /// The layers of a step that every rank has done, or more than there are if it has finished.
    pub fn layers_done(&self, step: CommandId) -> u32 {
        self.pending.get(&step).and_then(|pending| pending.layers.iter().copied().min()).unwrap_or(FINISHED)
    }

    /// Whether a command holds pages of a table that nothing else wants, which will come back by themselves.
    pub fn is_draining(&self, is_wanted: impl Fn(Purpose, CommandId) -> bool) -> bool {
        self.pending.iter().any(|(&id, pending)| !pending.leases.is_empty() && !is_wanted(pending.purpose, id))
    }
}
