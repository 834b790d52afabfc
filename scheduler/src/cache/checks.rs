//! Checks the pages that a sequence has read, before anything that it computed from them leaves it.
//!
//! A trailer shows that a page is as it was computed, not that it was computed from good pages. So a sequence's new pages
//! stay private, and its first tokens unsent, until a check that began after their step has passed. No tier and no peer
//! ever gets a page that was computed from a bad one. Steps go on meanwhile.
//!
//! A table has one check in flight at most, because a check that passes releases pages that another would read.

use std::collections::HashMap;

use baton_hicache::{Lease, PageKey, PrefixCache, SealedPages, Tier};

use super::Tiers;
use crate::ids::SeqId;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::{Command, CommandId};

/// A check of all of an L1 table's pages that have trailers.
pub(super) struct Check {
    pub table: Lease,
    /// None if the table only holds cached pages in place.
    pub new_pages: Option<NewPages>,
}

/// The pages that a sequence has computed, which are sealed if their check passes.
pub(crate) struct NewPages {
    pub sequence: SeqId,
    /// They follow the table's sealed pages.
    pub pages: SealedPages,
    /// Whether they are a prompt's, which are backed up at once. An answer's are backed up together when it ends.
    pub is_prompt: bool,
    /// Whether a token after them has been computed, so that no later step reads their last snapshot.
    pub is_past: bool,
    /// The boundaries at which a later prompt is likeliest to resume.
    pub landmarks: [usize; 2],
}

impl Check {
    /// The key of each page that is checked.
    pub fn keys(&self, device: &PrefixCache) -> Vec<PageKey> {
        let mut keys = device.keys(&self.table);
        keys.extend(self.new_pages.iter().flat_map(|new| &new.pages.keys));
        keys
    }
}

/// The checks in flight.
#[derive(Default)]
pub(super) struct Checks(HashMap<CommandId, Check>);

impl Checks {
    pub fn start(&mut self, check: Check, tiers: &mut Tiers, out: &mut Outbox) {
        let page = |(index, key): (usize, PageKey)| (tiers.device.block(&check.table, index), key.tag());
        let pages: Vec<_> = check.keys(&tiers.device).into_iter().enumerate().map(page).collect();
        out.counters.checked_pages += pages.len() as u64;
        let command = tiers.issue_on(&check.table, Command::Check(Tier::Device, pages), Purpose::Check, out);
        self.0.insert(command, check);
    }

    pub fn owner(&self, command: CommandId) -> Option<(SeqId, &Lease)> {
        let check = &self.0[&command];
        Some((check.new_pages.as_ref()?.sequence, &check.table))
    }

    pub fn remove(&mut self, command: CommandId) -> Check {
        self.0.remove(&command).expect("the check is in flight")
    }

    pub fn will_seal(&self, key: &PageKey) -> bool {
        self.0.values().flat_map(|check| &check.new_pages).any(|new| new.pages.keys.contains(key))
    }
}
