//! The numbered commands that every rank gets, and the reports that come back.
//!
//! Ranks have no policy and no clock. Each runs its steps, drafts and unloads in order, and carries out a `Grant` before it starts any later
//! command. Everything else finishes in any order. A command leaves out any page of a block that is the scratch page.

use std::collections::BTreeMap;
use std::path::PathBuf;

use baton_batch::{Batch, SamplingParams};
use baton_hicache::{Block, Owner, PageId, PageKey, PageTransition, PerGroup, Tag, Tier};
use baton_request::Scored;
use baton_transfer::Read;
use baton_transfer::protocol::{ExportId, Holder, RoomId};
use serde::{Deserialize, Serialize};

use crate::catalog::Loadable;
use crate::draft_job::DraftJob;

/// A command's place in the stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct CommandId(pub u64);

/// A command, with all that the leader has done to pages since the one before.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    /// One more than the last order's.
    pub id: CommandId,
    /// Allocations, seals and evictions, in L1 and in L2.
    pub transitions: [Vec<PageTransition>; 2],
    /// The digest of the leader's page states after them.
    pub digest: u64,
    /// What to do then.
    pub command: Command,
}

/// Why a rank has stopped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Divergence {
    /// It never had this order.
    Skipped,
    /// Its pages differ from the leader's. These are the transitions that it made for the order's.
    Differs([Vec<PageTransition>; 2]),
    /// The order would use a page that is not fit for it.
    Refused(String),
}

/// Work for the ranks. It is the same for every rank, as page ids are.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    /// Run a forward pass.
    Step {
        /// The tokens to compute.
        batch: Batch,
        /// Whether a peer is waiting for its pages, so that [`Report::Layers`] is worth sending often.
        streams: bool,
    },
    /// Give a step in flight its deferred sampling parameters, in order.
    SamplingParams(CommandId, Vec<SamplingParams>),
    /// Run the draft model, on the one rank that has it.
    Draft(Vec<DraftJob>),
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
    /// Check these pages of a tier, which are sealed or have their trailers, against their trailers.
    Check(Tier, Vec<(Block, Tag)>),
    /// Count how many of these consecutive pages L3 has, with all that each group needs to resume after them.
    Lookup(Vec<PageKey>),
    /// Fill these pages from L3. It counts the good ones, from the first, when nothing more will be written.
    Load(Vec<PageKey>, Vec<Block>),
    /// Offer L3 the last pages of a chain of keys. It finishes when they are no longer being read, and fails if one was bad.
    Save(Vec<PageKey>, Vec<Block>, Owner),
    /// Remove these pages from L3. No later load finds them.
    Forget(Vec<PageKey>),
    /// Have a lookup, a load or a save finish with what it has, without waiting for L3.
    Cancel(CommandId),
    /// Copy a page within L1, and check it. It counts 1 if the page is good.
    Duplicate {
        /// A sealed page.
        from: Block,
        /// A page that is filling.
        to: Block,
        /// The tag that the page must have.
        tag: Tag,
    },
    /// Read routed experts, as the steps before this command have stored them.
    Experts {
        /// A sequence's pages in their cache group.
        pages: Vec<PageId>,
        /// How many of its tokens to read.
        tokens: usize,
    },
    /// Change what the ranks have in memory.
    Memory(MemoryCommand),
}

/// A change to what the ranks have in memory. Steps go on meanwhile.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum MemoryCommand {
    /// Load the checkpoint or the adapter at this path.
    Load(Loadable, PathBuf),
    /// Free it, if it is loaded.
    Unload(Loadable),
    /// Give L1's memory back to the system, and stop serving pages. No page may be cached or held.
    ReleasePool,
    /// Take that memory again, and serve pages at new addresses.
    ResumePool,
}

impl Command {
    pub(crate) fn name(&self) -> &'static str {
        match self {
            Self::Step { .. } => "step",
            Self::SamplingParams(..) => "sampling parameters",
            Self::Draft(_) => "draft",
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
            Self::Experts { .. } => "experts",
            Self::Memory(_) => "memory",
        }
    }
}

/// One page of a [`Command::Copy`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PageCopy {
    /// The page in L1.
    pub device: Block,
    /// The page in L2.
    pub host: Block,
    /// The tag that the page must have.
    pub tag: Tag,
}

/// A message from one rank to the leader.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// This step's trailers are written in all of the rank's layers below this one.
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
    /// A step's sampled and scored tokens. Ranks that do not have the logits report none.
    Sampled(Vec<Scored>),
    /// Each job's draft, with the draft model's logprobs.
    Drafted(Vec<Vec<Scored>>),
    /// What a copy, a lookup or a load counted.
    Pages(usize),
    /// Why a read, a save or a change to memory failed.
    Failed(String),
    /// The pages that failed a check, by their place in the command, and why.
    Bad(Vec<(usize, String)>),
    /// Each token's routed experts, by layer.
    Experts(BTreeMap<u32, Vec<u16>>),
    /// A checkpoint or an adapter is sound.
    Loaded {
        /// Its digest.
        digest: String,
        /// Whether there was room for it. If not, some ranks may hold their part of it all the same.
        fits: bool,
    },
    /// Where the ranks now serve pages, by rank.
    Holders(BTreeMap<usize, Holder>),
}

impl Outcome {
    /// A page is good only if it is good on every rank. Fails if two ranks have sampled different tokens.
    pub(crate) fn and(self, other: Self) -> Option<Self> {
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
            (Self::Experts(one), Self::Experts(other)) => Self::Experts(one.into_iter().chain(other).collect()),
            (Self::Holders(one), Self::Holders(other)) => Self::Holders(one.into_iter().chain(other).collect()),
            (Self::Loaded { digest, fits }, Self::Loaded { digest: other, fits: also }) => match digest == other {
                true => Self::Loaded { digest, fits: fits && also },
                false => Self::Failed("the ranks found different files at that path".into()),
            },
            (Self::Loaded { .. } | Self::Holders(_), failed @ Self::Failed(_)) => failed,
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
