//! What leaves the scheduler: actions, counters, and orders for the ranks.

use std::collections::VecDeque;
use std::sync::Arc;

use baton_hicache::{Lease, Tier};

use crate::pending::{PendingCommands, Purpose};
use crate::{Action, Config, Counters, Order, RequestId, Tick};

pub(crate) struct Outbox {
    /// The time of the event that is being answered. Deadlines count from it.
    pub now: Tick,
    pub counters: Counters,
    pub pending: PendingCommands,
    /// The answers whose guides have tokens to pass. That waits until the next step is planned, which may want a draft too.
    pub unguided: Vec<RequestId>,
    actions: VecDeque<Action>,
    is_halted: bool,
}

impl Outbox {
    pub fn new(config: &Config) -> Self {
        let pending = PendingCommands::new(&config.ranks, &config.groups);
        Self {
            now: Tick::ZERO,
            counters: Counters::default(),
            pending,
            unguided: Vec::new(),
            actions: VecDeque::new(),
            is_halted: false,
        }
    }

    #[inline(always)]
    pub fn push(&mut self, action: Action) {
        if !self.is_halted {
            self.actions.push_back(action);
        }
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    /// Sends `order` to the ranks, and keeps `leases` until all have finished it.
    pub fn send_order(&mut self, order: Order, purpose: Purpose, leases: Vec<(Tier, Lease)>) {
        let order = Arc::new(order);
        self.pending.expect(Arc::clone(&order), purpose, leases);
        self.push(Action::ToRanks(order));
    }

    /// Ends the worker, ahead of whatever it was about to do.
    pub fn halt(&mut self, reason: String) {
        if !std::mem::replace(&mut self.is_halted, true) {
            self.actions = [Action::Halt(reason)].into();
        }
    }

    pub fn is_halted(&self) -> bool {
        self.is_halted
    }
}
