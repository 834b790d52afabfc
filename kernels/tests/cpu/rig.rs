//! A [`Model`] loaded into a back end whose arenas start full of NaN.

use std::io::Write;
use std::sync::{Arc, Once, mpsc};

use baton_batch::{Batch, Chunk, Input, Pick};
use baton_hicache::{KvMemory, Layout, PageId, PerGroup, Span};
use baton_kernels::cpu::{Cpu, CpuOptions, Isa};
use baton_kernels::{Backend, BackendError, Forward, Group, Projection};
use baton_request::Scored;

use crate::model::{LAYERS, Model, Weights};

/// How many sequences a rig has pages for.
pub const SEQUENCES: usize = 4;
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
    cpu: Cpu,
    pass: Pass,
    page_tokens: usize,
    pub arenas: PerGroup<Arc<dyn KvMemory>>,
    /// What the last step reported.
    pub progress: Vec<u32>,
}

impl Rig {
    pub fn new(model: &Model, isa: Isa, threads: usize, page_tokens: usize) -> Self {
        let mut cpu =
            Cpu::new(model.shape.clone(), CpuOptions { threads, spin: threads == 2, isa: Some(isa) }).unwrap();
        let (heads, head_dim) = (1..1 + model.shape.kv_heads as u32, model.shape.head_dim);
        let group = |layer| Group {
            layout: Layout { page_tokens, head_dim, layers: vec![layer as u32], heads: heads.clone() },
            pages: 1 + SEQUENCES * CONTEXT.div_ceil(page_tokens),
            window: model.window(layer),
            rope_frequencies: model.frequencies(layer),
        };
        let arenas = cpu.allocate_kv(&(0..LAYERS).map(group).collect::<Vec<_>>()).unwrap();
        for arena in &arenas {
            let spans: Vec<_> = (0..arena.pages()).map(|page| span(arena.layout(), PageId(page as u32))).collect();
            let mut poison = |pages: &mut [&mut [u8]]| {
                pages.iter_mut().for_each(|page| page.fill(0xff));
                Ok(())
            };
            // SAFETY: no step is running.
            unsafe { arena.write(&spans, &mut poison) }.unwrap();
        }
        Self { pass: load(model, &mut cpu), cpu, page_tokens, arenas, progress: Vec::new() }
    }

    /// Page `index` of a sequence, in each group. Sequences are interleaved, and run backwards through the arena.
    pub fn page(&self, sequence: usize, index: usize) -> PerGroup<PageId> {
        let page = |group: usize| self.arenas[group].pages() - 1 - index * SEQUENCES - (sequence + group) % SEQUENCES;
        (0..LAYERS).map(|group| PageId(page(group) as u32)).collect()
    }

    pub fn chunk(&self, sequence: usize, start: usize, input: Input, picks: Vec<Pick>) -> Chunk {
        let mut chunk = Chunk { start: start as u32, input, pages: PerGroup::new(), picks };
        let indices = 0..(start + chunk.rows()).div_ceil(self.page_tokens);
        let table = |group: usize| indices.clone().map(|index| self.page(sequence, index)[group]).collect();
        chunk.pages = (0..LAYERS).map(table).collect();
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
        self.step(&Batch { chunks, stamps: Vec::new() }).unwrap()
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

fn load(model: &Model, cpu: &mut Cpu) -> Pass {
    let table = cpu.load_matrix(&[model.table.tensor()]).unwrap();
    let first_norm = cpu.load_vector(model.first_norm.tensor()).unwrap();
    let mut layers = Vec::new();
    for layer in &model.layers {
        let qkv = cpu.load_matrix(&layer.qkv.each_ref().map(Weights::tensor)).unwrap();
        let [output, down] = [&layer.output, &layer.down].map(|matrix| cpu.load_matrix(&[matrix.tensor()]).unwrap());
        let gated = cpu.load_gated(layer.gate.tensor(), layer.up.tensor()).unwrap();
        layers.push((
            qkv,
            output,
            gated,
            down,
            layer.norms.each_ref().map(|norm| cpu.load_vector(norm.tensor()).unwrap()),
        ));
    }
    Box::new(move |pass| {
        pass.embed(table);
        pass.norm(first_norm);
        for (layer, &(qkv, output, gated, down, norms)) in (0..).zip(&layers) {
            pass.linear(Projection::Qkv, qkv);
            pass.rope_and_store(layer);
            if layer as usize == LAYERS - 1 {
                pass.keep_picked_rows();
            }
            pass.attend(layer);
            pass.linear(Projection::AttentionOutput, output);
            pass.add_and_norm(norms[0]);
            pass.gated_linear(gated);
            pass.linear(Projection::Down, down);
            pass.add_and_norm(norms[1]);
        }
        pass.pick(table);
    })
}
