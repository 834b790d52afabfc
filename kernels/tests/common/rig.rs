//! Any back end with a [`Model`] loaded and arenas that start full of NaN, and the means to make batches for it.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::sync::{Arc, mpsc};

use baton_batch::{Batch, Chunk, Input, LogitsRequest};
use baton_hicache::{Block, KvMemory, Layout, PageId, PerGroup, Span};
use baton_kernels::reference::Reference;
use baton_kernels::{Backend, BackendError};
use baton_program::{BufferId, Op, Program};
use baton_request::Scored;

use super::model::Model;

/// How many sequences a rig has pages for.
pub const SEQUENCES: usize = 4;
/// The number that a rig gives to the model's first KV head, so that a label cannot pass for an index.
pub const FIRST_HEAD: u32 = 2;

pub struct Rig<B> {
    pub backend: B,
    pub model: Model,
    pub arenas: PerGroup<Arc<dyn KvMemory>>,
}

impl Rig<Reference> {
    pub fn reference(model: &Model) -> Self {
        Self::new(model, |program| Reference::new(program, model, model.capacity))
    }
}

impl<B: Backend> Rig<B> {
    pub fn new(model: &Model, open: impl FnOnce(Program) -> Result<B, BackendError>) -> Self {
        let pages = 1 + SEQUENCES * model.capacity.max_context.div_ceil(model.capacity.page_tokens);
        let rig = Self::with_pages(model, &vec![pages; model.program.caches.len()], open);
        rig.poison(|_| true);
        rig
    }

    /// With arenas of these sizes, which are left as they come.
    pub fn with_pages(model: &Model, pages: &[usize], open: impl FnOnce(Program) -> Result<B, BackendError>) -> Self {
        let mut program = model.program.clone();
        for heads in program.caches.iter_mut().map(|group| &mut group.kv_heads) {
            *heads = FIRST_HEAD + heads.start..FIRST_HEAD + heads.end;
        }
        let mut backend = open(program).unwrap();
        Self { arenas: backend.allocate_kv(pages).unwrap(), backend, model: model.clone() }
    }

    pub fn layout(&self, group: usize) -> &Layout {
        self.arenas[group].layout()
    }

    pub fn poison(&self, which: impl Fn(PageId) -> bool) {
        for arena in &self.arenas {
            let pages = (0..arena.pages() as u32).map(PageId).filter(|&page| which(page));
            let spans: Vec<_> = pages.map(|page| arena.layout().page_span(page)).collect();
            write(&**arena, &spans, &vec![0xff; spans.len() * arena.layout().page_bytes()]);
        }
    }

    /// Page `index` of a sequence, in each group. Sequences are interleaved, and run backwards through the arena.
    pub fn page(&self, sequence: usize, index: usize) -> Block {
        let page = |group: usize| self.arenas[group].pages() - 1 - index * SEQUENCES - (sequence + group) % SEQUENCES;
        (0..self.arenas.len()).map(|group| PageId(page(group) as u32)).collect()
    }

    /// In its tables, the scratch page stands for each page that none of its tokens attends to.
    pub fn chunk(&self, sequence: usize, start: usize, input: Input, requests: Vec<LogitsRequest>) -> Chunk {
        let mut chunk = Chunk {
            start: start as u32,
            input,
            pages: Arc::default(),
            logits_requests: requests.into(),
            adapter: None,
        };
        let page_tokens = self.model.capacity.page_tokens;
        for (number, group) in self.model.program.caches.iter().enumerate() {
            let gone = (start + 1).saturating_sub(group.retention.visible_tokens()) / page_tokens;
            let page = |index| if index < gone { PageId::SCRATCH } else { self.page(sequence, index)[number] };
            let pages = (0..(start + chunk.rows()).div_ceil(page_tokens)).map(page).collect();
            Arc::make_mut(&mut chunk.pages).push(pages);
        }
        chunk
    }

    /// A chunk for operations that do not look at its tokens.
    pub fn rows(&self, sequence: usize, start: usize, rows: usize) -> Chunk {
        self.chunk(sequence, start, Input::Known(vec![0; rows]), Vec::new())
    }

    /// The program's buffer of this name.
    pub fn buffer(&self, name: &str) -> BufferId {
        BufferId(self.model.program.buffers.iter().position(|buffer| buffer.name == name).unwrap())
    }

    /// From now on, steps run only the operations for which `is_wanted` holds. There must be some.
    pub fn select(&mut self, is_wanted: impl Fn(&Op) -> bool) {
        let ops = &self.model.program.ops;
        let indices: Vec<_> = (0..ops.len()).filter(|&index| is_wanted(&ops[index])).collect();
        assert!(!indices.is_empty(), "the program has no such operation");
        self.backend.select_ops(&indices);
    }

    /// Issues a step. What it returns waits for the step, and gives its result and the progress that it reported.
    pub fn start(&mut self, batch: &Batch) -> impl FnOnce() -> (Result<Vec<Scored>, BackendError>, Vec<u32>) + use<B> {
        let ((report, reports), (finish, result)) = (mpsc::channel(), mpsc::channel());
        let progress = Box::new(move |layers| _ = report.send(layers));
        self.backend.step(batch, progress, Box::new(move |scored| _ = finish.send(scored)));
        move || (result.recv().unwrap(), reports.try_iter().collect())
    }

    /// The same, for a step that must succeed.
    pub fn issue(&mut self, batch: &Batch) -> impl FnOnce() -> Vec<Scored> + use<B> {
        let wait = self.start(batch);
        move || wait().0.unwrap()
    }

    pub fn run(&mut self, chunks: Vec<Chunk>) -> Vec<Scored> {
        self.issue(&Batch { chunks, trailer_writes: Vec::new(), weights: Default::default() })()
    }

    /// Why a step of these chunks fails.
    pub fn refusal(&mut self, chunks: Vec<Chunk>) -> String {
        self.start(&Batch { chunks, trailer_writes: Vec::new(), weights: Default::default() })()
            .0
            .unwrap_err()
            .to_string()
    }

    pub fn bytes(&self, group: usize, page: PageId) -> Vec<u8> {
        read(&*self.arenas[group], &[self.layout(group).page_span(page)])
    }

    /// The tiles of `pages`, by layer and KV head.
    pub fn tiles(&self, pages: &Block) -> BTreeMap<(u32, u32), Vec<u8>> {
        let mut tiles = BTreeMap::new();
        for (group, layout) in self.arenas.iter().map(|arena| arena.layout()).enumerate() {
            for (index, tile) in self.bytes(group, pages[group]).chunks(layout.tile_bytes()).enumerate() {
                tiles.insert(layout.tile_at(index * layout.tile_bytes()), tile.to_vec());
            }
        }
        tiles
    }
}

pub fn read(arena: &dyn KvMemory, spans: &[Span]) -> Vec<u8> {
    let mut bytes = Vec::new();
    // SAFETY: tests read what no step is writing.
    unsafe { arena.read(spans, &mut |slices| slices.iter().try_for_each(|slice| bytes.write_all(slice))) }.unwrap();
    bytes
}

pub fn write(arena: &dyn KvMemory, spans: &[Span], mut bytes: &[u8]) {
    let mut fill = |slices: &mut [&mut [u8]]| slices.iter_mut().try_for_each(|slice| bytes.read_exact(slice));
    // SAFETY: tests write what nothing else is using.
    unsafe { arena.write(spans, &mut fill) }.unwrap();
}
