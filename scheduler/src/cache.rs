//! The cache manager: allocates L1 tables, and keeps the tiers in step as pages are checked, backed up and found bad.

mod backups;
mod checks;
mod children;
mod tiers;

use std::ops::Range;
use std::sync::Arc;

use baton_hicache::{Lease, PageKey, TenantId, Tier};

use self::backups::Backups;
pub(crate) use self::checks::NewPages;
use self::checks::{Check, Checks};
use self::children::ChildIndex;
pub(crate) use self::tiers::Tiers;
use crate::ids::SeqId;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::tenants::Tenants;
use crate::{Action, CanaryMode, Command, CommandId, Config, Outcome};

/// The pages that a new L1 table needs.
pub(crate) struct TableRequest<'a> {
    /// The table starts with the first `have` of these, which are in L1. More of them may be about to be restored.
    pub keys: &'a [PageKey],
    pub have: usize,
    pub len: usize,
    /// The boundary at which its sequence will resume.
    pub boundary: usize,
    /// The pages that are cached or will be copied in. The table holds those of them that are needed at `boundary`.
    pub supplied: Range<usize>,
    /// The boundary at which an export's peer will resume, and the pages that its offer names before they are computed.
    pub offered: Option<(usize, Range<usize>)>,
    /// Whether the rest is computed here, chunk by chunk.
    pub is_computed: bool,
    /// Pages of each group that must be left for others.
    pub spare: usize,
    /// Cached pages of the first group that must be left too.
    pub protected: usize,
}

pub(crate) struct CacheManager {
    config: Arc<Config>,
    pub tiers: Tiers,
    backups: Backups,
    checks: Checks,
    /// How many new pages make a sequence's check due.
    check_pages: usize,
    /// Whether pages of L1 have been condemned, and those who hold them have yet to be told.
    has_condemned: bool,
}

impl CacheManager {
    pub fn new(config: &Arc<Config>) -> Self {
        Self {
            config: Arc::clone(config),
            tiers: Tiers::new(config),
            backups: Backups::new(config),
            checks: Checks::default(),
            check_pages: (config.check_tokens / config.page_tokens()).min(config.groups.max_unchecked_pages()).max(1),
            has_condemned: false,
        }
    }

    /// How many more pages the first group needs for a table, if any group has no room for it.
    pub fn shortfall(&self, request: &TableRequest<'_>) -> Option<usize> {
        let &TableRequest { keys, have, len, boundary, ref supplied, is_computed, spare, protected, .. } = request;
        let (Config { groups, chunk_tokens, .. }, device) = (&*self.config, &self.tiers.device);
        let peak = |group| match is_computed {
            true => groups.peak_pages(group, len - groups.needed(group, boundary).start, *chunk_tokens),
            false => groups.needed_among(group, boundary, supplied.clone()).len(),
        };
        let lacking = (len + spare + protected).saturating_sub(device.room_for(&keys[..have]));
        (lacking > 0 || !device.groups_have_room(|group| peak(group) + spare)).then_some(lacking)
    }

    /// Opens an L1 table, if there is room.
    pub fn open(&mut self, request: TableRequest<'_>, out: &mut Outbox) -> Option<Lease> {
        if self.shortfall(&request).is_some() {
            return None;
        }
        let TableRequest { keys, have, len, boundary, supplied, offered, .. } = request;
        // Writing back must not push out of L2 what this table is about to restore.
        self.tiers.host.touch(keys);
        let hit = self.tiers.device.hold(&keys[..have]);
        let has_room = self.backups.write_back(len - self.tiers.device.len(&hit), &mut self.tiers, out);
        let table = if has_room { self.tiers.device.open(&keys[..have], len) } else { None };
        self.tiers.device.release(hit);
        let table = table?;
        for (boundary, pages) in [(boundary, supplied)].into_iter().chain(offered) {
            assert!(self.tiers.device.cover_needed(&table, boundary, pages), "the room was counted");
        }
        Some(table)
    }

    /// Gives a running sequence's `table` the `pages` that it writes next, in every group but a recurrent state's. Says whether there was
    /// room.
    pub fn allocate(
        &mut self,
        table: &Lease,
        pages: Range<usize>,
        tenant: TenantId,
        tenants: &Tenants,
        out: &mut Outbox,
    ) -> bool {
        let device = &mut self.tiers.device;
        let missing = pages.end.saturating_sub(device.len(table));
        let protected = tenants.protected_pages(tenant, true, device);
        (protected == 0 || missing + protected <= device.room())
            && self.backups.write_back(missing, &mut self.tiers, out)
            && (missing == 0 || self.tiers.device.grow(table, pages.end))
            && self.tiers.device.cover_written(table, pages)
    }

    /// Backs up the sealed pages of a table that has just been filled or used, if the write policy says so.
    pub fn write_through(&mut self, table: &Lease, out: &mut Outbox) {
        self.backups.write_through(table, &mut self.tiers, out);
    }

    /// Has the writes to L3 release their pages soon, because a step needs some.
    pub fn hurry_saves(&mut self, out: &mut Outbox) {
        self.backups.hurry_saves(&mut self.tiers, out);
    }

    /// The copy to L2 has ended, and its first `good` pages passed their checks.
    pub fn backed_up(&mut self, good: usize, out: &mut Outbox) {
        if let Some(bad) = self.backups.key_in_copy(good) {
            self.damaged(Tier::Device, &bad, "it failed its check on the way to L2", out);
        }
        self.backups.end_copy(&mut self.tiers, out);
    }

    /// A write to L3 has ended.
    pub fn saved(&mut self, command: CommandId, outcome: &Outcome, out: &mut Outbox) {
        let last = self.backups.end_save(command);
        if let Outcome::Failed(_) = outcome {
            self.check_source(&last, out);
        }
    }

    /// How many new pages make a sequence's check due.
    pub fn check_pages(&self) -> usize {
        self.check_pages
    }

    /// Starts a check of a sequence's table, up to the end of its new pages.
    pub fn check(&mut self, table: &Lease, new_pages: NewPages, out: &mut Outbox) {
        let table = self.tiers.device.share(table);
        self.checks.start(Check { table, new_pages: Some(new_pages) }, &mut self.tiers, out);
    }

    /// Checks L1's copy of a page and of those before it, if it has one, because a copy of one of them was bad.
    pub fn check_source(&mut self, key: &PageKey, out: &mut Outbox) {
        if let Some(table) = self.tiers.device.hold_through(key) {
            self.checks.start(Check { table, new_pages: None }, &mut self.tiers, out);
        }
    }

    /// Whether a check in flight will seal this page if it passes.
    pub fn will_seal(&self, key: &PageKey) -> bool {
        self.checks.will_seal(key)
    }

    /// The sequence that started a check in flight, if one did, and the table that it had then.
    pub fn check_owner(&self, command: CommandId) -> Option<(SeqId, &Lease)> {
        self.checks.owner(command)
    }

    /// Takes the `bad` pages that the ranks found in a check, and says whether its table is sound. If it is, the new pages
    /// are sealed. `is_in_use` says whether their sequence still runs on that table.
    pub fn end_check(
        &mut self,
        command: CommandId,
        bad: &[(usize, String)],
        is_in_use: bool,
        out: &mut Outbox,
    ) -> bool {
        let check = self.checks.remove(command);
        let is_tainted = self.tiers.device.is_tainted(&check.table);
        // The other bad pages are descendants of the first.
        if let Some((index, reason)) = bad.iter().min().filter(|_| !is_tainted) {
            self.damaged(Tier::Device, &check.keys(&self.tiers.device)[*index], reason, out);
        }
        let is_sound = bad.is_empty() && !is_tainted;
        if let Some(NewPages { pages, is_prompt, is_past, landmarks, .. }) = check.new_pages.filter(|_| is_sound) {
            let backs_up = is_prompt && !pages.keys.is_empty() || !is_in_use;
            self.tiers.seal(&check.table, pages, out);
            if backs_up {
                self.write_through(&check.table, out);
            }
            self.tiers.device.release_unneeded(&check.table, is_past, &landmarks);
        }
        self.tiers.device.release(check.table);
        is_sound
    }

    /// A page has failed its check. It is dropped, and under `--kv-canary raise` the worker stops.
    pub fn damaged(&mut self, tier: Tier, key: &PageKey, reason: &str, out: &mut Outbox) {
        let message = self.drop_damaged(tier, key, reason, out);
        if self.config.canary.mode == CanaryMode::Raise {
            out.halt(format!("--kv-canary is raise, and {message}"));
        }
    }

    /// Drops a bad page and its descendants from L2, and if it was in L1 from L1 and L3 too. Returns the message that is logged.
    pub fn drop_damaged(&mut self, tier: Tier, key: &PageKey, reason: &str, out: &mut Outbox) -> String {
        let message = format!("a page cached in L{} is bad: {reason}", tier as usize + 1);
        out.counters.damaged_pages += 1;
        let mut suspects = self.tiers.host.condemn(key);
        if tier == Tier::Host {
            // Steps read only L1, so nothing was computed from a copy in L2.
            self.check_source(key, out);
        } else {
            suspects.extend(self.tiers.device.condemn(key));
            self.has_condemned = true;
            if self.config.has_storage && !suspects.is_empty() {
                self.tiers.issue(Command::Forget(suspects), Purpose::None, out);
            }
        }
        out.push(Action::Damaged(message.clone()));
        message
    }

    /// Whether pages of L1 have been condemned since the last call. Whoever holds one must give its table up.
    pub fn take_condemned(&mut self) -> bool {
        std::mem::take(&mut self.has_condemned)
    }
}
