//! Builds a step's batch from the running sequences, within its token budgets.

use std::ops::Range;

use baton_batch::{Batch, NextToken, WeightsId};
use baton_hicache::{Lease, PrefixCache};
use baton_request::TokenId;
use baton_transfer::protocol::RoomId;

use crate::ids::SeqId;
use crate::running::RunningSequence;
use crate::sequence::Goal;

/// One sequence's share of a step. Its lease may outlive the sequence's.
pub(super) struct StepEntry {
    pub sequence: SeqId,
    pub lease: Lease,
    /// The pages whose trailers the step writes.
    pub pages: Range<usize>,
    /// The positions of its rows, those of its draft included.
    pub positions: Range<usize>,
    pub draft: Vec<TokenId>,
    /// How many of its logits requests score prompt tokens. They come first.
    pub scores: usize,
    /// Whether the next samples a token. One more follows for each token of the draft.
    pub samples: bool,
    /// That token's index in the answer, if its sampling parameters are deferred.
    pub deferred: Option<usize>,
    /// Whether its results are to be thrown away.
    pub is_void: bool,
    pub export: Option<RoomId>,
    /// Whether it is an export's last.
    pub completes_export: bool,
}

impl StepEntry {
    /// Whether `running` takes its results. A sequence that has lost its table since is planned afresh.
    pub fn is_of(&self, running: &RunningSequence) -> bool {
        !self.is_void && self.lease == running.lease
    }

    pub fn logits_requests(&self) -> usize {
        self.scores + usize::from(self.samples) + self.draft.len()
    }
}

pub(super) struct BatchBuilder {
    pub batch: Batch,
    pub entries: Vec<StepEntry>,
    /// The step's rows that belong to prompts.
    pub prompt_rows: usize,
    /// The tokens of prompts and of drafts that the step can still take.
    prompt_budget: usize,
    decode_budget: usize,
    /// The most new recurrent states that its chunks need, for which there is room.
    states: usize,
    /// The step's number.
    step: u64,
    logits_requests: usize,
}

impl BatchBuilder {
    /// An empty step number `step` under `weights`, with room for `sequences` sequences.
    pub fn new(
        (step, weights): (u64, WeightsId),
        sequences: usize,
        (prompt_budget, decode_budget): (usize, usize),
        states: usize,
    ) -> Self {
        let batch = Batch { chunks: Vec::with_capacity(sequences), trailer_writes: Vec::new(), weights };
        Self {
            batch,
            entries: Vec::with_capacity(sequences),
            prompt_rows: 0,
            prompt_budget,
            decode_budget,
            states,
            step,
            logits_requests: 0,
        }
    }

    /// Adds as many of a sequence's `ready_rows` as the budget and its tenant's `allowance` of prompt tokens allow, and the
    /// trailers that are due. Returns the number of rows.
    pub fn add(
        &mut self,
        running: &mut RunningSequence,
        ready_rows: usize,
        allowance: &mut usize,
        device: &mut PrefixCache,
    ) -> usize {
        // A single token is a decode token, which no prompt may crowd out.
        let is_prompt = ready_rows > 1;
        let budget = if is_prompt { &mut self.prompt_budget } else { &mut self.decode_budget };
        let rows = ready_rows.min(*budget).min(if is_prompt { *allowance } else { 1 });
        *budget -= rows;
        *allowance -= if is_prompt { rows } else { 0 };
        self.prompt_rows += if running.has_prompt_left() { rows } else { 0 };
        let (start, mut draft) = (running.next_position(), running.take_draft(rows));
        draft.truncate(self.prompt_budget);
        self.prompt_budget -= draft.len();
        if rows > 0 {
            if self.states > 0 {
                running.take_states(rows, self.states, device);
            }
            self.batch.chunks.push(running.take_chunk(rows, &draft, (self.step, self.logits_requests), device));
        }
        let pages = running.take_trailer_writes(&mut self.batch.trailer_writes, device);
        if rows == 0 && pages.is_empty() {
            return 0;
        }
        let requests = self.batch.chunks.last().filter(|_| rows > 0).map_or(&[][..], |chunk| &chunk.logits_requests);
        let last = requests.last().map(|request| &request.next_token);
        let samples = matches!(last, Some(NextToken::Sampled(_) | NextToken::Deferred(_)));
        self.entries.push(StepEntry {
            sequence: running.id,
            lease: device.share(&running.lease),
            pages,
            positions: start..start + rows + draft.len(),
            scores: requests.len() - usize::from(samples) - draft.len(),
            draft,
            samples,
            deferred: matches!(last, Some(NextToken::Deferred(_))).then(|| running.last_sample_index()),
            is_void: false,
            export: if let Goal::Export(room) = running.sequence.goal { Some(room) } else { None },
            completes_export: running.is_planned_export(),
        });
        self.logits_requests += requests.len();
        rows
    }
}
