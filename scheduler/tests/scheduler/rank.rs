//! A rank whose pages hold hashes. It also checks the promises that a batch makes to a back end.

use std::collections::{BTreeSet, HashMap};

use baton_batch::{Batch, Input, Limits, NextToken, PoolSize, SamplingParams};
use baton_hicache::{Block, CacheGroups, PageId, PerGroup, Retention, TREE_GROUP, Tag, Tier};
use baton_request::{Lineage, Scored};
use baton_scheduler::{ConsensusChecker, Loadable};
use baton_transfer::protocol::ExportId;

use crate::model;

/// One layer of one page. A recurrent state is one row, which holds the KV of the last token that it has taken.
#[derive(Clone, Default)]
pub struct Tile {
    pub rows: HashMap<usize, u64>,
    pub tag: Option<Tag>,
    /// Whether a bit has flipped since its trailer was written.
    pub is_flipped: bool,
}

impl Tile {
    /// Whether it would pass a check.
    pub fn is(&self, tag: Tag) -> bool {
        self.tag == Some(tag) && !self.is_flipped
    }

    /// Has a bit of its first row be flipped, or not.
    pub fn set_flipped(&mut self, is_flipped: bool) {
        if std::mem::replace(&mut self.is_flipped, is_flipped) != is_flipped {
            self.rows.entry(0).and_modify(|value| *value ^= 1);
        }
    }
}

/// Every layer of one group's page.
pub type Page = Vec<Tile>;

pub struct FakeRank {
    /// None once the rank has diverged.
    pub checker: Option<ConsensusChecker>,
    /// By group, page and layer.
    pub tiles: HashMap<(usize, PageId, u32), Tile>,
    pub host: HashMap<(usize, PageId), Page>,
    pub grants: HashMap<ExportId, PerGroup<Vec<PageId>>>,
    /// Of the step before the one that is running.
    pub last_sampled: Vec<Scored>,
    /// For each row of the last step, its position and its own token.
    pub last_rows: Vec<(usize, u32)>,
    /// The whole pages that have their trailers, by tier and group.
    pub finished: BTreeSet<(usize, usize, PageId)>,
    pub groups: CacheGroups,
    /// The version of each set of weights and each adapter that it has.
    pub loaded: Vec<(Loadable, u64)>,
}

/// The pages that a block holds, with their groups.
pub fn held(block: &Block) -> impl Iterator<Item = (usize, PageId)> {
    block.iter().copied().enumerate().filter(|(_, page)| page.is_real())
}

impl FakeRank {
    pub fn new(groups: &CacheGroups) -> Self {
        let (tiles, host, grants, last_sampled, finished) = Default::default();
        Self {
            checker: Some(ConsensusChecker::new(groups.clone())),
            tiles,
            host,
            grants,
            last_sampled,
            last_rows: Vec::new(),
            finished,
            groups: groups.clone(),
            loaded: vec![(Loadable::Weights(Default::default()), 0)],
        }
    }

    /// The first page of `group` that a token in page `page` may read. It does not rely on the cache's own rule.
    pub fn first_visible(&self, group: usize, page: usize) -> usize {
        match self.groups.retentions()[group] {
            Retention::Snapshot => page.saturating_sub(1),
            retention => page.saturating_sub((retention.visible_tokens() - 1).div_ceil(self.groups.page_tokens())),
        }
    }

    fn version_of(&self, loadable: Loadable) -> u64 {
        self.loaded.iter().find(|(it, _)| *it == loadable).expect("a step names what is not loaded").1
    }

    /// A page of L1.
    pub fn page(&self, (group, page): (usize, PageId)) -> Page {
        (0..model::LAYERS).map(|layer| self.tiles[&(group, page, layer)].clone()).collect()
    }

    /// Writes a page of L1. Without one, it leaves rubbish.
    pub fn fill(&mut self, (group, page): (usize, PageId), bytes: Option<&Page>) {
        for layer in 0..model::LAYERS {
            self.tiles.insert((group, page, layer), bytes.map_or_else(Tile::default, |it| it[layer as usize].clone()));
        }
    }

    /// Checks that no token is sampled from a page that one was sampled from for another tenant.
    pub fn assert_own_pages(&self, batch: &Batch, owners: &mut HashMap<Tag, u32>) {
        for chunk in &batch.chunks {
            let Some(NextToken::Sampled(params)) = chunk.logits_requests.last().map(|request| &request.next_token)
            else {
                continue;
            };
            for tag in chunk.pages[TREE_GROUP].iter().filter_map(|&page| self.tiles.get(&(TREE_GROUP, page, 0))?.tag) {
                assert_eq!(*owners.entry(tag).or_insert(params.sample), params.sample, "two tenants share a page");
            }
        }
    }

    /// Runs one layer of a step in every group, and gives the tokens that its KV would make.
    pub fn run_layer(&mut self, batch: &Batch, layer: u32) -> Vec<Scored> {
        let (mut logits_requests, page_tokens) = (Vec::new(), self.groups.page_tokens());
        let pools = self.groups.retentions().iter().map(|&retention| PoolSize { pages: 1000, page_tokens, retention });
        let (pools, groups) = (pools.collect(), self.groups.clone());
        let (vocab, last_sampled) = (model::VOCAB as usize, self.last_sampled.len());
        batch.validate(&Limits { max_rows: 1000, max_context: 1000, vocab, pools, last_sampled }).unwrap();
        self.last_rows.clear();
        let weights = Lineage(self.version_of(Loadable::Weights(batch.weights)));
        for chunk in &batch.chunks {
            let adapter = chunk.adapter.map(|id| self.version_of(Loadable::Adapter(id)).to_string());
            let lineage = adapter.map_or(weights, |digest| weights.with_adapter(&digest));
            let tokens = match chunk.input {
                Input::Known(ref tokens) | Input::Speculative { ref tokens, .. } => tokens.clone(),
                Input::SampledBy { index } => vec![self.last_sampled[index as usize].id],
            };
            let start = chunk.start as usize;
            let place = |group: usize, at: usize| {
                let row = if groups.is_snapshot(group) { 0 } else { at % page_tokens };
                ((group, chunk.pages[group][at / page_tokens], layer), row)
            };
            // A page whose last token is computed again, after a late mask, was still being filled when it got its first
            // trailer. No check covers a flip in such a page, so it is taken back.
            for (tile, _) in groups.all().map(|group| place(group, start)).filter(|&(_, row)| row > 0) {
                self.tiles.entry(tile).and_modify(|tile| tile.set_flipped(false));
            }
            let stored = |(tile, row)| self.tiles.get(&tile).and_then(|tile| tile.rows.get(&row).copied()).unwrap_or(0);
            // A token is read from every group that can see it, and is right only if they all agree.
            let mut kv: Vec<u64> = (0..start).map(|at| stored(place(TREE_GROUP, at))).collect();
            for group in self.groups.all().skip(1) {
                let seen = match groups.is_snapshot(group) {
                    true => start.saturating_sub(1),
                    false => self.first_visible(group, start / page_tokens) * page_tokens,
                };
                for (at, value) in kv.iter_mut().enumerate().skip(seen) {
                    *value = if *value == stored(place(group, at)) { *value } else { 0 };
                }
            }
            for (at, &token) in (start..).zip(&tokens) {
                kv.push(model::next_kv(&kv, token, lineage));
                self.last_rows.push((at, token));
                let written =
                    groups.all().filter(|&group| !groups.is_snapshot(group) || at < start + chunk.kept_rows());
                for (tile, row) in written.map(|group| place(group, at)).filter(|(tile, _)| tile.1.is_real()) {
                    let tile = self.tiles.entry(tile).or_default();
                    tile.rows.insert(row, kv[at]);
                    (tile.tag, tile.is_flipped) = (None, false);
                }
            }
            logits_requests.extend(chunk.logits_requests.iter().map(|request| {
                let kv = kv[start + request.row as usize];
                match &request.next_token {
                    NextToken::Given(token) => model::score(kv, *token),
                    NextToken::Sampled(params) => model::sample_with(kv, params),
                    // Only the last layer's tokens count, and it waits for their parameters.
                    NextToken::Deferred(deferred) => {
                        model::sample_with(kv, deferred.get().unwrap_or(&SamplingParams::GREEDY))
                    }
                }
            }));
        }
        for write in &batch.trailer_writes {
            for (group, page) in held(&write.pages) {
                let tile = self.tiles.get_mut(&(group, page, layer)).expect("a page gets its trailer after its rows");
                tile.rows.retain(|&row, _| row < write.rows as usize);
                tile.tag = Some(write.tag);
                // Until it is sealed, a state is as exposed to a flip as the page that is being filled.
                if layer + 1 == model::LAYERS && write.rows as usize == page_tokens && !groups.is_snapshot(group) {
                    self.finished.insert((Tier::Device as usize, group, page));
                }
            }
        }
        logits_requests
    }
}
