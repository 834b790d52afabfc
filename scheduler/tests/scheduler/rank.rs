//! A rank whose pages hold hashes. It also checks the promises that a batch makes to a back end.

use std::collections::{HashMap, HashSet};

use baton_batch::{Batch, Choice, Input};
use baton_hicache::{Block, FULL, PageId, PerGroup, Tag};
use baton_request::Scored;
use baton_scheduler::Ledger;
use baton_transfer::protocol::ExportId;

use crate::model;

/// One layer of one page.
#[derive(Clone, Default)]
pub struct Tile {
    pub rows: HashMap<usize, u64>,
    pub tag: Option<Tag>,
}

/// Every layer of one group's page.
pub type Page = Vec<Tile>;

pub struct FakeRank {
    /// None once it has dissented.
    pub ledger: Option<Ledger>,
    /// By group, page and layer.
    pub tiles: HashMap<(usize, PageId, u32), Tile>,
    pub host: HashMap<(usize, PageId), Page>,
    pub grants: HashMap<ExportId, PerGroup<Vec<PageId>>>,
    /// Of the step before the one that is running.
    pub last_picks: Vec<Scored>,
    page_tokens: usize,
    window_span: Option<usize>,
}

/// The pages that a block holds, with their groups.
pub fn held(block: &Block) -> impl Iterator<Item = (usize, PageId)> {
    block.iter().copied().enumerate().filter(|(_, page)| page.is_real())
}

impl FakeRank {
    pub fn new(page_tokens: usize, window_span: Option<usize>) -> Self {
        let (tiles, host, grants, last_picks) = Default::default();
        Self {
            ledger: Some(Ledger::new(page_tokens, window_span)),
            tiles,
            host,
            grants,
            last_picks,
            page_tokens,
            window_span,
        }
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

    /// Checks that no token is drawn from a page that one was drawn from for another tenant.
    pub fn assert_own_pages(&self, batch: &Batch, owners: &mut HashMap<Tag, u32>) {
        for chunk in &batch.chunks {
            let Some(Choice::Draw(draw)) = chunk.picks.last().map(|pick| &pick.choice) else { continue };
            for tag in chunk.pages[FULL].iter().filter_map(|&page| self.tiles.get(&(FULL, page, 0))?.tag) {
                assert_eq!(*owners.entry(tag).or_insert(draw.sample), draw.sample, "two tenants share a page");
            }
        }
    }

    /// Runs one layer of a step in every group, and gives the picks that its KV would make.
    pub fn run_layer(&mut self, batch: &Batch, layer: u32) -> Vec<Scored> {
        let (mut picks, page_tokens) = (Vec::new(), self.page_tokens);
        let mut written = HashSet::new();
        for chunk in &batch.chunks {
            let tokens = match chunk.input {
                Input::Known(ref tokens) => tokens.clone(),
                Input::SampledBy { pick } => vec![self.last_picks[pick as usize].id],
            };
            let start = chunk.start as usize;
            let mut kv_by_group: Vec<Vec<u64>> = Vec::new();
            for (group, pages) in chunk.pages.iter().enumerate() {
                let place = |at: usize| ((group, pages[at / page_tokens], layer), at % page_tokens);
                let stored = |(tile, row)| self.tiles.get(&tile).and_then(|tile| tile.rows.get(&row).copied());
                // What has left the window is taken from the full group, so the two agree only if the window is right.
                let span = self.window_span.filter(|_| group > 0);
                let seen = span.map_or(0, |span| (start / page_tokens).saturating_sub(span) * page_tokens);
                let value = |at| if at < seen { kv_by_group[0][at] } else { stored(place(at)).unwrap_or(0) };
                let mut kv: Vec<u64> = (0..start).map(value).collect();
                for (at, &token) in (start..).zip(&tokens) {
                    kv.push(model::next_kv(&kv, token));
                    let (tile, row) = place(at);
                    assert!(written.insert((tile, row)), "two chunks write one row");
                    let tile = self.tiles.entry(tile).or_default();
                    tile.rows.insert(row, kv[at]);
                    tile.tag = None;
                }
                kv_by_group.push(kv);
            }
            assert!(kv_by_group.iter().all(|kv| *kv == kv_by_group[0]), "the layer groups hold different tokens");
            picks.extend(chunk.picks.iter().map(|pick| {
                let kv = kv_by_group[0][start + pick.row as usize];
                match &pick.choice {
                    Choice::Given(token) => model::score(kv, *token),
                    Choice::Draw(draw) => {
                        model::draw(kv, draw.seed, -draw.nudges.iter().map(|it| it.add).sum::<f32>() as u32)
                    }
                }
            }));
        }
        for stamp in &batch.stamps {
            for (group, &page) in stamp.pages.iter().enumerate() {
                let tile = self.tiles.get_mut(&(group, page, layer)).expect("a stamped page has been written");
                tile.rows.retain(|&row, _| row < stamp.rows as usize);
                tile.tag = Some(stamp.tag);
            }
        }
        picks
    }
}
