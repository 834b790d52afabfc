//! Checks the pages that a sequence has read, before anything that it computed from them leaves it.
//!
//! A trailer shows that a page is as it was computed, not that it was computed from good pages. So a sequence's new pages
//! stay private, and its first tokens unsent, until a check that began after their step has passed. No tier and no peer
//! ever gets a page that was computed from a bad one. Steps go on meanwhile.
//!
//! A table has one check in flight at most, because a check that passes releases pages that another would read.

use std::collections::HashMap;

use baton_hicache::{Lease, PageKey, Pages, Tier};
use baton_request::Scored;

use crate::ranks::Purpose;
use crate::sequence::{Goal, Resident, SeqId};
use crate::worker::Worker;
use crate::{Command, CommandId};

/// How far a sequence has come since it was last admitted.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    #[default]
    Prompt,
    /// A step has finished its prompt, and no check has passed since.
    Unchecked,
    /// Its tokens are sent as they are drawn.
    Checked,
}

/// What a sequence's finished steps have made.
#[derive(Default)]
pub(crate) struct Computed {
    pub stage: Stage,
    /// Whole pages that have their trailers, from the sequence's first.
    pub pages: usize,
    /// Logprobs of its prompt, until they are checked.
    pub scores: Vec<Scored>,
    is_being_checked: bool,
}

/// A check of all of a table's pages that have trailers.
pub(crate) struct Check {
    table: Lease,
    /// None if the table only holds cached pages in place.
    pub owner: Option<Owner>,
}

pub(crate) struct Owner {
    pub id: SeqId,
    /// When the check began.
    stage: Stage,
    /// Those that follow the table's sealed ones.
    pages: Pages,
    landmarks: [usize; 2],
}

pub(crate) type Checks = HashMap<CommandId, Check>;

impl Resident {
    /// Starts a check if one is due, and sends what may be sent. Says whether the sequence has ended.
    #[inline]
    pub fn review(&mut self, id: SeqId, worker: &mut Worker) -> bool {
        let stage = self.computed.stage;
        if let (Stage::Checked, Goal::Generate(answer)) = (stage, &mut self.sequence.goal) {
            answer.send(worker);
        }
        if self.computed.is_being_checked {
            return false;
        }
        let (unsealed, is_over) = (self.unsealed_pages(worker), self.is_over());
        if stage == Stage::Unchecked && self.computed.pages == 0 {
            self.pass();
            return self.review(id, worker);
        }
        if stage == Stage::Unchecked || unsealed >= if is_over { 1 } else { worker.config.check_pages() } {
            self.check(id, worker);
            return false;
        }
        is_over && !self.has_stamps_in_flight()
    }

    /// Whether all that it was to compute is computed and sent.
    pub fn is_over(&self) -> bool {
        self.computed.stage == Stage::Checked && (self.sequence.answer().is_none() || self.sequence.has_ended())
    }

    /// Starts a check of the pages that it has computed and not yet sealed, if it has any. Says whether one is in flight.
    pub fn check_unsealed(&mut self, id: SeqId, worker: &mut Worker) -> bool {
        if !self.computed.is_being_checked && self.unsealed_pages(worker) > 0 && !worker.cache.is_tainted(&self.lease) {
            self.check(id, worker);
        }
        self.computed.is_being_checked
    }

    /// A restore seals pages that no step has made.
    fn unsealed_pages(&self, worker: &Worker) -> usize {
        self.computed.pages.saturating_sub(worker.cache.sealed(&self.lease))
    }

    fn check(&mut self, id: SeqId, worker: &mut Worker) {
        self.computed.is_being_checked = true;
        let pages = self.sequence.pages(worker.cache.sealed(&self.lease)..self.computed.pages);
        let owner = Owner { id, stage: self.computed.stage, pages, landmarks: self.landmarks };
        let table = worker.cache.share(&self.lease);
        worker.check(Check { table, owner: Some(owner) });
    }

    fn pass(&mut self) {
        self.computed.stage = Stage::Checked;
        self.sequence.scored(std::mem::take(&mut self.computed.scores));
    }
}

impl Check {
    /// Whether it is of this resident's table. A sequence that has been admitted again has another.
    pub fn is_of(&self, resident: &Resident) -> bool {
        self.table == resident.lease
    }

    fn keys(&self, worker: &Worker) -> Vec<PageKey> {
        let mut keys = worker.cache.keys(&self.table);
        keys.extend(self.owner.iter().flat_map(|owner| &owner.pages.keys));
        keys
    }

    /// Takes the ranks' verdict, and says whether the table is sound. If not, its `resident` must give it up.
    pub fn end(self, bad: &[(usize, String)], resident: Option<&mut Resident>, worker: &mut Worker) -> bool {
        let is_tainted = worker.cache.is_tainted(&self.table);
        // The others are its descendants.
        if let Some((index, reason)) = bad.iter().min().filter(|_| !is_tainted) {
            worker.damaged(Tier::Device, &self.keys(worker)[*index], reason);
        }
        let is_sound = bad.is_empty() && !is_tainted;
        if let Some(Owner { stage, pages, landmarks, .. }) = self.owner.filter(|_| is_sound) {
            let has_pages = !pages.keys.is_empty();
            worker.seal(&self.table, pages);
            // An answer's own pages go together when it ends.
            if has_pages && stage != Stage::Checked || resident.is_none() {
                worker.write_through(&self.table);
            }
            worker.cache.release_unneeded(&self.table, &landmarks);
            if let Some(resident) = resident {
                resident.computed.is_being_checked = false;
                if stage == Stage::Unchecked {
                    resident.pass();
                }
            }
        }
        worker.cache.release(self.table);
        is_sound
    }
}

impl Worker {
    /// Checks L1's copy of a page and of those before it, if it has one, because a copy of one of them was bad.
    pub fn check_source(&mut self, key: &PageKey) {
        if let Some(table) = self.cache.hold_through(key) {
            self.check(Check { table, owner: None });
        }
    }

    /// Whether a check in flight will seal this page if it passes.
    pub fn is_about_to_seal(&self, key: &PageKey) -> bool {
        self.checks.values().flat_map(|check| &check.owner).any(|owner| owner.pages.keys.contains(key))
    }

    fn check(&mut self, check: Check) {
        let page = |(index, key): (usize, PageKey)| (self.cache.block(&check.table, index), key.tag());
        let pages: Vec<_> = check.keys(self).into_iter().enumerate().map(page).collect();
        self.counters.checked_pages += pages.len() as u64;
        let leases = vec![(Tier::Device, self.cache.share(&check.table))];
        let command = self.issue_holding(Command::Check(Tier::Device, pages), Purpose::Check, leases);
        self.checks.insert(command, check);
    }
}
