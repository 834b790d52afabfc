//! A back end with full sequences, on which steps of one kind of operation are timed.

use std::ops::Range;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use baton_batch::{Batch, Chunk, Input, LogitsRequest, NextToken, SamplingParams};
use baton_hicache::{PageId, PerGroup};
use baton_kernels::{Backend, BackendError};
use baton_program::{Op, Program};
use rand::SeedableRng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

use super::cases::{Case, Kernel, Workload};

const ROUNDS: usize = 5;

pub struct Rig<'a> {
    backend: Box<dyn Backend>,
    /// A Llama program: the embedding, the layers, the last norm, and sampling.
    program: &'a Program,
    workload: Workload,
    /// The pages of each sequence in turn, scattered as in a pool that has been in use.
    pages: Vec<PageId>,
}

impl<'a> Rig<'a> {
    pub fn new(mut backend: Box<dyn Backend>, program: &'a Program, workload: Workload) -> Result<Self, BackendError> {
        let Workload { batch, chunk, context, layers, .. } = workload;
        let mut pages: Vec<_> = (1..=(batch * context / workload.capacity().page_tokens) as u32).map(PageId).collect();
        pages.shuffle(&mut SmallRng::seed_from_u64(1));
        backend.allocate_kv(&[pages.len() + 1])?;
        let mut rig = Self { backend, program, workload, pages };
        // Every layer stores the first layer's K and V.
        let stores: Vec<_> = (0..layers).flat_map(|layer| rig.ops_of(Kernel::RopeAndStore, layer)).collect();
        rig.backend.select_ops(&Vec::from_iter((0..stores[0]).chain(stores)));
        for (sequence, start) in (0..batch).flat_map(|at| (0..context).step_by(chunk).map(move |start| (at, start))) {
            let chunks = vec![rig.chunk(sequence * context, start..start + chunk, None)];
            run_steps(
                &mut *rig.backend,
                &Batch { chunks, trailer_writes: Vec::new(), weights: Default::default() },
                1,
            )?;
        }
        Ok(rig)
    }

    /// The seconds that one call takes, in the median round.
    pub fn time(&mut self, Case { kernel, sequences, tokens, context }: Case) -> Result<f64, BackendError> {
        let temperature = match kernel {
            Kernel::Greedy => Some(0.0),
            Kernel::TopP => Some(1.0),
            _ => None,
        };
        let chunks =
            (0..sequences).map(|at| self.chunk(at * context, context - tokens..context, temperature)).collect();
        let (batch, workload) =
            (Batch { chunks, trailer_writes: Vec::new(), weights: Default::default() }, self.workload);
        // Sampling ends its pass, and a long call needs few repeats.
        let calls = match temperature {
            Some(_) => 1,
            None if sequences * tokens > workload.chunk || (kernel == Kernel::Layer && tokens > 1) => workload.layers,
            None => workload.calls,
        };

        // Speed depends on the values in the buffers, so they get a real layer's.
        self.backend.select_ops(&Vec::from_iter([0].into_iter().chain(self.ops_of(Kernel::Layer, 0))));
        run_steps(&mut *self.backend, &batch, 1)?;
        let ops: Vec<_> = (0..calls).flat_map(|call| self.ops_of(kernel, call % workload.layers)).collect();
        self.backend.select_ops(&ops);
        Ok(median_seconds(&mut *self.backend, &batch, workload.round)? / calls as f64)
    }

    /// The indices of the operations that make one call of `kernel` in `layer`.
    fn ops_of(&self, kernel: Kernel, layer: usize) -> Vec<usize> {
        let (ops, last) = (&self.program.ops, self.program.ops.len() - 1);
        let in_layers: Vec<_> = (1..last - 1).filter(|&index| !matches!(ops[index], Op::KeepLogitsRows(_))).collect();
        let own = in_layers.chunks(in_layers.len() / self.workload.layers).nth(layer).expect("the layer exists");
        let only = |is_wanted: fn(&Op) -> bool| own.iter().copied().filter(move |&index| is_wanted(&ops[index]));
        match kernel {
            Kernel::Matmuls => only(|op| matches!(op, Op::Linear { .. })).collect(),
            Kernel::GatedMlp => only(|op| matches!(op, Op::GatedLinear { .. })).collect(),
            Kernel::Norm => only(|op| matches!(op, Op::AddNorm { delta: Some(_), .. })).take(1).collect(),
            Kernel::RopeAndStore => only(|op| matches!(op, Op::RopeStore { .. })).collect(),
            Kernel::Attention => only(|op| matches!(op, Op::Attend { .. })).collect(),
            Kernel::Greedy | Kernel::TopP => vec![last],
            Kernel::Layer => own.to_vec(),
        }
    }

    /// A chunk of the sequence that starts `first` tokens into the pool. With a temperature, its first row is sampled.
    fn chunk(&self, first: usize, positions: Range<usize>, temperature: Option<f32>) -> Chunk {
        let (vocab, page_tokens) = (self.workload.vocab, self.workload.capacity().page_tokens);
        let table = &self.pages[first / page_tokens..][..positions.end.div_ceil(page_tokens)];
        let request = |temperature| {
            let params = SamplingParams { temperature, top_p: 0.9, seed: 1, ..SamplingParams::GREEDY };
            LogitsRequest { row: 0, next_token: NextToken::Sampled(params), logprobs: None, token_ids: None }
        };
        Chunk {
            start: positions.start as u32,
            input: Input::Known(positions.map(|at| ((first + at) * 7919 % vocab) as u32).collect()),
            pages: PerGroup::from_iter([table.to_vec()]).into(),
            logits_requests: temperature.map(request).into_iter().collect(),
            adapter: None,
        }
    }
}

/// The seconds that a step of `batch` takes, in the median of some rounds that each last at least `round`.
pub fn median_seconds(backend: &mut dyn Backend, batch: &Batch, round: Duration) -> Result<f64, BackendError> {
    // The first step loads code and captures graphs.
    run_steps(backend, batch, 1)?;
    let steps = (round.as_secs_f64() / run_steps(backend, batch, 1)?) as usize + 1;
    let mut rounds = (0..ROUNDS).map(|_| run_steps(backend, batch, steps)).collect::<Result<Vec<_>, _>>()?;
    rounds.sort_by(f64::total_cmp);
    Ok(rounds[ROUNDS / 2] / steps as f64)
}

/// Issues `steps` steps as a worker does, each without waiting for the last, and gives the seconds until all have ended.
pub fn run_steps(backend: &mut dyn Backend, batch: &Batch, steps: usize) -> Result<f64, BackendError> {
    let ((sender, results), start) = (mpsc::channel(), Instant::now());
    for sender in std::iter::repeat_n(sender, steps) {
        backend.step(batch, Box::new(|_| ()), Box::new(move |result| drop(sender.send(result))));
    }
    results.iter().take(steps).try_for_each(|result| result.map(drop))?;
    Ok(start.elapsed().as_secs_f64())
}
