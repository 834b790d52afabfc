//! A rank whose pages hold hashes. It also checks the promises that a batch makes to a back end.

use std::collections::{HashMap, HashSet};

use baton_batch::{Batch, Choice, Input};
use baton_hicache::{Block, PageId, PerGroup, Tag};
use baton_request::Scored;
use baton_transfer::protocol::ExportId;

use crate::model;

/// One layer of one page.
#[derive(Clone, Default)]
pub struct Tile {
    pub rows: HashMap<usize, u64>,
    pub tag: Option<Tag>,
}

/// Every tile of a page, by group and layer.
pub type Page = Vec<Tile>;

#[derive(Default)]
pub struct FakeRank {
    /// By group, page and layer.
    pub tiles: HashMap<(usize, PageId, u32), Tile>,
    pub host: HashMap<PageId, Page>,
    pub grants: HashMap<ExportId, PerGroup<Vec<PageId>>>,
    /// Of the step before the one that is running.
    pub last_picks: Vec<Scored>,
}

fn tiles_of(block: &Block) -> impl Iterator<Item = (usize, PageId, u32)> {
    block.iter().enumerate().flat_map(|(group, &page)| (0..model::LAYERS).map(move |layer| (group, page, layer)))
}

impl FakeRank {
    /// A page of L1, which must be what `tag` says.
    pub fn page(&self, block: &Block, tag: Tag) -> Page {
        let page: Page = tiles_of(block).map(|tile| self.tiles[&tile].clone()).collect();
        assert!(page.iter().all(|tile| tile.tag == Some(tag)), "a sealed page is not what it should be");
        page
    }

    /// Writes a page of L1. Without one, it leaves rubbish.
    pub fn fill(&mut self, block: &Block, page: Option<&Page>) {
        for (at, tile) in tiles_of(block).enumerate() {
            self.tiles.insert(tile, page.map_or_else(Tile::default, |page| page[at].clone()));
        }
    }

    /// Runs one layer of a step in every group, and gives the picks that its KV would make.
    pub fn run_layer(&mut self, batch: &Batch, layer: u32, page_tokens: usize) -> Vec<Scored> {
        let mut picks = Vec::new();
        let mut written = HashSet::new();
        for chunk in &batch.chunks {
            let tokens = match chunk.input {
                Input::Known(ref tokens) => tokens.clone(),
                Input::SampledBy { pick } => vec![self.last_picks[pick as usize].id],
            };
            let start = chunk.start as usize;
            let mut kv_by_group = Vec::new();
            for (group, pages) in chunk.pages.iter().enumerate() {
                let place = |at: usize| ((group, pages[at / page_tokens], layer), at % page_tokens);
                let stored = |(tile, row)| self.tiles.get(&tile).and_then(|tile| tile.rows.get(&row).copied());
                let mut kv: Vec<u64> = (0..start).map(|at| stored(place(at)).unwrap_or(0)).collect();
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
