//! A simulated worker. Like a real one, it runs every answer and a chunk of prompts in each step, and holds a slot and
//! pages for a request from before its hand-off until its end.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, VecDeque};

use baton_server::{PageCounts, Role, StepTotals, WorkerStatus};

use super::load::Machine;

/// A request's index among the arrivals.
pub type RequestId = usize;

/// An answer that takes part in steps.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stream {
    /// The number of the step that gives its last token.
    pub last_step: usize,
    pub id: RequestId,
    /// Its context after that step.
    pub all_tokens: usize,
}

/// A prompt in the queue of the worker that computes it.
pub struct Prompt {
    pub id: RequestId,
    pub tokens_left: usize,
    pub has_begun: bool,
}

/// What the step in progress will have done when it ends.
#[derive(Default)]
pub struct Step {
    pub seconds: f64,
    prompt_tokens: usize,
    has_answers: bool,
    /// The requests whose prompts it completes.
    pub computed: Vec<RequestId>,
    /// The requests that get their first token on this worker.
    pub started: Vec<RequestId>,
}

#[derive(Default)]
pub struct Worker {
    pub role: Role,
    /// The requests that wait for a slot, each with its prompt's length.
    pub waiting: VecDeque<(RequestId, usize)>,
    pub running: usize,
    pub held_tokens: usize,
    /// The running requests whose prompts are on a prefill worker.
    pub imports: usize,
    pub prompts: VecDeque<Prompt>,
    pub step: Option<Step>,
    streams: BinaryHeap<Reverse<Stream>>,
    /// The streams that have joined since the last step began.
    joined: Vec<RequestId>,
    context_tokens: usize,
    /// The number of steps that have begun.
    steps: usize,
    totals: StepTotals,
}

impl Worker {
    pub fn new(role: Role) -> Self {
        Self { role, ..Self::default() }
    }

    pub fn has_room(&self, tokens: usize, machine: &Machine) -> bool {
        self.running < machine.max_running && self.held_tokens + tokens <= machine.pool_tokens
    }

    /// Adds an answer to the next step.
    pub fn join(&mut self, id: RequestId, context_tokens: usize, tokens_left: usize) {
        let all_tokens = context_tokens + tokens_left;
        self.streams.push(Reverse(Stream { last_step: self.steps + tokens_left, id, all_tokens }));
        self.joined.push(id);
        self.context_tokens += context_tokens;
    }

    /// Begins a step, and returns its length. There is none if one is in progress, or if there is nothing to do.
    pub fn begin_step(&mut self, machine: &Machine) -> Option<f64> {
        if self.step.is_some() || self.streams.is_empty() && self.prompts.is_empty() {
            return None;
        }
        let (started, has_answers) = (std::mem::take(&mut self.joined), !self.streams.is_empty());
        let mut step = Step { started, has_answers, ..Step::default() };
        while let Some(prompt) = self.prompts.front_mut().filter(|_| step.prompt_tokens < machine.chunk_tokens) {
            let tokens = prompt.tokens_left.min(machine.chunk_tokens - step.prompt_tokens);
            (prompt.tokens_left, prompt.has_begun) = (prompt.tokens_left - tokens, true);
            step.prompt_tokens += tokens;
            step.computed.extend(self.prompts.pop_front_if(|prompt| prompt.tokens_left == 0).map(|prompt| prompt.id));
        }
        step.seconds = machine.step_seconds(step.prompt_tokens, self.streams.len(), self.context_tokens);
        self.steps += 1;
        self.context_tokens += self.streams.len();
        Some(self.step.insert(step).seconds)
    }

    pub fn end_step(&mut self) -> Step {
        let (step, totals) = (self.step.take().expect("a step is in progress"), &mut self.totals);
        if step.prompt_tokens > 0 {
            totals.mixed_steps += u64::from(step.has_answers);
            totals.prompt_tokens += step.prompt_tokens as u64;
            totals.prompt_seconds += step.seconds;
        } else {
            if totals.decode_steps == 0 || step.seconds < totals.shortest_step_seconds {
                totals.shortest_step_seconds = step.seconds;
            }
            totals.decode_steps += 1;
            totals.decode_seconds += step.seconds;
        }
        step
    }

    /// Takes out a stream that has all its tokens, or with `any` the one that is nearest to that. It comes with the
    /// number of tokens that it still lacks.
    pub fn take_stream(&mut self, any: bool) -> Option<(RequestId, usize)> {
        let &Reverse(Stream { last_step, id, all_tokens }) = self.streams.peek()?;
        let tokens_left = last_step - self.steps;
        (any || tokens_left == 0).then(|| {
            self.streams.pop();
            self.joined.retain(|&other| other != id);
            self.context_tokens -= all_tokens - tokens_left;
            (id, tokens_left)
        })
    }

    pub fn status(&self, machine: &Machine) -> WorkerStatus {
        let unbegun = self.prompts.iter().filter(|prompt| !prompt.has_begun).map(|prompt| prompt.tokens_left);
        let queue = Vec::from_iter(self.waiting.iter().map(|&(_, tokens)| tokens).chain(unbegun));
        WorkerStatus {
            role: self.role,
            requests: self.running + self.waiting.len(),
            running: self.running,
            max_running: machine.max_running,
            waiting: queue.len(),
            waiting_tokens: queue.iter().sum(),
            rooms: self.imports,
            pages: PageCounts { total: machine.pool_tokens, held: self.held_tokens, ..PageCounts::default() },
            steps: self.totals,
            ..WorkerStatus::default()
        }
    }
}
