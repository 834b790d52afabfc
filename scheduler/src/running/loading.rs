//! The KV that a running sequence does not compute: its restore and its hand-off.

use baton_request::{CachedTokens, Phase};
use baton_transfer::protocol::RoomId;

use super::RunningSequence;
use crate::cache::{CacheManager, Tiers};
use crate::exports::Exports;
use crate::imports::{Imported, Imports};
use crate::outbox::Outbox;
use crate::partial::PartialPage;
use crate::restore::{RestorePlan, Wait};
use crate::sequence::Goal;
use crate::{Config, Tick};

/// Cached KV on its way to a sequence's table.
pub(super) struct Restore {
    kind: RestoreKind,
    wait: Wait,
}

enum RestoreKind {
    /// Whole pages, from the plan's first source. Afterwards the sequence is admitted again.
    Prefix { plan: RestorePlan, since: Tick },
    /// Afterwards the sequence goes on, whether the page came or not.
    PartialPage(PartialPage),
}

pub(super) enum Handoff {
    Open(RoomId),
    /// It has ended well, before the restore.
    Done(Box<Imported>),
}

impl RunningSequence {
    /// Whether its KV is on the way, so that it takes no part in steps.
    pub fn is_loading(&self) -> bool {
        self.restore.is_some() || self.handoff.is_some()
    }

    /// Whether this worker is sure to compute the rest of it, at once or when part of a page has come.
    pub fn computes(&self) -> bool {
        self.handoff.is_none() && self.restore.as_ref().is_none_or(|it| matches!(it.kind, RestoreKind::PartialPage(_)))
    }

    /// The restore that it waits for.
    pub fn wait(&self) -> Option<&Wait> {
        self.restore.as_ref().map(|restore| &restore.wait)
    }

    pub fn wait_mut(&mut self) -> Option<&mut Wait> {
        self.restore.as_mut().map(|restore| &mut restore.wait)
    }

    /// Starts on a sequence that has just been admitted: its restore, and its hand-off if it `is_remote`.
    pub fn start_loading(
        &mut self,
        (plan, is_remote): (RestorePlan, bool),
        imports: &mut Imports,
        exports: &mut Exports,
        tiers: &mut Tiers,
        config: &Config,
        out: &mut Outbox,
    ) {
        let have = plan.end();
        if !is_remote && have == plan.have {
            self.restore_partial_page(config.has_near_storage, tiers, out);
        } else {
            self.restore_prefix(plan, imports, tiers, config, out);
        }
        if is_remote {
            self.handoff = Some(Handoff::Open(imports.claim(self.id, &self.sequence, &self.lease, have, tiers, out)));
        }
        let locally = if self.restore.is_some() { Phase::Restore } else { Phase::Compute };
        self.sequence.enter(if is_remote { Phase::PrefillQueue } else { locally }, out.now);
        // A sequence that only restores begins when that is done.
        if self.restore.is_none() || is_remote {
            self.begin(CachedTokens::default(), exports, tiers, out);
        }
    }

    /// The source that it was waiting for gave `good` pages. Says whether it keeps its table. If not, it must be admitted
    /// again, and will then find those pages in L1.
    pub fn restored(
        &mut self,
        good: usize,
        imports: &mut Imports,
        exports: &mut Exports,
        cache: &mut CacheManager,
        config: &Config,
        out: &mut Outbox,
    ) -> bool {
        match self.restore.take().expect("it is restoring").kind {
            RestoreKind::Prefix { mut plan, since } => {
                if let Goal::Generate(answer) = &mut self.sequence.goal {
                    answer.note_restore(plan.tier_asked(), since..out.now);
                }
                // A hand-off that counted on the missing pages is cancelled, and claimed again with them.
                if !plan.receive(good, &mut self.sequence, &self.lease, cache, out) {
                    return false;
                }
                self.restore_prefix(plan, imports, &mut cache.tiers, config, out);
                let keeps_table = self.is_loading();
                self.finish_handoff(cache, out);
                keeps_table
            }
            RestoreKind::PartialPage(page) => {
                // L1 or L2 may have the next best page.
                if good == 0 && page.is_guess() {
                    self.restore_partial_page(false, &mut cache.tiers, out);
                }
                if self.restore.is_none() {
                    self.sequence.enter(Phase::Compute, out.now);
                    self.begin(page.end(good == 1, cache, out), exports, &mut cache.tiers, out);
                }
                true
            }
        }
    }

    /// Its hand-off has ended well.
    pub fn imported(&mut self, imported: Imported, cache: &mut CacheManager, out: &mut Outbox) {
        self.handoff = Some(Handoff::Done(Box::new(imported)));
        self.finish_handoff(cache, out);
    }

    /// Has its hand-off and its restore end soon.
    pub fn cancel_loading(&mut self, imports: &mut Imports, tiers: &mut Tiers, out: &mut Outbox) {
        if let Some(Handoff::Open(room)) = self.handoff {
            imports.cancel(room, tiers, out);
        }
        if let Some(wait) = self.wait_mut() {
            wait.cancel(imports, tiers, out);
        }
    }

    fn restore_prefix(
        &mut self,
        plan: RestorePlan,
        imports: &mut Imports,
        tiers: &mut Tiers,
        config: &Config,
        out: &mut Outbox,
    ) {
        let wait = plan.ask_next((self.id, &self.sequence, &self.lease), config.policies.prefetch, imports, tiers, out);
        self.restore = wait.map(|wait| Box::new(Restore { kind: RestoreKind::Prefix { plan, since: out.now }, wait }));
    }

    fn restore_partial_page(&mut self, tries_storage: bool, tiers: &mut Tiers, out: &mut Outbox) {
        if let Some(page) = PartialPage::find(&self.sequence, tiers.device.sealed(&self.lease), tiers, tries_storage) {
            let wait = page.start((self.id, &self.sequence, &self.lease), tiers, out);
            self.restore = Some(Box::new(Restore { kind: RestoreKind::PartialPage(page), wait }));
        }
    }

    /// Counts its cached tokens: those in L1, and the `part` of a page after them. An export's pages are granted.
    fn begin(&mut self, part: CachedTokens, exports: &mut Exports, tiers: &mut Tiers, out: &mut Outbox) {
        self.planned.tokens += part.total() as usize;
        let without_snapshot = self.tokens_without_snapshot(&tiers.device, tiers.device.sealed(&self.lease));
        let (sequence, cached_pages) = (&mut self.sequence, tiers.device.sealed(&self.lease));
        let whole = sequence.sources.account(cached_pages * sequence.page_tokens);
        let (device, host, storage) =
            (whole.device + part.device, whole.host + part.host, whole.storage + part.storage);
        let cached = CachedTokens { device, host, storage, ..whole };
        out.counters.cached_tokens += u64::from(cached.device);
        match &mut sequence.goal {
            &mut Goal::Export(room) => {
                let to_compute = cached_pages..tiers.device.len(&self.lease);
                exports.grant(
                    room,
                    tiers.device.share(&self.lease),
                    to_compute,
                    (cached, without_snapshot),
                    tiers,
                    out,
                );
            }
            Goal::Generate(answer) if self.handoff.is_none() => {
                answer.count_cached(cached, without_snapshot);
                sequence.prefill = None;
            }
            Goal::Generate(_) => {}
        }
    }

    /// Seals the pages that a hand-off has filled, once they and all before them are there. The partly filled last one
    /// stays private.
    fn finish_handoff(&mut self, cache: &mut CacheManager, out: &mut Outbox) {
        let is_ready = |handoff: &mut Handoff| self.restore.is_none() && matches!(handoff, Handoff::Done(_));
        let Some(Handoff::Done(imported)) = self.handoff.take_if(is_ready) else { return };
        let Imported { cached, without_snapshot, tokens, scores, offered, computed, .. } = *imported;
        for (phase, since) in [(Phase::Prefill, offered), (Phase::Transfer, computed), (Phase::Compute, out.now)] {
            self.sequence.enter(phase, since);
        }
        out.counters.imports += 1;
        out.counters.imported_tokens += tokens as u64;
        // This worker may have had more of the KV than the prefill worker, such as that of an earlier answer.
        let own =
            self.tokens_without_snapshot(&cache.tiers.device, cached.total() as usize / self.sequence.page_tokens);
        if let Goal::Generate(answer) = &mut self.sequence.goal {
            answer.count_cached(cached, without_snapshot.max(own));
        }
        if let Some(started) = self.sequence.started() {
            started.transferred_tokens = tokens as u32;
        }
        self.sequence.scored(scores);
        let pages = self.sequence.cacheable().len();
        (self.planned.tokens, self.planned.pages) = (self.sequence.all_but_last().len(), pages);
        self.computed.pages = pages;
        cache.tiers.seal(&self.lease, self.sequence.pages(cache.tiers.device.sealed(&self.lease)..pages), out);
        // This must come before any step. Otherwise the first token's check would miss the tree's pages or the table's own.
        cache.tiers.device.drop_duplicates(&self.lease);
        cache.write_through(&self.lease, out);
        self.sequence.prefill = None;
    }
}
