//! The commands that ranks have yet to finish, and the gathering of their reports.

use std::collections::HashMap;
use std::sync::Arc;

use baton_hicache::{CacheGroups, Lease, Tier};
use baton_request::Finish;
use baton_transfer::protocol::{Holder, RoomId};

use crate::consensus::explain;
use crate::ids::SeqId;
use crate::{CommandId, Order, Outcome, Report, RequestId};

/// What a command was issued for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Step,
    Draft,
    Grant(RoomId),
    Read(RoomId),
    Lookup(SeqId),
    /// To restore cached pages for a sequence.
    Restore(SeqId),
    /// To bring pages from L2 into L1 for a peer's fetch.
    Stage(RoomId),
    BackUp,
    Save,
    Sweep,
    Check,
    /// To read the routed experts of an answer that has ended so.
    Experts(RequestId, Finish),
    /// For an [`Event::Memory`](crate::Event::Memory).
    Memory,
    /// To free what is retired.
    Unload,
    /// Nothing waits for it.
    None,
}

/// A command that has not ended, with the leases on L1 and L2 that must outlive it.
pub(crate) struct PendingCommand {
    pub order: Arc<Order>,
    pub purpose: Purpose,
    pub leases: Vec<(Tier, Lease)>,
    pub outcome: Outcome,
    /// For each rank, the layers that it has done; [`FINISHED`] once it has finished.
    layers: Vec<u32>,
}

const FINISHED: u32 = u32::MAX;

pub(crate) struct PendingCommands {
    groups: CacheGroups,
    /// Each rank's first layer. The layers before it count as done for that rank.
    first_layers: Vec<u32>,
    issued: u64,
    pending: HashMap<CommandId, PendingCommand>,
}

impl PendingCommands {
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
        self.pending.insert(order.id, PendingCommand { order, purpose, leases, outcome: Outcome::Done, layers });
    }

    /// Takes one rank's report, and gives the command once every rank has finished it. Fails if the rank has diverged.
    pub fn gather(&mut self, rank: usize, report: Report) -> Result<Option<PendingCommand>, String> {
        let (Report::Layers(id, _) | Report::Finished(id, _) | Report::Divergence(id, _)) = report else {
            return Ok(None);
        };
        let diverged = |how| format!("rank {rank} diverged from the leader at command {}: {how}", id.0);
        let pending = self.pending.get_mut(&id).filter(|pending| pending.layers[rank] != FINISHED);
        let pending = pending.ok_or_else(|| diverged("it reported on a command that it had finished or never had"))?;
        match report {
            Report::Divergence(_, divergence) => return Err(explain(&self.groups, rank, &pending.order, &divergence)),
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

    /// How many commands for such a purpose have yet to end.
    pub fn count(&self, is_such: impl Fn(Purpose) -> bool) -> usize {
        self.pending.values().filter(|pending| is_such(pending.purpose)).count()
    }

    /// Whether a command that came after `command`, for such a purpose, has yet to end.
    pub fn any_since(&self, command: CommandId, is_such: impl Fn(Purpose) -> bool) -> bool {
        self.pending.iter().any(|(&id, pending)| id > command && is_such(pending.purpose))
    }

    /// Whether a step or a check that came before `command` has yet to end.
    pub fn computes_before(&self, command: CommandId) -> bool {
        self.pending.iter().any(|(&id, it)| id < command && matches!(it.purpose, Purpose::Step | Purpose::Check))
    }

    /// Whether a command holds pages of a table that nothing else wants, which will come back by themselves.
    pub fn is_draining(&self, is_wanted: impl Fn(Purpose, CommandId) -> bool) -> bool {
        self.pending.iter().any(|(&id, pending)| !pending.leases.is_empty() && !is_wanted(pending.purpose, id))
    }
}
