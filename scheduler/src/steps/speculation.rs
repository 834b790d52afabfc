//! Decides which answers bring a draft to the next step, and holds that step until the drafts are made.
//!
//! A draft token is worth its row if its chance of being accepted is above the row's price, in tokens. The price grows with
//! the number of answers that the row delays, so a busy worker drafts nothing and does none of this work.

use std::sync::Arc;
use std::time::Duration;

use baton_request::Scored;

use super::costs::{DecodeStep, StepCosts};
use super::draft_model::{DraftModel, StepRows, Terms};
use crate::cache::{CacheManager, Tiers};
use crate::drafts::Stage;
use crate::outbox::Outbox;
use crate::queue::Queue;
use crate::running::RunningSequence;
use crate::sequence::{Goal, Sequence};
use crate::{Config, Tick};

/// No draft token is surer than this.
const MAX_CHANCE: f32 = 0.97;
/// Drafts must promise this many tokens for each answer. A step that has any gives up its overlap with the step before, and
/// may need one more tile of rows in every product.
const MIN_GAIN: f32 = 0.05;
/// A step waits for grammars' drafts for half as long as a step takes, or for this long if that is more.
const MIN_GUIDE_TIMEOUT: Duration = Duration::from_millis(1);
/// After a grammar's draft has missed its step, this many tokens go without.
const UNDRAFTED_TOKENS: usize = 32;

/// The steps in flight, as far as they concern the next one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Overlap {
    /// There are none, or they are in a pipeline and have other answers.
    None,
    /// The next step could take its tokens from them.
    Possible,
    /// One has drafts, so nobody knows where its answers go on.
    Impossible,
}

pub(super) struct Speculation {
    config: Arc<Config>,
    costs: StepCosts,
    model: Option<DraftModel>,
    /// Set if the next step may have drafts.
    terms: Option<Terms>,
    /// When the next step stops waiting for grammars.
    pub deadline: Option<Tick>,
}

impl Speculation {
    pub fn new(config: &Arc<Config>) -> Self {
        let (costs, model) =
            (StepCosts::new(config.speculation.free_rows), config.speculation.model.map(DraftModel::new));
        Self { config: Arc::clone(config), costs, model, terms: None, deadline: None }
    }

    /// The terms of drafts at the present load, unless none could meet them.
    fn terms_at(&self, running: usize) -> Option<Terms> {
        let Config { speculation, groups, stages, steps_in_flight, .. } = &*self.config;
        if speculation.max_draft == 0 || running == 0 {
            return None;
        }
        let answers = running.div_ceil(*stages.min(steps_in_flight));
        let price = if speculation.ignores_costs { 0.0 } else { self.costs.row_price(answers) };
        let terms = match groups.has_snapshots() {
            false => Terms { least_chance: price, most: speculation.max_draft },
            // The next step computes each accepted token again, into the state. Within a page, it skips no snapshot.
            true => Terms {
                least_chance: price / (1.0 - price).max(0.0),
                most: speculation.max_draft.min(groups.page_tokens() - 1),
            },
        };
        (terms.least_chance < MAX_CHANCE && terms.most > 0).then_some(terms)
    }

    /// The chance that a draft token needs, if the load allows any.
    pub fn least_chance(&self, queue: &Queue) -> Option<f32> {
        self.terms_at(queue.running.len()).map(|terms| terms.least_chance)
    }

    /// Has the next step's drafts made, and says whether that step should wait. A plain step takes `step_time`.
    pub fn holds(
        &mut self,
        overlap: Overlap,
        step_time: Duration,
        queue: &mut Queue,
        tiers: &mut Tiers,
        out: &mut Outbox,
    ) -> bool {
        let deadline = self.deadline.take();
        if overlap == Overlap::Impossible || self.model.as_ref().is_some_and(DraftModel::is_drafting) {
            return true;
        }
        self.terms = None;
        let Some(terms) = self.terms_at(queue.running.len()) else { return false };
        // A step with a prompt in it has no rows to spare.
        if !queue.running.values().any(RunningSequence::has_prompt_left) {
            guess(terms.most, queue);
            self.terms = self.is_promising(terms, queue).then_some(terms);
        }
        if overlap == Overlap::Possible {
            // An MTP layer needs the hidden states of every step.
            let has_answer = || queue.running.values().any(|running| running.sequence.answer().is_some());
            return self.terms.is_some() || self.model.as_ref().is_some_and(DraftModel::is_mtp) && has_answer();
        }
        if let Some(model) = &mut self.model {
            model.start(self.terms, queue, &self.costs, tiers, out);
            if model.is_drafting() {
                return true;
            }
        }
        if self.terms.is_none() || !ask_guides(terms, queue, out) {
            return false;
        }
        // A lone answer holds up nobody.
        let timeout = (step_time / 2).max(MIN_GUIDE_TIMEOUT);
        self.deadline = (queue.running.len() > 1).then(|| deadline.unwrap_or(out.now + timeout));
        let is_overdue = self.deadline.take_if(|deadline| *deadline <= out.now).is_some();
        if is_overdue {
            give_up_on_guides(queue);
        }
        !is_overdue
    }

    /// Whether the drafts so far, or those that a grammar or the model may bring, are worth a step's while.
    fn is_promising(&self, terms: Terms, queue: &Queue) -> bool {
        let decoding = || queue.running.values().filter(|running| running.is_prompt_checked());
        let answers = || decoding().filter_map(|running| running.sequence.answer());
        let gain: f32 = answers().map(|answer| answer.drafts.gain(terms.least_chance)).sum();
        let wants_model = |model: &DraftModel| decoding().any(|it| model.terms_for(it, terms, &self.costs).is_some());
        gain >= MIN_GAIN * queue.running.len() as f32
            || self.config.speculation.ignores_costs && gain > 0.0
            || answers().any(|answer| answer.drafts.stage == Stage::WithGuide)
            || answers().any(|answer| answer.is_guided && answer.drafts.expects_forced(terms.least_chance))
            || self.model.as_ref().is_some_and(wants_model)
    }

    /// Gives each answer as much of its draft as pays, if there are pages for it. No draft preempts anything.
    pub fn choose(&self, queue: &mut Queue, cache: &mut CacheManager, out: &mut Outbox) {
        let Some(Terms { least_chance, .. }) = self.terms else { return };
        let mut room = self.config.chunk_tokens;
        for running in queue.running.values_mut().filter(|running| running.may_draft()) {
            let (backlog, sequence) = (running.backlog(), &running.sequence);
            let answer = sequence.answer().filter(|it| it.drafts.is_at(sequence.tokens.len(), Stage::Ready));
            let mut draft = answer.map_or(Vec::new(), |answer| answer.likely_draft(least_chance));
            room = room.saturating_sub(if backlog > 1 { backlog } else { 0 });
            draft.truncate(room);
            let rows = backlog + draft.len();
            let has_pages = draft.is_empty()
                || running.has_room_for(rows, &cache.tiers.device)
                || running.allocate(rows, &queue.tenants, cache, out);
            if has_pages {
                room -= draft.len();
                running.plan_draft(draft);
            }
        }
    }

    /// A step has been issued, which overwrites the hidden states of the one before.
    pub fn step_issued(&mut self) {
        self.model.iter_mut().for_each(|model| model.last_step.clear());
    }

    /// The last step that was issued has finished, and the ranks have the hidden states of its `rows`.
    pub fn note_rows(&mut self, rows: impl Iterator<Item = StepRows>) {
        if let Some(model) = self.model.as_mut().filter(|model| model.is_mtp()) {
            model.last_step = rows.collect();
        }
    }

    pub fn record(&mut self, step: DecodeStep) {
        self.costs.record(step);
    }

    /// Takes what the draft model has drafted.
    pub fn drafted(&mut self, drafts: &[Vec<Scored>], queue: &mut Queue, now: Tick) {
        let (model, least_chance) = (self.model.as_mut(), self.terms.map_or(0.0, |terms| terms.least_chance));
        model.expect("it was asked").finish(drafts, least_chance, queue, &mut self.costs, now);
    }
}

/// Has the n-gram drafter guess at up to `most` tokens of each answer.
fn guess(most: usize, queue: &mut Queue) {
    for running in queue.running.values_mut().filter(|running| running.is_prompt_checked()) {
        if let Sequence { tokens, prompt_len, goal: Goal::Generate(answer), .. } = &mut running.sequence {
            answer.drafts.guess(tokens, *prompt_len, answer.draft_room().min(most));
        }
    }
}

/// Finishes every draft that needs no grammar, and offers the others to their guides. Says whether any guide is awaited.
fn ask_guides(Terms { least_chance, most }: Terms, queue: &mut Queue, out: &mut Outbox) -> bool {
    let mut awaits_any = false;
    for running in queue.running.values_mut().filter(|running| running.may_draft()) {
        let Goal::Generate(answer) = &mut running.sequence.goal else { continue };
        if matches!(answer.drafts.stage, Stage::Guessed | Stage::Unguided) {
            answer.guide_draft(least_chance, most, out);
        }
        awaits_any |= answer.drafts.stage == Stage::WithGuide;
    }
    awaits_any
}

fn give_up_on_guides(queue: &mut Queue) {
    for running in queue.running.values_mut() {
        if let Goal::Generate(answer) = &mut running.sequence.goal
            && answer.drafts.stage == Stage::WithGuide
        {
            answer.go_without_drafts(UNDRAFTED_TOKENS);
        }
    }
}
