//! A back end with random weights and full sequences, on which steps of one kernel are timed.

use std::ops::Range;
use std::sync::mpsc;
use std::time::Instant;

use baton_batch::{Batch, Chunk, Input, LogitsRequest, NextToken, SamplingParams};
use baton_hicache::{Layout, PageId, PerGroup};
use baton_kernels::{Backend, BackendError, Dtype, Forward, GatedId, Group, MatrixId, Projection, Tensor, VectorId};
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};

use super::cases::{Case, Kernel, Workload};

const PAGE_TOKENS: usize = 16;
const ROUNDS: usize = 5;
/// Weights repeat after this many. It is a prime, so that no two rows of a matrix are alike.
const RANDOM_VALUES: usize = 131_071;

type Model<'a> = &'a dyn Fn(&mut dyn Forward);

struct Layer {
    qkv: MatrixId,
    output: MatrixId,
    gated: GatedId,
    down: MatrixId,
}

struct Weights {
    table: MatrixId,
    norm: VectorId,
    layers: Vec<Layer>,
}

pub struct Rig {
    backend: Box<dyn Backend>,
    workload: Workload,
    weights: Weights,
    /// Each sequence's in turn, scattered as in a pool that has been in use.
    pages: Vec<PageId>,
}

impl Rig {
    pub fn new(mut backend: Box<dyn Backend>, workload: Workload) -> Result<Self, BackendError> {
        let Workload { kv_heads, head_dim, batch, chunk, context, .. } = workload;
        let mut rng = SmallRng::seed_from_u64(1);
        let weights = Weights::load(&mut *backend, &workload, &mut rng)?;
        let mut pages: Vec<_> = (1..=(batch * context / PAGE_TOKENS) as u32).map(PageId).collect();
        pages.shuffle(&mut rng);
        let layers = 0..workload.layers as u32;
        backend.allocate_kv(&[Group {
            layout: Layout {
                page_tokens: PAGE_TOKENS,
                head_dim,
                layers: layers.clone().collect(),
                heads: 0..kv_heads as u32,
            },
            pages: pages.len() + 1,
            window: None,
            rope_frequencies: (0..head_dim / 2).map(|pair| 1e5f32.powf(-2.0 * pair as f32 / head_dim as f32)).collect(),
        }])?;
        let mut rig = Self { backend, workload, weights, pages };
        for (sequence, start) in (0..batch).flat_map(|at| (0..context).step_by(chunk).map(move |start| (at, start))) {
            let batch = Batch {
                chunks: vec![rig.chunk(sequence * context, start..start + chunk, None)],
                trailer_writes: Vec::new(),
            };
            run(&mut *rig.backend, &batch, 1, &|pass| {
                rig.weights.start(pass);
                layers.clone().for_each(|layer| pass.rope_and_store(layer));
            })?;
        }
        Ok(rig)
    }

    pub fn describe(&self) -> String {
        self.backend.describe()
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
        let batch = Batch { chunks, trailer_writes: Vec::new() };
        let Self { backend, weights, workload, .. } = self;
        // A pick ends its pass, and a long call needs few repeats.
        let calls = match temperature {
            Some(_) => 1,
            None if sequences * tokens > workload.chunk || (kernel == Kernel::Layer && tokens > 1) => workload.layers,
            None => workload.calls,
        };
        let model: Model<'_> = &|pass| (0..calls).for_each(|call| weights.call(pass, kernel, call % workload.layers));

        run(&mut **backend, &batch, 1, &|pass| weights.fill_buffers(pass))?;
        let mut time = |steps| run(&mut **backend, &batch, steps, model);
        // The first step loads code and captures graphs.
        time(1)?;
        let steps = (workload.round.as_secs_f64() / time(1)?) as usize + 1;
        let mut rounds = (0..ROUNDS).map(|_| time(steps)).collect::<Result<Vec<_>, _>>()?;
        rounds.sort_by(f64::total_cmp);
        Ok(rounds[ROUNDS / 2] / (steps * calls) as f64)
    }

    /// Of the sequence that starts `first` tokens into the pool. With a temperature, its first row is sampled.
    fn chunk(&self, first: usize, positions: Range<usize>, temperature: Option<f32>) -> Chunk {
        let vocab = self.workload.vocab;
        let table = &self.pages[first / PAGE_TOKENS..][..positions.end.div_ceil(PAGE_TOKENS)];
        let pick = |temperature| {
            let draw = SamplingParams {
                temperature,
                top_k: 0,
                top_p: 0.9,
                min_p: 0.0,
                seed: 1,
                sample: 0,
                adjustments: Vec::new(),
                allowed: None,
            };
            LogitsRequest { row: 0, next_token: NextToken::Sampled(draw), logprobs: None }
        };
        Chunk {
            start: positions.start as u32,
            input: Input::Known(positions.map(|at| ((first + at) * 7919 % vocab) as u32).collect()),
            pages: PerGroup::from_iter([table.to_vec()]).into(),
            logits_requests: temperature.map(pick).into_iter().collect(),
        }
    }
}

/// Issues `steps` steps as a worker does, each without waiting for the last, and gives the seconds until all have ended.
fn run(backend: &mut dyn Backend, batch: &Batch, steps: usize, model: Model<'_>) -> Result<f64, BackendError> {
    let ((sender, results), start) = (mpsc::channel(), Instant::now());
    for sender in std::iter::repeat_n(sender, steps) {
        backend.step(batch, model, Box::new(|_| ()), Box::new(move |result| drop(sender.send(result))));
    }
    results.iter().take(steps).try_for_each(|result| result.map(drop))?;
    Ok(start.elapsed().as_secs_f64())
}

impl Weights {
    fn load(backend: &mut dyn Backend, workload: &Workload, rng: &mut SmallRng) -> Result<Self, BackendError> {
        let &Workload { hidden, intermediate, heads, head_dim, vocab, .. } = workload;
        // A product then keeps the size of its inputs.
        let bound = (3.0 / hidden as f32).sqrt();
        let bf16 = |value: f32| ((value.to_bits() >> 16) as u16).to_le_bytes();
        let random: Vec<_> = (0..RANDOM_VALUES).flat_map(|_| bf16(rng.random_range(-bound..bound))).collect();
        let most_rows = vocab.max(intermediate).max(workload.qkv_width());
        let bytes = random.repeat((most_rows * hidden).div_ceil(RANDOM_VALUES));
        let tensor = |rows, columns| Tensor { dtype: Dtype::Bf16, rows, columns, bytes: &bytes[..2 * rows * columns] };
        let table = backend.load_matrix(&[tensor(vocab, hidden)])?;
        let norm = backend.load_vector(Tensor { bytes: &bf16(1.0).repeat(hidden), ..tensor(1, hidden) })?;
        let layer = |_| {
            Ok(Layer {
                qkv: backend.load_matrix(&[tensor(workload.qkv_width(), hidden)])?,
                output: backend.load_matrix(&[tensor(hidden, heads * head_dim)])?,
                gated: backend.load_gated(tensor(intermediate, hidden), tensor(intermediate, hidden))?,
                down: backend.load_matrix(&[tensor(hidden, intermediate)])?,
            })
        };
        Ok(Self { table, norm, layers: (0..workload.layers).map(layer).collect::<Result<_, BackendError>>()? })
    }

    fn start(&self, pass: &mut dyn Forward) {
        pass.embed(self.table);
        pass.norm(self.norm);
        pass.linear(Projection::Qkv, self.layers[0].qkv);
    }

    /// Leaves a real layer's values in every buffer, as speed depends on them.
    fn fill_buffers(&self, pass: &mut dyn Forward) {
        self.start(pass);
        for kernel in [Kernel::Attention, Kernel::GatedMlp, Kernel::Matmuls] {
            self.call(pass, kernel, 0);
        }
    }

    fn call(&self, pass: &mut dyn Forward, kernel: Kernel, number: usize) {
        let layer = &self.layers[number];
        match kernel {
            Kernel::Matmuls => {
                pass.linear(Projection::Qkv, layer.qkv);
                pass.linear(Projection::AttentionOutput, layer.output);
                pass.linear(Projection::Down, layer.down);
            }
            Kernel::GatedMlp => pass.gated_linear(layer.gated),
            Kernel::Norm => pass.add_and_norm(self.norm),
            Kernel::RopeAndStore => pass.rope_and_store(number as u32),
            Kernel::Attention => pass.attend(number as u32),
            Kernel::Greedy | Kernel::TopP => pass.pick(self.table),
            Kernel::Layer => {
                pass.add_and_norm(self.norm);
                pass.linear(Projection::Qkv, layer.qkv);
                pass.rope_and_store(number as u32);
                pass.attend(number as u32);
                pass.linear(Projection::AttentionOutput, layer.output);
                pass.add_and_norm(self.norm);
                pass.gated_linear(layer.gated);
                pass.linear(Projection::Down, layer.down);
            }
        }
    }
}
