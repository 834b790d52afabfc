//! One simulated worker: a real scheduler, its fake ranks, and what it has said of its cache.

use std::collections::HashSet;

use baton_hicache::{Change, PageId, PageKey};
use baton_scheduler::{Config, Scheduler, VerifyReport};

use crate::rank::FakeRank;

pub struct Node {
    pub scheduler: Scheduler,
    pub config: Config,
    pub ranks: Vec<FakeRank>,
    /// Why it stopped.
    pub halted: Option<String>,
    /// The pages that steps have named since it was last idle, by cache group.
    pub in_use: HashSet<(usize, PageId)>,
    pub report: Option<VerifyReport>,
    /// What its changes say that L1 and L2 hold.
    pub announced: [HashSet<PageKey>; 2],
}

impl Node {
    pub fn new(config: Config) -> Self {
        let rank = |_| FakeRank::new(&config.groups);
        let (ranks, scheduler) = (config.ranks.iter().map(rank).collect(), Scheduler::new(config.clone()));
        let (halted, in_use, report, announced) = Default::default();
        Self { scheduler, config, ranks, halted, in_use, report, announced }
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
            Change::Evicted(tier, keys) => assert!(keys.iter().all(|key| self.announced[tier as usize].remove(key))),
            Change::Flushed => self.announced = Default::default(),
        }
    }
}
