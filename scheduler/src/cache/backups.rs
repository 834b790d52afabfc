//! Copies pages from L1 down to L2 and L3, when the write policy says so.
//!
//! One chain of pages is copied at a time, so that each finds in L2 what those before it put there. L3 is offered
//! whatever L2 lacked.

use std::collections::{BTreeMap, VecDeque};

use baton_hicache::{Change, Lease, PageKey, TREE_GROUP, TenantId, Tier};

use super::Tiers;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::{Command, CommandId, Config, WritePolicy};

pub(super) struct Backups {
    /// None if there is neither L2 nor L3.
    policy: Option<WritePolicy>,
    has_storage: bool,
    /// Each lease holds a chain in L1. Copies take far less time than computing what they copy, so the queue stays short.
    queue: VecDeque<Lease>,
    /// The L2 table that is being filled, the keys that it will gain, and their tenant.
    copying: Option<(Lease, Vec<PageKey>, TenantId)>,
    saves: BTreeMap<CommandId, Save>,
}

/// A write to L3 that is reading L1.
struct Save {
    /// The last key of its chain.
    last: PageKey,
    /// Whether it has been told not to wait for L3.
    is_hurried: bool,
}

impl Backups {
    pub fn new(config: &Config) -> Self {
        let policy = (config.host_pages[TREE_GROUP] > 0 || config.has_storage).then_some(config.policies.write);
        Self { policy, has_storage: config.has_storage, queue: VecDeque::new(), copying: None, saves: BTreeMap::new() }
    }

    /// Backs up the sealed pages of a table that has just been filled or used.
    pub fn write_through(&mut self, table: &Lease, tiers: &mut Tiers, out: &mut Outbox) {
        let Some(policy @ (WritePolicy::Through | WritePolicy::Selective)) = self.policy else { return };
        let keys = tiers.device.keys(table);
        let len = if policy == WritePolicy::Selective { tiers.device.probe_reused(&keys) } else { keys.len() };
        self.back_up(&keys[..len], Some(table), tiers, out);
    }

    /// Whether `pages` L1 pages can be taken now. Under write-back, their victims have to be copied first.
    pub fn write_back(&mut self, pages: usize, tiers: &mut Tiers, out: &mut Outbox) -> bool {
        while self.policy == Some(WritePolicy::Back) && tiers.device.free() < pages {
            if self.copying.is_some() || !self.saves.is_empty() {
                return false;
            }
            let Some(keys) = tiers.device.evict_saved(pages) else { break };
            self.back_up(&keys, None, tiers, out);
        }
        true
    }

    /// The key of page `index` of the copy to L2 that is in flight.
    pub fn key_in_copy(&self, index: usize) -> Option<PageKey> {
        self.copying.as_ref()?.1.get(index).copied()
    }

    /// The copy to L2 has ended. Any page that has been condemned in L1 stays out of L2.
    pub fn end_copy(&mut self, tiers: &mut Tiers, out: &mut Outbox) {
        let (table, mut keys, tenant) = self.copying.take().expect("one copy is in flight");
        keys.truncate(tiers.device.probe(&keys));
        if tiers.host.seal(&table, &keys, tenant) {
            out.counters.backed_up_tokens += (keys.len() * tiers.host.groups().page_tokens()) as u64;
            tiers.announce(Change::BackedUp(keys), out);
        }
        tiers.host.release(table);
        self.start_queued(tiers, out);
    }

    /// A write to L3 has ended. Returns the last key of its chain.
    pub fn end_save(&mut self, command: CommandId) -> PageKey {
        self.saves.remove(&command).expect("the save is in flight").last
    }

    /// A step needs pages, so no save may hold any while it waits for L3.
    pub fn hurry_saves(&mut self, tiers: &mut Tiers, out: &mut Outbox) {
        for (&command, save) in self.saves.iter_mut().filter(|(_, save)| !save.is_hurried) {
            save.is_hurried = true;
            tiers.issue(Command::Cancel(command), Purpose::None, out);
        }
    }

    /// Queues a chain, which may come from a sequence's `table`.
    fn back_up(&mut self, keys: &[PageKey], table: Option<&Lease>, tiers: &mut Tiers, out: &mut Outbox) {
        let chain = tiers.device.hold(keys);
        let len = tiers.device.len(&chain);
        let lacking = pages_in_host(&keys[..len], table.unwrap_or(&chain), tiers)..len;
        assert!(tiers.device.cover(&chain, lacking), "sealed pages take no room");
        self.queue.push_back(chain);
        self.start_queued(tiers, out);
    }

    fn start_queued(&mut self, tiers: &mut Tiers, out: &mut Outbox) {
        while self.copying.is_none()
            && let Some(chain) = self.queue.pop_front()
        {
            let keys = if tiers.device.is_tainted(&chain) { Vec::new() } else { tiers.device.keys(&chain) };
            let (from, owner) = (pages_in_host(&keys, &chain, tiers), tiers.device.owner(&chain));
            let fits = tiers.host.room_for(&keys[..from]).min(keys.len());
            // L2 must not lose what is popular only because L1 has been answering for it.
            tiers.host.touch(&keys);
            if from < fits {
                let table = tiers.host.open(&keys[..from], fits).expect("the room was counted");
                // The last pages matter most, if an independent group of L2 cannot take them all.
                for group in tiers.device.groups().independent() {
                    for page in (from..fits).rev().filter(|&page| tiers.device.covers(&chain, group, page)) {
                        let _ = tiers.host.cover_group(&table, group, page..page + 1);
                    }
                }
                let copies = tiers.copies(&keys, from..fits, &chain, &table);
                tiers.issue_on(&chain, Command::Copy(Tier::Host, copies), Purpose::BackUp, out);
                self.copying = Some((table, keys[from..fits].to_vec(), owner.tenant));
            }
            if from < keys.len() && self.has_storage {
                let (blocks, last) = (tiers.blocks(&chain, from..keys.len()), keys[keys.len() - 1]);
                let command = tiers.issue_on(&chain, Command::Save(keys, blocks, owner), Purpose::Save, out);
                self.saves.insert(command, Save { last, is_hurried: false });
            }
            tiers.device.release(chain);
        }
    }
}

/// How many of a chain's pages L2 needs no copy of. A tombstone there is worth one only if the chain's end needs it, or
/// if it stands for a snapshot that the L1 `table` holds, such as one where a prompt has parted from the cache.
fn pages_in_host(keys: &[PageKey], table: &Lease, tiers: &Tiers) -> usize {
    let reach = tiers.host.reach(keys, keys.len(), 0);
    let is_held = |group, page| tiers.device.covers(table, group, page);
    tiers.host.first_lacking_snapshot(&keys[..reach], is_held).unwrap_or(reach)
}
