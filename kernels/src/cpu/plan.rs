//! A batch as rows, checked so that no kernel can reach outside its buffers.

use baton_batch::{Batch, Choice, Chunk, Input, Pick};
use baton_hicache::{PageId, PerGroup};
use baton_request::TokenId;

use super::kv::Cache;
use crate::Shape;

/// One token of a step.
#[derive(Clone, Copy)]
pub struct Row {
    pub chunk: u32,
    pub position: u32,
}

/// What the operations of a pass need of its batch.
pub struct Plan<'a> {
    pub tokens: Vec<TokenId>,
    pub rows: Vec<Row>,
    /// Each with the index of its row.
    pub picks: Vec<(usize, &'a Pick)>,
    /// For each layer group, each chunk's pages.
    pub pages: PerGroup<Vec<&'a [PageId]>>,
}

impl<'a> Plan<'a> {
    /// `picked` is what the step before chose. An error says what is wrong with the batch.
    pub fn new(batch: &'a Batch, shape: &Shape, caches: &[Cache], picked: &[TokenId]) -> Result<Self, String> {
        require(batch.rows() <= shape.max_rows, || format!("{} rows are more than {}", batch.rows(), shape.max_rows))?;
        let pages = caches.iter().map(|_| Vec::new()).collect();
        let mut plan = Self { tokens: Vec::new(), rows: Vec::new(), picks: Vec::new(), pages };
        for (index, chunk) in batch.chunks.iter().enumerate() {
            plan.add_pages(chunk, caches)?;
            plan.add_picks(chunk, shape.vocab)?;
            match chunk.input {
                Input::Known(ref tokens) => plan.tokens.extend(tokens),
                Input::SampledBy { pick } => {
                    plan.tokens
                        .push(*picked.get(pick as usize).ok_or_else(|| format!("the last step has no pick {pick}"))?);
                }
            }
            plan.rows.extend((chunk.start..).take(chunk.rows()).map(|position| Row { chunk: index as u32, position }));
        }
        plan.tokens.iter().try_for_each(|&token| check_token(token, shape.vocab))?;
        for stamp in &batch.stamps {
            require(stamp.pages.len() == caches.len(), || "a stamp lacks a layer group".to_owned())?;
            stamp.pages.iter().zip(caches).try_for_each(|(&page, cache)| check_pages(&[page], cache))?;
        }
        Ok(plan)
    }

    fn add_pages(&mut self, chunk: &'a Chunk, caches: &[Cache]) -> Result<(), String> {
        require(chunk.pages.len() == caches.len(), || "a chunk lacks a layer group".to_owned())?;
        let end = chunk.start as usize + chunk.rows();
        for ((pages, cache), tables) in chunk.pages.iter().zip(caches).zip(&mut self.pages) {
            let enough = pages.len() * cache.group.layout.page_tokens >= end;
            require(enough, || format!("{} pages cannot hold {end} tokens", pages.len()))?;
            check_pages(pages, cache)?;
            tables.push(pages);
        }
        Ok(())
    }

    fn add_picks(&mut self, chunk: &'a Chunk, vocab: usize) -> Result<(), String> {
        require(chunk.picks.is_sorted_by_key(|pick| pick.row), || "picks are out of order".to_owned())?;
        for pick in &chunk.picks {
            require((pick.row as usize) < chunk.rows(), || format!("a chunk has no row {} to pick", pick.row))?;
            match &pick.choice {
                Choice::Given(token) => check_token(*token, vocab)?,
                Choice::Draw(draw) => {
                    require(draw.fits(vocab), || format!("a draw is outside a vocabulary of {vocab}"))?
                }
            }
            self.picks.push((self.rows.len() + pick.row as usize, pick));
        }
        Ok(())
    }

    /// Drops the rows that have no pick, and returns where each of the others was.
    pub fn keep_picked_rows(&mut self) -> Vec<usize> {
        let mut kept = Vec::new();
        for (row, _) in &mut self.picks {
            if kept.last() != Some(row) {
                kept.push(*row);
            }
            *row = kept.len() - 1;
        }
        self.rows = kept.iter().map(|&row| self.rows[row]).collect();
        kept
    }
}

fn check_token(token: TokenId, vocab: usize) -> Result<(), String> {
    require((token as usize) < vocab, || format!("token {token} is outside a vocabulary of {vocab}"))
}

fn check_pages(pages: &[PageId], cache: &Cache) -> Result<(), String> {
    let last = pages.iter().max().map_or(0, |page| page.index());
    require(last < cache.group.pages, || format!("page {last} is outside a pool of {}", cache.group.pages))
}

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise()) }
}
