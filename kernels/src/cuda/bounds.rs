//! Checks a batch before it is planned. Kernels trust their plan, and a stray address ends every request on the GPU.

use baton_batch::{Batch, Choice, Chunk, Input};
use baton_hicache::PageId;
use baton_request::TokenId;

use super::driver::Result;
use crate::{BackendError, Group, Shape};

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(BackendError::Device(format!("bad batch: {}", otherwise()))) }
}

/// The step before had `last_picks` picks.
pub(super) fn check(batch: &Batch, shape: &Shape, groups: &[Group], last_picks: usize) -> Result<()> {
    require(batch.rows() <= shape.max_rows, || format!("{} rows are more than {}", batch.rows(), shape.max_rows))?;
    for chunk in &batch.chunks {
        match chunk.input {
            Input::Known(ref tokens) => tokens.iter().try_for_each(|&token| check_token(token, shape)),
            Input::SampledBy { pick } => require((pick as usize) < last_picks, || format!("there was no pick {pick}")),
        }?;
        check_tables(chunk, shape, groups)?;
        check_picks(chunk, shape)?;
    }
    for stamp in &batch.stamps {
        require(stamp.pages.len() == groups.len(), || "a stamp lacks a layer group".to_owned())?;
        require(stamp.rows as usize <= groups[0].layout.page_tokens, || format!("a stamp has {} rows", stamp.rows))?;
        stamp.pages.iter().zip(groups).try_for_each(|(&page, group)| check_pages(&[page], group))?;
    }
    Ok(())
}

fn check_tables(chunk: &Chunk, shape: &Shape, groups: &[Group]) -> Result<()> {
    let (start, end) = (chunk.start as usize, chunk.start as usize + chunk.rows());
    require(start < end && end <= shape.max_context, || format!("a chunk has the positions {start}..{end}"))?;
    require(chunk.pages.len() == groups.len(), || "a chunk lacks a layer group".to_owned())?;
    chunk.pages.iter().zip(groups).try_for_each(|(table, group)| {
        let is_enough = table.len() * group.layout.page_tokens >= end;
        require(is_enough, || format!("{} pages cannot hold {end} tokens", table.len()))?;
        check_pages(table, group)
    })
}

fn check_picks(chunk: &Chunk, shape: &Shape) -> Result<()> {
    require(chunk.picks.is_sorted_by(|a, b| a.row < b.row), || "picks are out of order".to_owned())?;
    chunk.picks.iter().try_for_each(|pick| {
        require((pick.row as usize) < chunk.rows(), || format!("a chunk has no row {} to pick", pick.row))?;
        match &pick.choice {
            Choice::Given(token) => check_token(*token, shape),
            Choice::Draw(draw) => {
                require(draw.fits(shape.vocab), || format!("a draw is outside a vocabulary of {}", shape.vocab))
            }
        }
    })
}

fn check_token(token: TokenId, shape: &Shape) -> Result<()> {
    require((token as usize) < shape.vocab, || format!("token {token} is outside a vocabulary of {}", shape.vocab))
}

fn check_pages(pages: &[PageId], group: &Group) -> Result<()> {
    let last = pages.iter().max().map_or(0, |page| page.index());
    require(last < group.pages, || format!("page {last} is outside a pool of {}", group.pages))
}
