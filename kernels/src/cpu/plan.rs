//! Flattens a batch into rows, one for each token.

use baton_batch::{Batch, Input, LogitsRequest};
use baton_hicache::{PageId, PerGroup};
use baton_request::TokenId;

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
    /// Whether rows were dropped since RoPE's angles were worked out.
    pub have_rows_moved: bool,
    /// Each logits request, with the index of its row.
    pub logits_requests: Vec<(usize, &'a LogitsRequest)>,
    /// For each cache group, each chunk's pages.
    pub pages: PerGroup<Vec<&'a [PageId]>>,
}

impl<'a> Plan<'a> {
    /// `batch` is valid for `groups` cache groups, and `sampled` is what the step before gave.
    pub fn new(batch: &'a Batch, groups: usize, sampled: &[TokenId]) -> Self {
        let pages =
            (0..groups).map(|group| batch.chunks.iter().map(|chunk| &chunk.pages[group][..]).collect()).collect();
        let mut plan =
            Self { tokens: Vec::new(), rows: Vec::new(), have_rows_moved: false, logits_requests: Vec::new(), pages };
        for (index, chunk) in batch.chunks.iter().enumerate() {
            let requests = chunk.logits_requests.iter();
            plan.logits_requests.extend(requests.map(|request| (plan.rows.len() + request.row as usize, request)));
            match chunk.input {
                Input::Known(ref tokens) | Input::Speculative { ref tokens, .. } => plan.tokens.extend(tokens),
                Input::SampledBy { index } => plan.tokens.push(sampled[index as usize]),
            }
            plan.rows.extend((chunk.start..).take(chunk.rows()).map(|position| Row { chunk: index as u32, position }));
        }
        plan
    }

    /// Drops the rows that have no logits request, and returns where each of the others was.
    pub fn keep_logits_rows(&mut self) -> Vec<usize> {
        let requests = self.logits_requests.iter_mut().enumerate();
        let kept: Vec<_> = requests.map(|(to, (row, _))| std::mem::replace(row, to)).collect();
        self.have_rows_moved = kept.iter().enumerate().any(|(to, &from)| to != from);
        self.rows = kept.iter().map(|&row| self.rows[row]).collect();
        kept
    }
}
