//! How many pages each cache group gets, in L1 and in L2.

use baton_hicache::{CacheGroups, CacheSpec, Layout, PerGroup};
use serde::{Deserialize, Serialize};

use crate::EngineConfig;
use crate::limits::Limits;

/// Unless `--mamba-full-memory-ratio` says otherwise, even a small L1 has the recurrent states for this many sequences.
const MIN_RUNNING: usize = 8;

/// The pages of each cache group, without the scratch page. They are the same on every rank.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Pools {
    pub device: PerGroup<usize>,
    pub host: PerGroup<usize>,
}

impl Pools {
    pub fn cut_to(&mut self, other: &Self) {
        let pairs = self.device.iter_mut().zip(&other.device).chain(self.host.iter_mut().zip(&other.host));
        pairs.for_each(|(own, &other)| *own = other.min(*own));
    }
}

/// The whole model's cache groups, and how memory is shared among them. It is the same on every rank.
#[derive(Clone)]
pub(crate) struct Paging {
    pub groups: CacheGroups,
    /// Each group's layout in the whole model.
    pub layouts: Vec<Layout>,
    /// Each group's pages for one page of the first group.
    shares: PerGroup<f64>,
}

impl Paging {
    /// `specs` are the whole model's.
    pub fn of(specs: &[CacheSpec], config: &EngineConfig) -> Self {
        Self {
            groups: config
                .snapshot_interval
                .into_iter()
                .fold(CacheGroups::of(specs), CacheGroups::with_snapshot_interval),
            layouts: specs.iter().map(|spec| spec.layout.clone()).collect(),
            shares: CacheSpec::pool_shares(specs, config.window_ratio, config.snapshot_ratio),
        }
    }

    /// The bytes of a page of the first group, with its share of every other group's.
    pub fn page_bytes<'a>(&self, layouts: impl Iterator<Item = &'a Layout>) -> usize {
        let bytes = layouts.zip(&self.shares).map(|(layout, share)| layout.page_bytes() as f64 * share);
        bytes.sum::<f64>().ceil() as usize
    }

    /// The pools that go with `pages` pages of the first group. None is smaller than one sequence needs.
    pub fn pools(&self, pages: usize, config: &EngineConfig, limits: &Limits) -> Pools {
        let size = |(group, share): (usize, &f64)| {
            let to_run = self.groups.pages_to_run(group, limits.max_running.min(MIN_RUNNING));
            let to_run = to_run.filter(|_| config.snapshot_ratio.is_none()).map_or(0, |to_run| to_run.min(pages));
            self.groups.peak_pages(group, pages, limits.chunk_tokens).max(to_run).max((pages as f64 * share) as usize)
        };
        let device: PerGroup<usize> = self.shares.iter().enumerate().map(size).collect();
        Pools { host: config.tiers.host_pages(&device, &self.layouts), device }
    }

    /// The most sequences that run at once: as many as are `wanted`, if `pools` have their recurrent states.
    pub fn max_running(&self, pools: &Pools, wanted: usize) -> usize {
        let most = self.groups.max_running(&pools.device);
        if most < wanted {
            tracing::info!(
                "the pool of recurrent states lowers --max-running-requests from {wanted} to {most}; \
                 --mamba-full-memory-ratio enlarges the pool"
            );
        }
        most.min(wanted)
    }
}
