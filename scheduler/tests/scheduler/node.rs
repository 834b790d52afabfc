//! One simulated worker: a real scheduler, its fake ranks, and what it has said of its cache.

use std::collections::{HashMap, HashSet};

use baton_hicache::{Change, PageId, PageKey};
use baton_scheduler::{Config, Scheduler, VerifyReport};

use crate::rank::FakeRank;
use crate::updates::Operator;

pub struct Node {
    pub scheduler: Scheduler,
    pub config: Config,
    pub ranks: Vec<FakeRank>,
    /// What each slot of its draft model holds.
    pub draft_slots: HashMap<usize, Vec<u32>>,
    pub operator: Operator,
    /// Why it stopped.
    pub halted: Option<String>,
    /// The pages that steps have named since it was last idle, by cache group.
    pub in_use: HashSet<(usize, PageId)>,
    pub report: Option<VerifyReport>,
    /// What its changes say that L1 and L2 hold.
    pub announced: [HashSet<PageKey>; 2],
    /// The pages that, by its changes, have a snapshot in L1 and in L2.
    pub announced_snapshots: [HashSet<PageKey>; 2],
}

impl Node {
    pub fn new(config: Config) -> Self {
        let rank = |_| FakeRank::new(&config.groups);
        let (ranks, scheduler) = (config.ranks.iter().map(rank).collect(), Scheduler::new(config.clone()));
        let (halted, in_use, report, announced, announced_snapshots) = Default::default();
        Self {
            scheduler,
            operator: Operator::new(&config),
            config,
            ranks,
            draft_slots: HashMap::new(),
            halted,
            in_use,
            report,
            announced,
            announced_snapshots,
        }
    }

    pub fn follow(&mut self, change: Change) {
        let [device, host] = &mut self.announced;
        match change {
            Change::Sealed(pages) => {
                assert!(pages.parent.is_none_or(|parent| device.contains(&parent)));
                device.extend(pages.keys);
            }
            Change::BackedUp(keys) => {
                assert!(keys.iter().all(|key| device.contains(key)));
                host.extend(keys);
            }
            Change::Evicted(tier, keys) => {
                assert!(keys.iter().all(|key| self.announced[tier as usize].remove(key)));
                keys.iter().for_each(|key| _ = self.announced_snapshots[tier as usize].remove(key));
            }
            Change::Snapshots(tier, changes) => {
                let snapshots = &mut self.announced_snapshots[tier as usize];
                for (key, is_held) in changes {
                    assert!(!is_held || self.announced[tier as usize].contains(&key));
                    _ = if is_held { snapshots.insert(key) } else { snapshots.remove(&key) };
                }
            }
            Change::Roots(_) => {}
            Change::Flushed => (self.announced, self.announced_snapshots) = Default::default(),
        }
    }

    /// Checks that its changes add up to what it caches. It must be idle.
    pub fn assert_announced(&self) {
        let stats = self.scheduler.stats();
        assert_eq!(self.announced.each_ref().map(HashSet::len), [stats.pages.cached, stats.host_pages.cached]);
        if self.config.groups.snapshots().count() == 1 {
            assert_eq!(self.announced_snapshots[0].len(), stats.group_pages.of_snapshots().cached);
        }
    }
}
