//! Copies pages from L1 down to L2 and L3, when the write policy says so.
//!
//! One chain of pages is copied at a time, so that each finds in L2 what those before it put there. L3 is offered
//! whatever L2 lacked.

use std::collections::VecDeque;

use baton_hicache::{Change, Lease, PageKey, Tier};

use crate::ranks::Purpose;
use crate::worker::Worker;
use crate::{Command, Write};

#[derive(Default)]
pub(crate) struct Backups {
    /// Each holds its chain in L1. Copies take far less time than computing what they copy, so it stays short.
    queue: VecDeque<Lease>,
    /// The L2 table that is being filled, and the keys that it will gain.
    copying: Option<(Lease, Vec<PageKey>)>,
    saving: usize,
}

impl Worker {
    /// Backs up the sealed pages of a table that has just been filled or used.
    pub fn write_through(&mut self, table: &Lease) {
        if self.has_lower_tiers() {
            let keys = self.cache.keys(table);
            match self.config.policies.write {
                Write::Through => self.back_up(&keys),
                Write::Selective => self.back_up(&keys[..self.cache.probe_reused(&keys)]),
                Write::Back => {}
            }
        }
    }

    /// Whether `pages` L1 pages can be taken now. Under write-back, their victims have to be copied first.
    pub fn clear_way(&mut self, pages: usize) -> bool {
        if self.config.policies.write != Write::Back || !self.has_lower_tiers() {
            return true;
        }
        while self.cache.free() < pages {
            if self.backups.copying.is_some() || self.backups.saving > 0 {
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
        keys.truncate(good);
        self.host.seal(&table, &keys);
        self.host.release(table);
        self.counters.backed_up_tokens += (good * self.config.page_tokens) as u64;
        self.announce(Change::BackedUp(keys));
        self.start_backups();
    }

    pub fn saved(&mut self) {
        self.backups.saving -= 1;
    }

    fn has_lower_tiers(&self) -> bool {
        self.config.host_pages > 0 || self.config.has_storage
    }

    fn back_up(&mut self, keys: &[PageKey]) {
        let chain = self.cache.hold(keys);
        self.backups.queue.push_back(chain);
        self.start_backups();
    }

    fn start_backups(&mut self) {
        while self.backups.copying.is_none()
            && let Some(chain) = self.backups.queue.pop_front()
        {
            let keys = self.cache.keys(&chain);
            let (from, fits) = (self.host.probe(&keys), self.host.room_for(&keys).min(keys.len()));
            // L2 must not lose what is popular only because L1 has been answering for it.
            self.host.touch(&keys);
            if from < fits {
                let table = self.host.open(&keys, fits).expect("the room was counted");
                let (copies, lease) = (self.copies(&keys, from..fits, &chain, &table), self.cache.share(&chain));
                self.issue_holding(Command::Copy(Tier::Host, copies), Purpose::BackUp, vec![(Tier::Device, lease)]);
                self.backups.copying = Some((table, keys[from..fits].to_vec()));
            }
            if from < keys.len() && self.config.has_storage {
                let (pages, lease) = (self.blocks(&chain, from..keys.len()), self.cache.share(&chain));
                self.issue_holding(Command::Save(keys, pages), Purpose::Save, vec![(Tier::Device, lease)]);
                self.backups.saving += 1;
            }
            self.cache.release(chain);
        }
    }
}
