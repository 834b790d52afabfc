//! Decides what a draft model holds, and when it runs. The first rank runs it, between two steps.
//!
//! The model has a few slots, each with one sequence's context. None of that is in the prefix cache, so hand-offs, tiers
//! and other ranks know nothing of it. A context is bounded, and starts afresh when it is full.

use std::ops::Range;

use baton_request::{Scored, TokenId};

use super::costs::StepCosts;
use crate::cache::Tiers;
use crate::drafts::Stage;
use crate::ids::SeqId;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::queue::Queue;
use crate::running::RunningSequence;
use crate::sequence::Goal;
use crate::{Command, DraftJob, DraftModelConfig, Tick};

/// A standalone model's context starts with a sequence's first tokens, on which attention rests, and its latest ones.
/// So a long prompt costs it no more than a short one.
const FIRST_TOKENS: usize = 16;
const STARTING_TOKENS: usize = 256;
/// The model is not asked if the n-gram drafter is expected to gain this many tokens.
const GOOD_GUESS: f32 = 1.5;
/// A pass of the model in plain steps, until one has been timed, and the weight of the latest time.
const PRIOR_PASS_COST: f32 = 0.1;
const PASS_COST_WEIGHT: f32 = 0.1;
/// A round is timed only if no job brings more tokens than this.
const MAX_TIMED_TOKENS: usize = 16;
/// A model that does not pay is tried again, with about this share of the time.
const PROBING_SHARE: f32 = 0.005;

#[derive(Clone, Copy)]
struct Context {
    owner: SeqId,
    len: usize,
    /// The position in the sequence at which it goes on.
    next: usize,
}

/// A sequence's chunk in the last step.
pub(super) struct StepRows {
    pub sequence: SeqId,
    pub first_row: usize,
    pub positions: Range<usize>,
}

/// The jobs that the model is running.
struct Round {
    sequences: Vec<SeqId>,
    issued: Tick,
    is_timed: bool,
}

pub(super) struct DraftModel {
    config: DraftModelConfig,
    slots: Vec<Option<Context>>,
    /// The hidden states that an MTP layer has yet to be given.
    pub last_step: Vec<StepRows>,
    round: Option<Round>,
    pass_cost: f32,
}

/// What makes a draft token worth its row, and how many a draft may have.
#[derive(Clone, Copy)]
pub(super) struct Terms {
    pub least_chance: f32,
    pub most: usize,
}

impl DraftModel {
    pub fn new(config: DraftModelConfig) -> Self {
        Self { config, slots: vec![None; config.slots], last_step: Vec::new(), round: None, pass_cost: PRIOR_PASS_COST }
    }

    pub fn is_mtp(&self) -> bool {
        self.config.is_mtp
    }

    pub fn is_drafting(&self) -> bool {
        self.round.is_some()
    }

    /// Has it draft for `running`'s answer if that is likely to pay, or if it is time to find out. Gives the job's terms.
    pub fn terms_for(&self, running: &RunningSequence, terms: Terms, costs: &StepCosts) -> Option<Terms> {
        let (len, answer) = (running.sequence.tokens.len(), running.sequence.answer()?);
        let (drafts, most) = (&answer.drafts, answer.draft_room().min(terms.most));
        if !drafts.is_at(len, Stage::Guessed) || most == 0 {
            return None;
        }
        if terms.least_chance == 0.0 {
            return Some(Terms { most, ..terms });
        }
        let least_chance = (terms.least_chance + costs.tokens_lost(self.pass_cost)) / drafts.model_acceptance().0;
        let is_probe_due = (len - drafts.last_model_draft) as f32 * PROBING_SHARE >= self.pass_cost;
        let is_wanted = drafts.gain(terms.least_chance) < GOOD_GUESS && (least_chance <= 1.0 || is_probe_due);
        is_wanted.then_some(Terms { least_chance, most })
    }

    /// Issues the jobs that are due. Without `terms` it drafts nothing, and only keeps an MTP layer's contexts whole.
    pub fn start(
        &mut self,
        terms: Option<Terms>,
        queue: &mut Queue,
        costs: &StepCosts,
        tiers: &mut Tiers,
        out: &mut Outbox,
    ) {
        let (last_step, mut jobs, mut sequences) = (std::mem::take(&mut self.last_step), Vec::new(), Vec::new());
        let mut room = self.config.max_rows;
        for running in queue.running.values().filter(|it| it.sequence.answer().is_some() && !it.sequence.has_ended()) {
            let terms = terms.filter(|_| running.may_draft()).and_then(|terms| self.terms_for(running, terms, costs));
            let rows = last_step.iter().find(|rows| rows.sequence == running.id);
            let is_due = if self.config.is_mtp { rows.is_some() } else { terms.is_some() };
            let Some(slot) = self.slot_for(running.id, queue).filter(|_| is_due) else { continue };
            if let Some((job, next)) = self.job(slot, running, rows, terms).filter(|(job, _)| job.tokens.len() <= room)
            {
                room -= job.tokens.len();
                self.slots[slot] = Some(Context { owner: running.id, len: job.start + job.tokens.len(), next });
                sequences.push(running.id);
                jobs.push(job);
            }
        }
        for (id, _) in sequences.iter().zip(&jobs).filter(|(_, job)| job.most > 0) {
            let sequence = &mut queue.running.get_mut(id).expect("it runs").sequence;
            let Goal::Generate(answer) = &mut sequence.goal else { unreachable!("only answers have jobs") };
            (answer.drafts.stage, answer.drafts.last_model_draft) = (Stage::WithModel, sequence.tokens.len());
        }
        if !jobs.is_empty() {
            let is_timed = jobs.iter().all(|job| job.tokens.len() <= MAX_TIMED_TOKENS);
            self.round = Some(Round { sequences, issued: out.now, is_timed });
            tiers.issue(Command::Draft(jobs), Purpose::Draft, out);
        }
    }

    /// The sequence's own slot, or else one whose sequence no longer runs.
    fn slot_for(&self, id: SeqId, queue: &Queue) -> Option<usize> {
        let own = self.slots.iter().position(|slot| slot.is_some_and(|context| context.owner == id));
        own.or_else(|| self.slots.iter().position(|slot| slot.is_none_or(|it| !queue.running.contains_key(&it.owner))))
    }

    /// A job that brings `slot` up to date with a sequence, and the position at which the context then goes on.
    fn job(
        &self,
        slot: usize,
        running: &RunningSequence,
        rows: Option<&StepRows>,
        terms: Option<Terms>,
    ) -> Option<(DraftJob, usize)> {
        let (sequence, limit) = (&running.sequence.tokens, self.config.context_tokens);
        // The positions of the tokens that can be added. An MTP layer takes the token after each row whose input was right.
        let known = match rows {
            Some(StepRows { positions, .. }) => positions.start + 1..(positions.end + 1).min(sequence.len()),
            None => sequence.len().saturating_sub(STARTING_TOKENS.min(limit / 2))..sequence.len(),
        };
        let most = terms.filter(|_| known.end == sequence.len()).map_or(0, |terms| terms.most.min(limit / 4));
        let goes_on = |context: &Context| {
            context.owner == running.id
                && (known.start..=known.end).contains(&context.next)
                && context.len + (known.end - context.next) + most <= limit
        };
        let fresh = (0, known.start.max(known.end.saturating_sub(limit / 2)));
        let (start, first) = self.slots[slot].filter(goes_on).map_or(fresh, |context| (context.len, context.next));
        let opening = if start == 0 && rows.is_none() { FIRST_TOKENS.min(first).min(limit / 4) } else { 0 };
        let tokens: Vec<TokenId> = [&sequence[..opening], sequence.get(first..known.end)?].concat();
        let job = DraftJob {
            slot,
            start,
            hidden_row: rows.map_or(0, |rows| rows.first_row + first - known.start),
            most,
            acceptance: running.sequence.answer()?.drafts.model_acceptance().1,
            least_chance: terms.map_or(0.0, |terms| terms.least_chance),
            tokens,
        };
        (!job.tokens.is_empty()).then_some((job, known.end))
    }

    /// Takes the draft of each job in flight.
    pub fn finish(
        &mut self,
        drafts: &[Vec<Scored>],
        least_chance: f32,
        queue: &mut Queue,
        costs: &mut StepCosts,
        now: Tick,
    ) {
        let Round { sequences, issued, is_timed } = self.round.take().expect("the model was drafting");
        let (seconds, passes) =
            (now.saturating_sub(issued).as_secs_f32(), drafts.iter().map(Vec::len).max().unwrap_or(0));
        if is_timed {
            costs.record_drafting(seconds);
            if let Some(time) = costs.in_steps(seconds).filter(|_| passes > 0) {
                self.pass_cost += PASS_COST_WEIGHT * (time / passes as f32 - self.pass_cost);
            }
        }
        for (id, draft) in sequences.into_iter().zip(drafts) {
            if let Some(Goal::Generate(answer)) = queue.admitted_mut(id).map(|sequence| &mut sequence.goal)
                && answer.drafts.stage == Stage::WithModel
            {
                answer.drafts.offer(draft, least_chance);
            }
        }
    }
}
