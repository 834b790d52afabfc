//! Plans steps, which are forward passes, and takes their results.

mod batch;
mod costs;
mod deferred;
mod draft_model;
mod pause;
mod speculation;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use baton_batch::WeightsId;
use baton_hicache::TenantId;
use baton_request::Scored;

use self::batch::{BatchBuilder, StepEntry};
use self::costs::DecodeStep;
use self::draft_model::StepRows;
use self::pause::Pause;
use self::speculation::{Overlap, Speculation};
use crate::cache::CacheManager;
use crate::exports::Exports;
use crate::ids::SeqId;
use crate::imports::Imports;
use crate::outbox::Outbox;
use crate::pending::Purpose;
use crate::preemption::Holdings;
use crate::queue::Queue;
use crate::restore::Job;
use crate::running::RunningSequence;
use crate::{Command, CommandId, Config, Tick};

/// A step that has been issued.
struct Step {
    command: CommandId,
    /// One for each of its sequences, in the order of their ids.
    entries: Vec<StepEntry>,
    /// Whether the ranks have yet to be sent some of its sampling parameters.
    has_deferred: bool,
    /// The layers that peers have been told of.
    announced: u32,
    has_drafts: bool,
    has_prompt: bool,
    /// When it was issued or, if that is later, when the step before it finished.
    started: Tick,
}

pub(crate) struct Steps {
    config: Arc<Config>,
    /// Oldest first.
    in_flight: VecDeque<Step>,
    pause: Pause,
    speculation: Speculation,
    /// When the oldest step stops waiting for grammar masks.
    mask_deadline: Option<Tick>,
    /// The weights of the last step.
    weights: WeightsId,
}

impl Steps {
    pub fn new(config: &Arc<Config>) -> Self {
        Self {
            config: Arc::clone(config),
            in_flight: VecDeque::new(),
            pause: Pause::default(),
            speculation: Speculation::new(config),
            mask_deadline: None,
            weights: WeightsId::default(),
        }
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.len()
    }

    /// Forgets what the next step was waiting for, because it will not be planned for a while.
    pub fn stop_waiting(&mut self) {
        (self.pause.deadline, self.speculation.deadline) = (None, None);
    }

    /// When a step stops waiting for a tier, a draft or a mask.
    pub fn deadlines(&self) -> impl Iterator<Item = Tick> {
        [self.pause.deadline, self.speculation.deadline, self.mask_deadline].into_iter().flatten()
    }

    /// The chance that a draft token needs, if the load allows any.
    pub fn least_chance(&self, queue: &Queue) -> Option<f32> {
        self.speculation.least_chance(queue)
    }

    /// Takes what the draft model has drafted.
    pub fn drafted(&mut self, drafts: &[Vec<Scored>], queue: &mut Queue, now: Tick) {
        self.speculation.drafted(drafts, queue, now);
    }

    fn overlap(&self) -> Overlap {
        match self.in_flight.back() {
            Some(step) if self.config.stages == 1 && step.has_drafts => Overlap::Impossible,
            Some(_) if self.config.stages == 1 => Overlap::Possible,
            _ => Overlap::None,
        }
    }

    /// Issues a step, if one can be issued and has work.
    pub fn plan(
        &mut self,
        queue: &mut Queue,
        imports: &mut Imports,
        cache: &mut CacheManager,
        out: &mut Outbox,
    ) -> bool {
        let Config { stages, steps_in_flight, chunk_tokens, pauses_for_tiers, .. } = *self.config;
        // A pipeline's first stage cannot know what its last has sampled.
        let previous = out.counters.steps.checked_sub(1).filter(|_| stages == 1);
        if self.in_flight.len() >= steps_in_flight
            || steps_in_flight == 1 && pauses_for_tiers && self.pause.holds(queue, &out.pending, out.now)
        {
            self.speculation.deadline = None;
            return false;
        }
        let overlap = self.overlap();
        if self.speculation.holds(overlap, self.pause.step_time, queue, &mut cache.tiers, out) {
            return false;
        }
        let Some(states) = self.make_room(previous, queue, imports, cache, out) else { return false };
        if overlap == Overlap::None {
            self.speculation.choose(queue, cache, out);
            // A draft's page may have started a write-back, which holds snapshots until it ends.
            if !cache.tiers.device.has_room_for_states(states) {
                return false;
            }
        }
        // Answers that all went in one step would leave every stage but one idle.
        let decode_budget = queue.running.len().div_ceil(stages.min(steps_in_flight));
        let Some(weights) = self.next_weights(queue, previous) else { return false };
        let ready_rows =
            |it: &RunningSequence| if it.sequence.variant.epoch.id == weights { it.ready_rows(previous) } else { 0 };
        let mut builder = BatchBuilder::new(
            (out.counters.steps, weights),
            queue.running.len(),
            (chunk_tokens, decode_budget),
            states,
        );
        let (mut allowances, mut unlimited) = (prompt_allowances(queue, ready_rows, out.now), usize::MAX);
        for running in queue.running.values_mut().filter(|it| !it.is_loading() && !it.sequence.has_ended()) {
            let (rows, tenant) = (ready_rows(running), running.sequence.owner.tenant);
            let allowance = allowances.get_mut(&tenant).unwrap_or(&mut unlimited);
            queue.tenants.charge(tenant, builder.add(running, rows, allowance, &mut cache.tiers.device));
        }
        let BatchBuilder { batch, entries, prompt_rows, .. } = builder;
        if entries.is_empty() {
            return false;
        }
        let draft_rows: usize = entries.iter().map(|entry| entry.draft.len()).sum();
        self.weights = weights;
        out.counters.steps += 1;
        out.counters.mixed_steps += u64::from(prompt_rows > 0 && batch.rows() > prompt_rows);
        out.counters.computed_tokens += (batch.rows() - draft_rows) as u64;
        out.counters.draft_tokens += draft_rows as u64;
        let streams = entries.iter().any(|entry| entry.export.is_some());
        let command = cache.tiers.issue(Command::Step { batch, streams }, Purpose::Step, out);
        let has_deferred = entries.iter().any(|entry| entry.deferred.is_some());
        let (has_drafts, has_prompt, started) = (draft_rows > 0, prompt_rows > 0, out.now);
        self.in_flight.push_back(Step {
            command,
            entries,
            has_deferred,
            announced: 0,
            has_drafts,
            has_prompt,
            started,
        });
        self.pause.issued(command, has_prompt, out.now);
        self.speculation.step_issued();
        true
    }

    /// The weights of the next step, unless nothing runs. While sequences have several, those that have work take turns.
    fn next_weights(&self, queue: &Queue, previous: Option<u64>) -> Option<WeightsId> {
        let weights_of = |running: &RunningSequence| running.sequence.variant.epoch.id;
        let first = weights_of(queue.running.values().next()?);
        if queue.running.values().all(|running| weights_of(running) == first) {
            return Some(first);
        }
        let ready = queue.running.values().filter(|it| it.ready_rows(previous) > 0 && !it.sequence.has_ended());
        ready.map(weights_of).min_by_key(|&weights| (weights <= self.weights, weights)).or(Some(first))
    }

    /// Grows every table for its next tokens, preempting if it must. Fails if pages that are on their way back should
    /// be waited for first. Returns the most new recurrent states that the step needs, for which there is room too.
    fn make_room(
        &self,
        previous: Option<u64>,
        queue: &mut Queue,
        imports: &mut Imports,
        cache: &mut CacheManager,
        out: &mut Outbox,
    ) -> Option<usize> {
        let (chunk_tokens, has_snapshots) = (self.config.chunk_tokens, self.config.groups.has_snapshots());
        loop {
            queue.count_unsealed(None, &mut cache.tiers.device);
            let mut states = 0;
            let fits = queue.running.values().all(|running| {
                let rows = running.ready_rows(previous).min(chunk_tokens);
                let fits = rows == 0
                    || running.has_room_for(rows, &cache.tiers.device)
                    || running.allocate(rows, &queue.tenants, cache, out);
                if has_snapshots && fits && rows > 0 {
                    states += usize::from(cache.tiers.device.may_need_state(&running.lease, running.next_pages(rows)));
                }
                fits
            });
            if fits && cache.tiers.device.has_room_for_states(states) {
                queue.is_short_of_pages = false;
                return Some(states);
            }
            cache.hurry_saves(out);
            if !self.in_flight.is_empty()
                || are_pages_returning(queue, imports, out)
                || self.config.groups.has_independent() && check_early(queue, cache, out)
            {
                return None;
            }
            let victim = Holdings::new(queue, &cache.tiers.device, &self.config).heaviest_answer()?;
            queue.preempt(victim, imports, cache, out);
            queue.is_short_of_pages = true;
        }
    }

    /// Tells peers of the tiles that the oldest step has finished on every rank.
    pub fn announce(&mut self, exports: &mut Exports, out: &mut Outbox) {
        let Some(step) = self.in_flight.front_mut() else { return };
        let layers = step.announced..out.pending.layers_done(step.command).min(self.config.layers);
        if layers.is_empty() {
            return;
        }
        step.announced = layers.end;
        for entry in &step.entries {
            if let Some(room) = entry.export {
                exports.ready(room, entry.pages.clone(), layers.clone(), out);
            }
        }
    }

    /// Takes the oldest step's tokens, and returns the sequences that have ended.
    pub fn finish(
        &mut self,
        command: CommandId,
        tokens: Vec<Scored>,
        queue: &mut Queue,
        exports: &mut Exports,
        cache: &mut CacheManager,
        out: &mut Outbox,
    ) -> Vec<SeqId> {
        self.announce(exports, out);
        let step = self.in_flight.pop_front().filter(|step| step.command == command).expect("steps finish in order");
        self.pause.finished(out.now);
        assert_eq!(tokens.len(), step.entries.iter().map(StepEntry::logits_requests).sum::<usize>());
        self.in_flight.front_mut().into_iter().for_each(|next| next.started = out.now);
        if self.in_flight.is_empty() {
            self.speculation.note_rows(rows_of(&step.entries));
        }
        let seconds = out.now.saturating_sub(step.started).as_secs_f32();
        let mut decode = DecodeStep { answers: 0, extra_rows: 0, tokens: 0, seconds };
        let (mut tokens, mut ended) = (tokens.into_iter(), Vec::new());
        // The entries are in the same order.
        let mut all_running = queue.running.iter_mut().peekable();
        for entry in step.entries {
            while all_running.next_if(|&(&id, _)| id < entry.sequence).is_some() {}
            let running = all_running.next_if(|(id, running)| **id == entry.sequence && entry.is_of(running));
            let logits_requests = entry.logits_requests();
            decode.answers += usize::from(!entry.positions.is_empty());
            decode.extra_rows += entry.positions.len().saturating_sub(1);
            cache.tiers.device.release(entry.lease);
            let Some((_, running)) = running else {
                tokens.by_ref().take(logits_requests).for_each(drop);
                continue;
            };
            running.step_finished(entry.pages, entry.samples || entry.completes_export, &mut cache.tiers.device);
            if entry.scores > 0 {
                let scores: Vec<Scored> = tokens.by_ref().take(entry.scores).collect();
                match entry.export {
                    Some(room) => exports.scores(room, &scores, out),
                    None => running.hold_scores(scores),
                }
            }
            if entry.samples {
                let mut sampled = tokens.by_ref().take(1 + entry.draft.len());
                decode.tokens += running.verify(&entry.draft, &mut sampled, self.config.groups.has_snapshots(), out);
                sampled.for_each(drop);
            }
            if running.send_and_check(cache, out) {
                ended.push(entry.sequence);
            }
        }
        if !step.has_prompt && decode.answers > 0 {
            self.speculation.record(decode);
        }
        ended
    }
}

/// How many of the next step's prompt tokens each tenant gets. It is empty if there is only one.
fn prompt_allowances(
    queue: &mut Queue,
    ready_rows: impl Fn(&RunningSequence) -> usize,
    now: Tick,
) -> BTreeMap<TenantId, usize> {
    let mut allowances = BTreeMap::new();
    if queue.tenants.are_several() {
        for running in queue.running.values() {
            let rows = ready_rows(running);
            if rows > 1 || !running.is_prompt_checked() {
                *allowances.entry(running.sequence.owner.tenant).or_default() += rows;
            }
        }
        queue.tenants.divide(&mut allowances, now);
    }
    allowances
}

/// Where each sequence's chunk is among a step's rows.
fn rows_of(entries: &[StepEntry]) -> impl Iterator<Item = StepRows> {
    entries.iter().scan(0, |row, entry| {
        let first_row = std::mem::replace(row, *row + entry.positions.len());
        Some(StepRows { sequence: entry.sequence, first_row, positions: entry.positions.clone() })
    })
}

/// Whether pages will come back without anything more being preempted.
fn are_pages_returning(queue: &Queue, imports: &Imports, out: &Outbox) -> bool {
    out.pending.is_draining(|purpose, command| match purpose {
        Purpose::Read(room) => imports.contains(room),
        Purpose::Restore(id) => queue.awaits(id, &[Job::Copy(command), Job::Store(command)]),
        _ => false,
    })
}

/// Starts every sequence's next check ahead of its time, because a check that passes releases pages of independent groups.
/// Says whether any check is in flight.
fn check_early(queue: &mut Queue, cache: &mut CacheManager, out: &mut Outbox) -> bool {
    queue.running.values_mut().fold(false, |any, running| running.check_unsealed(cache, out) | any)
}
