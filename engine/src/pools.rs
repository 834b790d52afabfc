//! How many pages each cache group gets, in L1 and in L2.

use baton_hicache::{CacheSpec, FULL, Layout, PerGroup, WINDOW};
use baton_scheduler::Window;
use serde::{Deserialize, Serialize};

use crate::EngineConfig;
use crate::limits::Limits;

const WINDOW_SHARE: f64 = 0.8;

/// The pages of each layer group, without the scratch page. They are the same on every rank.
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

/// What is the same on every rank about a page.
#[derive(Clone)]
pub(crate) struct Paging {
    /// The whole model's.
    pub layouts: Vec<Layout>,
    /// [`Window::span`], in a model that has a window.
    pub window_span: Option<usize>,
    /// Window pages for each page of the full-attention group.
    window_share: f64,
}

impl Paging {
    /// `specs` are the whole model's.
    pub fn of(specs: &[CacheSpec], config: &EngineConfig) -> Self {
        let layouts: Vec<Layout> = specs.iter().map(|spec| spec.layout.clone()).collect();
        let span = |spec: &CacheSpec| Window::span_of(spec.retention.visible_tokens(), spec.layout.page_tokens);
        Self {
            window_span: specs.get(WINDOW).map(span),
            window_share: config.window_ratio.unwrap_or(if layouts[FULL].layers.is_empty() {
                1.0
            } else {
                WINDOW_SHARE
            }),
            layouts,
        }
    }

    /// What a page of the full-attention group costs, with its share of a window page.
    pub fn page_bytes<'a>(&self, layouts: impl Iterator<Item = &'a Layout>) -> usize {
        let bytes = layouts.zip([1.0, self.window_share]).map(|(layout, share)| layout.page_bytes() as f64 * share);
        bytes.sum::<f64>().ceil() as usize
    }

    pub fn pools(&self, pages: usize, config: &EngineConfig, limits: &Limits) -> Pools {
        let window_pages = |span| {
            let least = Window::peak(span, limits.chunk_tokens, limits.page_tokens).min(pages);
            least.max((pages as f64 * self.window_share) as usize)
        };
        let device: PerGroup<usize> = [pages].into_iter().chain(self.window_span.map(window_pages)).collect();
        Pools { host: config.tiers.host_pages(&device, &self.layouts), device }
    }

    pub fn window(&self, pools: &Pools) -> Option<Window> {
        self.window_span.map(|span| Window { span, pages: pools.device[WINDOW], host_pages: pools.host[WINDOW] })
    }
}
