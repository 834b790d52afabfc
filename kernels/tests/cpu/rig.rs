//! A [`Model`] loaded into a back end whose arenas start full of NaN.

use std::io::Write;
use std::ops::Range;
use std::sync::{Arc, Once, mpsc};

use baton_batch::{Batch, Chunk, Input, LogitsRequest};
use baton_hicache::{KvMemory, Layout, PageId, PerGroup, Span};
use baton_kernels::cpu::{Cpu, CpuOptions, Isa};
use baton_kernels::{Backend, BackendError, Forward, Group, Projection, Shape, Shard, Split, Tensor};
use baton_request::Scored;

use crate::model::{Layer, Model, Weights};

/// How many sequences a rig has pages for.
pub const SEQUENCES: usize = 4;
const GROUPS: usize = 2;
const CONTEXT: usize = 640;

/// The paths to test. It names the others, past the test harness's capture.
#[allow(clippy::explicit_write, reason = "the harness hides what `eprintln` says in a test that passes")]
pub fn paths() -> Vec<Isa> {
    static SAID: Once = Once::new();
    let available = Isa::available();
    SAID.call_once(|| {
        for isa in Isa::ALL.iter().filter(|isa| !available.contains(isa)) {
            writeln!(std::io::stderr(), "skipped: this machine cannot run the {isa} kernels").unwrap();
        }
    });
    available
}

type Pass = Box<dyn Fn(&mut dyn Forward)>;

pub struct Rig {
    pub cpu: Cpu,
    pass: Pass,
    page_tokens: usize,
    pub arenas: PerGroup<Arc<dyn KvMemory>>,
    /// What the last step reported.
    pub progress: Vec<u32>,
}

impl Rig {
    pub fn new(model: &Model, isa: Isa, threads: usize, page_tokens: usize) -> Self {
        Self::of_rank(model, Split::WHOLE, isa, threads, page_tokens)
    }

    pub fn of_rank(model: &Model, split: Split, isa: Isa, threads: usize, page_tokens: usize) -> Self {
        let shape = Shape { split, ..model.shape.clone() };
        let mut cpu = Cpu::new(shape.clone(), CpuOptions { threads, spin: threads == 2, isa: Some(isa) }).unwrap();
        let (heads, head_dim) = (shape.shard().kv_heads, shape.head_dim);
        let heads = 1 + heads.start as u32..1 + heads.end as u32;
        let layers =
            |group| split.layers(model.layers.len()).filter(|&layer| layer as usize % GROUPS == group).collect();
        let group = |group| Group {
            layout: Layout { page_tokens, head_dim, layers: layers(group), heads: heads.clone() },
            pages: 1 + SEQUENCES * CONTEXT.div_ceil(page_tokens),
            window: model.window(group),
            rope_frequencies: model.frequencies(group),
        };
        let arenas = cpu.allocate_kv(&(0..GROUPS).map(group).collect::<Vec<_>>()).unwrap();
        for arena in &arenas {
            let spans: Vec<_> = (0..arena.pages()).map(|page| span(arena.layout(), PageId(page as u32))).collect();
            let mut poison = |pages: &mut [&mut [u8]]| {
                pages.iter_mut().for_each(|page| page.fill(0xff));
                Ok(())
            };
            // SAFETY: no step is running.
            unsafe { arena.write(&spans, &mut poison) }.unwrap();
        }
        Self { pass: load(model, &shape, &mut cpu), cpu, page_tokens, arenas, progress: Vec::new() }
    }

    /// Page `index` of a sequence, in each group. Sequences are interleaved, and run backwards through the arena.
    pub fn page(&self, sequence: usize, index: usize) -> PerGroup<PageId> {
        let page = |group: usize| self.arenas[group].pages() - 1 - index * SEQUENCES - (sequence + group) % SEQUENCES;
        (0..GROUPS).map(|group| PageId(page(group) as u32)).collect()
    }

    pub fn chunk(&self, sequence: usize, start: usize, input: Input, logits_requests: Vec<LogitsRequest>) -> Chunk {
        let mut chunk =
            Chunk { start: start as u32, input, pages: Arc::default(), logits_requests: logits_requests.into() };
        let indices = 0..(start + chunk.rows()).div_ceil(self.page_tokens);
        let table = |group: usize| indices.clone().map(|index| self.page(sequence, index)[group]).collect();
        chunk.pages = Arc::new((0..GROUPS).map(table).collect());
        chunk
    }

    pub fn step(&mut self, batch: &Batch) -> Result<Vec<Scored>, BackendError> {
        let ((report, reports), (finish, result)) = (mpsc::channel(), mpsc::channel());
        let progress = Box::new(move |layers| report.send(layers).unwrap());
        self.cpu.step(batch, &self.pass, progress, Box::new(move |scored| finish.send(scored).unwrap()));
        self.progress = reports.try_iter().collect();
        result.try_recv().unwrap()
    }

    pub fn run(&mut self, chunks: Vec<Chunk>) -> Vec<Scored> {
        self.step(&Batch { chunks, trailer_writes: Vec::new() }).unwrap()
    }

    pub fn bytes(&self, group: usize, page: PageId) -> Vec<u8> {
        let (arena, mut bytes) = (&self.arenas[group], Vec::new());
        // SAFETY: no step is running.
        unsafe { arena.read(&[span(arena.layout(), page)], &mut |pages| bytes.write_all(pages[0])) }.unwrap();
        bytes
    }
}

fn span(layout: &Layout, page: PageId) -> Span {
    Span { offset: layout.page_offset(page), len: layout.page_bytes() }
}

/// The rows `own` of a matrix.
fn rows(weights: &Weights, own: Range<usize>) -> Tensor<'_> {
    let tensor = weights.tensor();
    let row_bytes = tensor.bytes.len() / tensor.rows;
    Tensor { rows: own.len(), bytes: &tensor.bytes[own.start * row_bytes..own.end * row_bytes], ..tensor }
}

fn load_layer(number: u32, layer: &Layer, shape: &Shape, is_last: bool, cpu: &mut Cpu) -> Pass {
    let Shard { heads, kv_heads, hidden, intermediate, .. } = shape.shard();
    let own = [heads, kv_heads.clone(), kv_heads].map(|heads| heads.start * shape.head_dim..heads.end * shape.head_dim);
    let qkv = cpu.load_matrix(&[0, 1, 2].map(|part| rows(&layer.qkv[part], own[part].clone()))).unwrap();
    let [output, down] =
        [&layer.output, &layer.down].map(|matrix| cpu.load_matrix(&[rows(matrix, hidden.clone())]).unwrap());
    let gated = cpu.load_gated(rows(&layer.gate, intermediate.clone()), rows(&layer.up, intermediate)).unwrap();
    let bias = layer.biases.as_ref().map(|biases| {
        let tensor = biases[0].tensor();
        let value_bytes = tensor.bytes.len() / tensor.columns;
        let part =
            |part: usize| &biases[part].tensor().bytes[own[part].start * value_bytes..own[part].end * value_bytes];
        let bytes = [0, 1, 2].map(part).concat();
        cpu.load_vector(Tensor { columns: bytes.len() / value_bytes, bytes: &bytes, ..tensor }).unwrap()
    });
    let mut vector = |weights: &Weights| cpu.load_vector(weights.tensor()).unwrap();
    let [head_norms, output_norms] =
        [&layer.head_norms, &layer.output_norms].map(|norms| Some(norms.as_ref()?.each_ref().map(&mut vector)));
    let mlp_norm = vector(&layer.norms[0]);
    Box::new(move |pass| {
        pass.linear(Projection::Qkv, qkv);
        bias.into_iter().for_each(|bias| pass.add_bias(bias));
        head_norms.into_iter().for_each(|[query, key]| pass.norm_heads(query, key));
        pass.rope_and_store(number);
        if is_last {
            pass.keep_picked_rows();
        }
        pass.attend(number);
        pass.linear(Projection::AttentionOutput, output);
        output_norms.into_iter().for_each(|[weight, _]| pass.norm_delta(weight));
        pass.add_and_norm(mlp_norm);
        pass.gated_linear(gated);
        pass.linear(Projection::Down, down);
        output_norms.into_iter().for_each(|[_, weight]| pass.norm_delta(weight));
    })
}

fn load(model: &Model, shape: &Shape, cpu: &mut Cpu) -> Pass {
    let (split, own) = (shape.split, shape.split.layers(model.layers.len()));
    let table = cpu.load_matrix(&[rows(&model.table, shape.shard().vocab)]).unwrap();
    // Before each layer, and before the head.
    let norms = [&model.first_norm].into_iter().chain(model.layers.iter().map(|layer| &layer.norms[1]));
    let norms: Vec<_> = norms.map(|norm| cpu.load_vector(norm.tensor()).unwrap()).collect();
    let layers = (0..).zip(&model.layers).filter(|(number, _)| own.contains(number));
    let layers: Vec<_> = layers
        .map(|(number, layer)| load_layer(number, layer, shape, number as usize + 1 == model.layers.len(), cpu))
        .collect();
    Box::new(move |pass| {
        if split.previous().is_some() {
            pass.receive()
        } else {
            pass.embed(table)
        }
        for (number, layer) in own.clone().zip(&layers) {
            let norm = norms[number as usize];
            if number == own.start {
                pass.norm(norm)
            } else {
                pass.add_and_norm(norm)
            }
            layer(pass);
        }
        if split.next().is_some() {
            return pass.add_and_send();
        }
        pass.add_and_norm(norms[own.end as usize]);
        pass.pick(table);
    })
}
