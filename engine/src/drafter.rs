//! Runs a draft model: a small model of its own, or the served model's layer for multi-token prediction (MTP).
//!
//! It has a back end and KV arenas to itself, which are cut into slots of one size. The scheduler says what each slot holds.

use std::sync::{Arc, mpsc};

use baton_batch::{Batch, Chunk, Input, LogitsRequest, NextToken, SamplingParams};
use baton_hicache::{CacheGroups, PageId, Retention};
use baton_kernels::{Backend, BackendError, Capacity};
use baton_program::{BufferId, Program};
use baton_request::{Scored, TokenId};
use baton_scheduler::{DraftJob, DraftModelConfig};

const PAGE_TOKENS: usize = 16;
/// The most tokens in a slot. An MTP layer's are small, and it cannot start afresh from a text as a standalone model does.
const STANDALONE_CONTEXT: usize = 2048;
const MTP_CONTEXT: usize = 8192;
/// There are as many slots as fit in this.
const ARENA_BYTES: usize = 1 << 30;
/// A standalone model reads about this many tokens at most between two steps.
const STANDALONE_ROWS: usize = 512;
/// A slot's recurrent state moves between two pages.
const STATES: usize = 2;

/// The buffers through which an MTP layer is given hidden states.
#[derive(Clone, Copy)]
pub(crate) struct HiddenStates {
    /// The served model's final ones.
    pub served: BufferId,
    pub input: BufferId,
}

/// A draft model that has yet to be loaded.
pub(crate) struct DrafterPlan {
    pub program: Program,
    pub hidden: Option<HiddenStates>,
    /// The model's own limit.
    pub context_length: usize,
}

pub(crate) struct Drafter {
    backend: Box<dyn Backend>,
    pub config: DraftModelConfig,
    groups: CacheGroups,
    hidden: Option<HiddenStates>,
    /// The buffer of its own final hidden states, and their width.
    output: (BufferId, usize),
    /// The tokens that both models have.
    vocab: TokenId,
    /// For each slot, which of its pages holds its recurrent state.
    live_states: Vec<usize>,
    /// The top logprobs that come with each draft token.
    top_logprobs: u32,
}

impl Drafter {
    /// Loads the model through `open`, beside a back end of `served` capacity whose model has `vocab` tokens.
    pub fn load(
        DrafterPlan { program, hidden, context_length }: DrafterPlan,
        (served, vocab): (Capacity, usize),
        max_draft: usize,
        open: impl FnOnce(Program, Capacity) -> Result<Box<dyn Backend>, BackendError>,
    ) -> Result<Self, BackendError> {
        let (specs, is_mtp) = (program.cache_specs(PAGE_TOKENS), hidden.is_some());
        let context_tokens = context_length.min(if is_mtp { MTP_CONTEXT } else { STANDALONE_CONTEXT });
        let slot_pages = Vec::from_iter(specs.iter().map(|spec| slot_pages(spec.retention, context_tokens)));
        let slot_bytes: usize =
            specs.iter().zip(&slot_pages).map(|(spec, pages)| spec.layout.page_bytes() * pages).sum();
        let slots = (ARENA_BYTES / slot_bytes).clamp(1, served.max_chunks);
        let max_rows = if is_mtp { served.max_rows } else { STANDALONE_ROWS.max(slots * (max_draft + 1)) };
        let output = program.hidden_states().map(|buffer| (buffer, program.width(buffer))).expect("it is a lone rank");
        let vocab = vocab.min(program.vocab.width()) as TokenId;
        let capacity = Capacity { max_rows, max_chunks: slots, max_context: context_tokens, page_tokens: PAGE_TOKENS };
        let mut backend = open(program, capacity)?;
        backend.allocate_kv(&Vec::from_iter(slot_pages.iter().map(|pages| 1 + slots * pages)))?;
        backend.warm_up()?;
        Ok(Self {
            backend,
            config: DraftModelConfig { is_mtp, slots, context_tokens, max_rows },
            groups: CacheGroups::of(&specs),
            hidden,
            output,
            vocab,
            live_states: vec![0; slots],
            top_logprobs: 0,
        })
    }

    pub fn weight_bytes(&self) -> usize {
        self.backend.weight_bytes()
    }

    /// Gives each job's draft. `served` has just run a step of `served_rows` rows.
    pub fn run(
        &mut self,
        jobs: &[DraftJob],
        served: &dyn Backend,
        served_rows: usize,
    ) -> Result<Vec<Vec<Scored>>, BackendError> {
        let (mut drafts, width) = (vec![Vec::new(); jobs.len()], self.output.1);
        let mut hidden = self.hidden.map(|it| served.read(it.served, served_rows)).transpose()?;
        // Each job that goes on, and its rows of `hidden`.
        let mut active =
            Vec::from_iter(jobs.iter().map(|job| job.hidden_row..job.hidden_row + job.tokens.len()).enumerate());
        while !active.is_empty() {
            if let Some((buffers, values)) = self.hidden.zip(hidden) {
                let rows = active.iter().map(|(_, rows)| &values[rows.start * width..rows.end * width]);
                self.backend.write(buffers.input, &Vec::from_iter(rows).concat())?;
            }
            let chunks = active.iter().map(|&(at, _)| self.chunk(&jobs[at], &drafts[at])).collect();
            let batch = Batch { chunks, trailer_writes: Vec::new(), weights: Default::default() };
            let (mut sampled, mut end, mut next) = (step(&mut *self.backend, &batch)?.into_iter(), 0, Vec::new());
            for ((at, _), chunk) in active.into_iter().zip(&batch.chunks) {
                end += chunk.rows();
                let token = chunk.logits_requests.first().and_then(|_| sampled.next());
                if let Some(token) = token.filter(|token| token.id < self.vocab) {
                    drafts[at].push(token);
                    next.extend(jobs[at].wants_more(&drafts[at]).then_some((at, end - 1..end)));
                }
            }
            active = next;
            let is_needed = self.hidden.is_some() && !active.is_empty();
            hidden = is_needed.then(|| self.backend.read(self.output.0, batch.rows())).transpose()?;
        }
        Ok(drafts)
    }

    /// The chunk from which the token after `draft` is sampled.
    fn chunk(&mut self, job: &DraftJob, draft: &[Scored]) -> Chunk {
        let (start, input) = if draft.is_empty() {
            (job.start, Input::Known(job.tokens.iter().map(|&token| token.min(self.vocab - 1)).collect()))
        } else {
            // A recurrent state keeps nothing of a draft, so all of it is computed each time.
            let first = if self.groups.has_snapshots() { 0 } else { draft.len() - 1 };
            let tokens = Vec::from_iter(draft[first..].iter().map(|token| token.id));
            (job.start + job.tokens.len() + first, Input::Speculative { draft_len: tokens.len() as u32, tokens })
        };
        let mut chunk = Chunk {
            start: start as u32,
            input,
            pages: Arc::default(),
            logits_requests: Default::default(),
            adapter: None,
        };
        let (next_token, logprobs) = (NextToken::Sampled(SamplingParams::GREEDY), Some(self.top_logprobs));
        let request = LogitsRequest { row: chunk.rows() as u32 - 1, next_token, logprobs, token_ids: None };
        chunk.logits_requests.extend((job.most > 0).then_some(request));

        // The entries of the states that the chunk starts from and ends with.
        let [before, after] =
            [start, start + chunk.kept_rows()].map(|end| end.checked_sub(1).map(|at| at / PAGE_TOKENS));
        let old = self.live_states[job.slot];
        self.live_states[job.slot] = (old + usize::from(before != after)) % STATES;
        let table = |&retention: &Retention| {
            let page =
                |index| PageId((1 + job.slot * slot_pages(retention, self.config.context_tokens) + index) as u32);
            let entry = |index| match retention {
                Retention::Full | Retention::Window(_) => page(index),
                Retention::Snapshot if Some(index) == after => page(self.live_states[job.slot]),
                Retention::Snapshot if Some(index) == before => page(old),
                Retention::Snapshot => PageId::SCRATCH,
            };
            (0..(start + chunk.rows()).div_ceil(PAGE_TOKENS)).map(entry).collect()
        };
        Chunk { pages: Arc::new(self.groups.retentions().iter().map(table).collect()), ..chunk }
    }
}

/// A slot's pages in a cache group. A window keeps them all, because a context is short.
fn slot_pages(retention: Retention, context_tokens: usize) -> usize {
    if retention == Retention::Snapshot { STATES } else { context_tokens.div_ceil(PAGE_TOKENS) }
}

/// Runs a step, and waits for its tokens.
fn step(backend: &mut dyn Backend, batch: &Batch) -> Result<Vec<Scored>, BackendError> {
    let (done, result) = mpsc::channel();
    backend.step(batch, Box::new(|_| ()), Box::new(move |tokens| _ = done.send(tokens)));
    result.recv().expect("a back end ends every step")
}

#[cfg(test)]
mod tests;
