//! The numbered command stream to the ranks, and the gathering of their reports.
//!
//! Ranks have no policy and no clock. Each runs its steps in order, and carries out a `Grant` before it starts any later
//! command. Reads finish in any order.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use baton_batch::Batch;
use baton_hicache::{Cache, Lease, PageId, PerGroup};
use baton_request::Scored;
use baton_transfer::Read;
use baton_transfer::protocol::{ExportId, RoomId};
use serde::{Deserialize, Serialize};

use crate::{Action, Config, Counters, Tick};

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
}

/// From one rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Report {
    /// This step's stamps are written in all of the rank's layers below this one.
    Layers(CommandId, u32),
    /// The rank has finished this command.
    Finished(CommandId, Outcome),
}

/// A step's picks, from the rank that has the logits, or why a read failed. Anything else finishes with an empty list.
pub type Outcome = Result<Vec<Scored>, String>;

/// What a command was issued for, with the lease that must outlive it.
pub(crate) enum Purpose {
    Step,
    Grant(RoomId),
    Revoke(Lease),
    Read(RoomId, Lease),
    Fence,
}

struct Pending {
    purpose: Purpose,
    /// For each rank, the layers that it has done; [`FINISHED`] once it has finished.
    layers: Vec<u32>,
    outcome: Outcome,
}

const FINISHED: u32 = u32::MAX;

/// What every part of the scheduler works with: the pages, the ranks and the way out.
pub(crate) struct Worker {
    pub config: Config,
    /// When the event that is being handled happened.
    pub now: Tick,
    pub cache: Cache,
    pub counters: Counters,
    pub actions: VecDeque<Action>,
    next_command: u64,
    pending: HashMap<CommandId, Pending>,
}

impl Worker {
    pub fn new(config: Config) -> Self {
        Self {
            cache: Cache::new(&config.pages),
            config,
            now: Tick::ZERO,
            counters: Counters::default(),
            actions: VecDeque::new(),
            next_command: 0,
            pending: HashMap::new(),
        }
    }

    pub fn act(&mut self, action: Action) {
        self.actions.push_back(action);
    }

    pub fn issue(&mut self, command: Command, purpose: Purpose) -> CommandId {
        let id = CommandId(self.next_command);
        self.next_command += 1;
        self.pending.insert(id, Pending { purpose, layers: vec![0; self.config.ranks.len()], outcome: Ok(Vec::new()) });
        self.act(Action::ToRanks(id, Arc::new(command)));
        id
    }

    /// Takes one rank's report. Once every rank has finished the command, gives its outcome: any failure wins.
    pub fn gather(&mut self, rank: usize, report: Report) -> Option<(CommandId, Purpose, Outcome)> {
        let (id, layers, outcome) = match report {
            Report::Layers(id, layers) => (id, layers, Ok(Vec::new())),
            Report::Finished(id, outcome) => (id, FINISHED, outcome),
        };
        let pending =
            self.pending.get_mut(&id).unwrap_or_else(|| panic!("rank {rank} reported on {id:?}, which has ended"));
        pending.layers[rank] = layers;
        if pending.outcome.as_ref().is_ok_and(Vec::is_empty) {
            pending.outcome = outcome;
        }
        if pending.layers.iter().any(|&layers| layers != FINISHED) {
            return None;
        }
        self.pending.remove(&id).map(|pending| (id, pending.purpose, pending.outcome))
    }

    /// The layers of a step that every rank has done.
    pub fn layers_done(&self, step: CommandId) -> u32 {
        let slowest = self.pending.get(&step).and_then(|pending| pending.layers.iter().copied().min());
        slowest.unwrap_or(FINISHED).min(self.config.layers)
    }
}
