//! Plans steps, and takes their results.

use std::collections::VecDeque;
use std::ops::Range;

use baton_batch::{Batch, NextToken};
use baton_hicache::Lease;
use baton_request::Scored;
use baton_transfer::protocol::RoomId;

use crate::checks::Stage;
use crate::exports::Exports;
use crate::imports::Imports;
use crate::pause::Pause;
use crate::queue::Queue;
use crate::ranks::Purpose;
use crate::sequence::{Goal, Resident, SeqId};
use crate::worker::Worker;
use crate::{Command, CommandId, Config, Tick};

/// One sequence's share of a step. Its lease may outlive the sequence's.
pub(crate) struct Part {
    pub sequence: SeqId,
    lease: Lease,
    /// The pages that the step stamps.
    pages: Range<usize>,
    /// Its picks: prompt scores, then perhaps a draw.
    scores: usize,
    draws: bool,
    /// The index in the answer of its draw, if that is late.
    pub late_draw: Option<usize>,
    /// Whether its results are to be thrown away.
    pub is_void: bool,
    export: Option<RoomId>,
    /// Whether it is an export's last.
    completes: bool,
}

impl Part {
    /// Whether `resident` takes its results. A sequence that has lost its table since is planned afresh.
    pub fn is_of(&self, resident: &Resident) -> bool {
        !self.is_void && self.lease == resident.lease
    }
}

pub(crate) struct Step {
    pub command: CommandId,
    pub parts: Vec<Part>,
    /// Whether the ranks have yet to be sent some of its draws.
    pub has_late_draws: bool,
    /// The layers that peers have been told of.
    announced: u32,
}

#[derive(Default)]
pub(crate) struct Steps {
    /// Oldest first.
    pub in_flight: VecDeque<Step>,
    pub pause: Pause,
    /// When the oldest step stops waiting for masks.
    pub mask_deadline: Option<Tick>,
}

impl Steps {
    /// Issues a step, if one can be issued and has work.
    pub fn plan(&mut self, queue: &mut Queue, imports: &mut Imports, worker: &mut Worker) -> bool {
        let Config { stages, steps_in_flight, chunk_tokens, .. } = worker.config;
        if self.in_flight.len() >= steps_in_flight
            || steps_in_flight == 1 && self.pause.holds(queue, worker)
            || !self.make_room(queue, imports, worker)
        {
            return false;
        }
        // Answers that all went in one step would leave every stage but one idle.
        let decode_budget = queue.running.len().div_ceil(stages.min(steps_in_flight));
        let batch = Batch { chunks: Vec::with_capacity(queue.running.len()), trailer_writes: Vec::new() };
        let parts = Vec::with_capacity(queue.running.len());
        let mut draft = Draft { batch, parts, logits_requests: 0, prompt_budget: chunk_tokens, decode_budget };
        let takes_part = |resident: &Resident| !resident.is_arriving() && !resident.sequence.has_ended();
        for (&id, resident) in queue.running.iter_mut().filter(|(_, resident)| takes_part(resident)) {
            draft.add(id, resident, worker);
        }
        let Draft { batch, parts, prompt_budget, .. } = draft;
        if parts.is_empty() {
            return false;
        }
        let prompt_rows = chunk_tokens - prompt_budget;
        worker.counters.steps += 1;
        worker.counters.mixed_steps += u64::from(prompt_rows > 0 && batch.rows() > prompt_rows);
        worker.counters.computed_tokens += batch.rows() as u64;
        let streams = parts.iter().any(|part| part.export.is_some());
        let command = worker.issue(Command::Step { batch, streams }, Purpose::Step);
        let has_late_draws = parts.iter().any(|part| part.late_draw.is_some());
        self.in_flight.push_back(Step { command, parts, has_late_draws, announced: 0 });
        self.pause.issued(command, prompt_rows > 0, worker.now);
        queue.refresh(worker);
        true
    }

    /// Grows every table for its next tokens, preempting if it must. Fails if pages that are on their way back should
    /// be waited for first.
    fn make_room(&self, queue: &mut Queue, imports: &mut Imports, worker: &mut Worker) -> bool {
        loop {
            let fits = queue.running.values().all(|resident| {
                let rows = resident.ready_rows(worker).min(worker.config.chunk_tokens);
                if rows == 0 || resident.has_room_for(rows, worker) {
                    return true;
                }
                let pages = resident.next_pages(rows);
                worker.grow(&resident.lease, pages.end) && worker.cache.cover(&resident.lease, pages)
            });
            queue.is_short &= !fits;
            if !fits {
                worker.hurry_saves();
            }
            if fits
                || !self.in_flight.is_empty()
                || queue.is_draining(imports, worker)
                || queue.check_to_release(worker)
                || !queue.preempt(imports, worker)
            {
                return fits;
            }
        }
    }

    /// Tells peers of the tiles that the oldest step has finished on every rank.
    pub fn announce(&mut self, exports: &mut Exports, worker: &mut Worker) {
        let Some(step) = self.in_flight.front_mut() else { return };
        let layers = step.announced..worker.ranks.layers_done(step.command).min(worker.config.layers);
        if layers.is_empty() {
            return;
        }
        step.announced = layers.end;
        for part in &step.parts {
            if let Some(room) = part.export {
                exports.ready(room, part.pages.clone(), layers.clone(), worker);
            }
        }
    }

    /// Takes the oldest step's picks, and returns the sequences that have ended.
    pub fn finish(
        &mut self,
        command: CommandId,
        sampled: Vec<Scored>,
        queue: &mut Queue,
        exports: &mut Exports,
        worker: &mut Worker,
    ) -> Vec<SeqId> {
        self.announce(exports, worker);
        let step = self.in_flight.pop_front().filter(|step| step.command == command).expect("steps finish in order");
        self.pause.finished(worker.now);
        assert_eq!(sampled.len(), step.parts.iter().map(|part| part.scores + usize::from(part.draws)).sum::<usize>());
        let (mut sampled, mut ended) = (sampled.into_iter(), Vec::new());
        // The parts are in the same order.
        let mut running = queue.running.iter_mut().peekable();
        for part in step.parts {
            while running.next_if(|&(&id, _)| id < part.sequence).is_some() {}
            let resident = running.next_if(|(id, resident)| **id == part.sequence && part.is_of(resident));
            worker.cache.release(part.lease);
            let Some((_, resident)) = resident else {
                sampled.by_ref().take(part.scores + usize::from(part.draws)).for_each(drop);
                continue;
            };
            resident.finish_stamps(part.pages);
            if part.scores > 0 {
                let scores: Vec<Scored> = sampled.by_ref().take(part.scores).collect();
                match part.export {
                    Some(room) => exports.scores(room, &scores, worker),
                    None => resident.computed.scores.extend(scores),
                }
            }
            if part.draws {
                resident.sequence.drawn(sampled.next().expect("they were counted"));
            }
            if (part.draws || part.completes) && resident.computed.stage == Stage::Prompt {
                resident.computed.stage = Stage::Unchecked;
            }
            if resident.review(part.sequence, worker) {
                ended.push(part.sequence);
            }
        }
        ended
    }
}

/// A step that is being planned.
struct Draft {
    batch: Batch,
    parts: Vec<Part>,
    logits_requests: usize,
    prompt_budget: usize,
    decode_budget: usize,
}

impl Draft {
    fn add(&mut self, id: SeqId, resident: &mut Resident, worker: &mut Worker) {
        let step = worker.counters.steps;
        let mut rows = resident.ready_rows(worker);
        // A single token is a decode token, which no prompt may crowd out.
        let budget = if rows > 1 { &mut self.prompt_budget } else { &mut self.decode_budget };
        rows = rows.min(*budget);
        *budget -= rows;
        if rows > 0 {
            self.batch.chunks.push(resident.take_chunk(rows, step, self.logits_requests, worker));
        }
        let pages = resident.take_stamps(&mut self.batch.trailer_writes, worker);
        if rows == 0 && pages.is_empty() {
            return;
        }
        let logits_requests =
            self.batch.chunks.last().filter(|_| rows > 0).map_or(&[][..], |chunk| &chunk.logits_requests);
        let last = logits_requests.last().map(|pick| &pick.next_token);
        let draws = matches!(last, Some(NextToken::Sampled(_) | NextToken::Deferred(_)));
        self.parts.push(Part {
            sequence: id,
            lease: worker.cache.share(&resident.lease),
            pages,
            scores: logits_requests.len() - usize::from(draws),
            draws,
            late_draw: matches!(last, Some(NextToken::Deferred(_))).then(|| resident.last_draw_index()),
            is_void: false,
            export: if let Goal::Export(room) = resident.sequence.goal { Some(room) } else { None },
            completes: resident.is_planned_export(),
        });
        self.logits_requests += logits_requests.len();
    }
}
