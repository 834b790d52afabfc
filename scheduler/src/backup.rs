//! Copies pages from L1 down to L2 and L3, when the write policy says so.
//!
//! One chain of pages is copied at a time, so that each finds in L2 what those before it put there. L3 is offered
//! whatever L2 lacked.

use std::collections::{BTreeMap, VecDeque};

use baton_hicache::{Change, Lease, PageKey, TREE_GROUP, Tier};

use crate::ranks::Purpose;
use crate::worker::Worker;
use crate::{Command, CommandId, Outcome, WritePolicy};

#[derive(Default)]
pub(crate) struct Backups {
    /// Each holds its chain in L1. Copies take far less time than computing what they copy, so it stays short.
    queue: VecDeque<Lease>,
    /// The L2 table that is being filled, and the keys that it will gain.
    copying: Option<(Lease, Vec<PageKey>)>,
    /// The saves that are reading L1, each with the last key of its chain and whether it has been told to hurry.
    saves: BTreeMap<CommandId, (PageKey, bool)>,
}

impl Worker {
    /// Backs up the sealed pages of a table that has just been filled or used.
    pub fn write_through(&mut self, table: &Lease) {
        if self.has_lower_tiers() {
            let keys = self.cache.keys(table);
            match self.config.policies.write {
                WritePolicy::Through => self.back_up(&keys),
                WritePolicy::Selective => self.back_up(&keys[..self.cache.probe_reused(&keys)]),
                WritePolicy::Back => {}
            }
        }
    }

    /// Whether `pages` L1 pages can be taken now. Under write-back, their victims have to be copied first.
    pub fn clear_way(&mut self, pages: usize) -> bool {
        if self.config.policies.write != WritePolicy::Back || !self.has_lower_tiers() {
            return true;
        }
        while self.cache.free() < pages {
            if self.backups.copying.is_some() || !self.backups.saves.is_empty() {
                return false;
            }
            let Some(keys) = self.cache.evict_saved(pages) else { break };
            self.back_up(&keys);
        }
        true
    }

    /// The copy to L2 has ended, and its first `good` pages passed their checks.
    pub fn backed_up(&mut self, good: usize) {
        let (table, mut keys) = self.backups.copying.take().expect("one copy is in flight");
        if let Some(bad) = keys.get(good) {
            self.damaged(Tier::Device, bad, "it failed its check on the way to L2");
        }
        // Any that has been condemned meanwhile stays out of L2.
        keys.truncate(self.cache.probe(&keys));
        if self.host.seal(&table, &keys) {
            self.counters.backed_up_tokens += (keys.len() * self.config.page_tokens()) as u64;
            self.announce(Change::BackedUp(keys));
        }
        self.host.release(table);
        self.start_backups();
    }

    pub fn saved(&mut self, command: CommandId, outcome: &Outcome) {
        let (last, _) = self.backups.saves.remove(&command).expect("the save is in flight");
        if let Outcome::Failed(_) = outcome {
            self.check_source(&last);
        }
    }

    /// A step needs pages, so no save may hold any while it waits for L3.
    pub fn hurry_saves(&mut self) {
        let waiting =
            self.backups.saves.iter_mut().filter_map(|(&id, (_, it))| (!std::mem::replace(it, true)).then_some(id));
        for save in waiting.collect::<Vec<_>>() {
            self.issue(Command::Cancel(save), Purpose::None);
        }
    }

    fn has_lower_tiers(&self) -> bool {
        self.config.host_pages[TREE_GROUP] > 0 || self.config.has_storage
    }

    fn back_up(&mut self, keys: &[PageKey]) {
        let chain = self.cache.hold(keys);
        let len = self.cache.len(&chain);
        assert!(self.cache.cover(&chain, self.in_host(&keys[..len])..len), "sealed pages take no room");
        self.backups.queue.push_back(chain);
        self.start_backups();
    }

    /// How many of a chain's pages L2 needs no copy of. A tombstone there is worth one only if it is needed at the chain's end.
    fn in_host(&self, keys: &[PageKey]) -> usize {
        self.host.reach(keys, keys.len(), 0)
    }

    fn start_backups(&mut self) {
        while self.backups.copying.is_none()
            && let Some(chain) = self.backups.queue.pop_front()
        {
            let mut keys = self.cache.keys(&chain);
            keys.truncate(if self.cache.is_tainted(&chain) { 0 } else { keys.len() });
            let from = self.in_host(&keys);
            let fits = self.host.room_for(&keys[..from]).min(keys.len());
            // L2 must not lose what is popular only because L1 has been answering for it.
            self.host.touch(&keys);
            if from < fits {
                let table = self.host.open(&keys[..from], fits).expect("the room was counted");
                // The last pages matter most, if an independent group of L2 cannot take them all.
                for group in self.config.groups.independent() {
                    for page in (from..fits).rev().filter(|&page| self.cache.covers(&chain, group, page)) {
                        let _ = self.host.cover_group(&table, group, page..page + 1);
                    }
                }
                let (copies, lease) = (self.copies(&keys, from..fits, &chain, &table), self.cache.share(&chain));
                self.issue_holding(Command::Copy(Tier::Host, copies), Purpose::BackUp, vec![(Tier::Device, lease)]);
                self.backups.copying = Some((table, keys[from..fits].to_vec()));
            }
            if from < keys.len() && self.config.has_storage {
                let (pages, lease) = (self.blocks(&chain, from..keys.len()), self.cache.share(&chain));
                let last = keys[keys.len() - 1];
                let save = self.issue_holding(Command::Save(keys, pages), Purpose::Save, vec![(Tier::Device, lease)]);
                self.backups.saves.insert(save, (last, false));
            }
            self.cache.release(chain);
        }
    }
}
