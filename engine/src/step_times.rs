//! Adds up how long this process's forward passes take, keeping prompts and answers apart.

use std::sync::{LazyLock, Mutex, MutexGuard};
use std::time::Instant;

use baton_batch::Batch;

static RECORD: LazyLock<Mutex<Record>> = LazyLock::new(Mutex::default);

#[derive(Default)]
struct Record {
    times: StepTimes,
    last_end: Option<Instant>,
    /// When the step in progress began, if it has tokens of prompts.
    prompt_step_began: Option<Instant>,
}

fn record() -> MutexGuard<'static, Record> {
    RECORD.lock().expect("nothing panics under this lock")
}

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct StepTimes {
    /// Steps that had only tokens of answers.
    pub decode_steps: u64,
    /// The time of those steps.
    pub decode_seconds: f64,
    /// The time of the shortest of them.
    pub shortest_step_seconds: f64,
    /// Steps that had tokens of both prompts and answers.
    pub mixed_steps: u64,
    /// Tokens of prompts in all steps.
    pub prompt_tokens: u64,
    /// The time of the steps that had any.
    pub prompt_seconds: f64,
    /// How long the step in progress has run, if it has any.
    pub unfinished_prompt_seconds: f64,
}

/// Times one step.
pub(crate) struct StepTimer {
    began: Instant,
    prompt_tokens: usize,
    has_answers: bool,
}

impl StepTimer {
    pub fn start(batch: &Batch) -> Self {
        let prompt_tokens = batch.chunks.iter().filter(|chunk| !chunk.is_decode()).map(|chunk| chunk.rows()).sum();
        let began = Instant::now();
        record().prompt_step_began = (prompt_tokens > 0).then_some(began);
        Self { began, prompt_tokens, has_answers: batch.rows() > prompt_tokens }
    }

    pub fn stop(self) {
        let (Record { times, last_end, prompt_step_began }, now) = (&mut *record(), Instant::now());
        *prompt_step_began = None;
        // A GPU is given a step while the one before it still runs.
        let seconds = (now - last_end.replace(now).map_or(self.began, |end| end.max(self.began))).as_secs_f64();
        if self.prompt_tokens > 0 {
            times.mixed_steps += u64::from(self.has_answers);
            times.prompt_tokens += self.prompt_tokens as u64;
            times.prompt_seconds += seconds;
        } else if self.has_answers {
            if times.decode_steps == 0 || seconds < times.shortest_step_seconds {
                times.shortest_step_seconds = seconds;
            }
            times.decode_steps += 1;
            times.decode_seconds += seconds;
        }
    }
}

/// The times of the steps of this process's rank.
pub fn step_times() -> StepTimes {
    let record = record();
    let unfinished_prompt_seconds = record.prompt_step_began.map_or(0.0, |began| began.elapsed().as_secs_f64());
    StepTimes { unfinished_prompt_seconds, ..record.times }
}
