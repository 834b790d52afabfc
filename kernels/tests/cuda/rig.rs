//! A back end with two layer groups whose arenas start full of NaN, and the means to make batches for it.

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError, mpsc};

use baton_batch::{Batch, Chunk, Input};
use baton_hicache::{KvMemory, Layout, PageId, PerGroup, Span};
use baton_kernels::cuda::{self, Cuda, CudaOptions};
use baton_kernels::{Backend, BackendError, Dtype, Forward, Group, MatrixId, Shape, Tensor, VectorId};
use baton_request::Scored;
use half::bf16;
use rand::Rng;
use rand::rngs::SmallRng;

/// How many sequences a rig has pages for.
pub const SEQUENCES: usize = 3;
/// The model's number for a rig's first KV head.
pub const FIRST_HEAD: u32 = 2;
pub const EAGER: CudaOptions =
    CudaOptions { ordinal: 0, deterministic: true, decode_graphs: false, prefill_graphs: false };
pub const GRAPHS: CudaOptions = CudaOptions { decode_graphs: true, prefill_graphs: true, ..EAGER };
/// The most by which rounding to bf16 changes a value, as a share of it.
pub const BF16_ERROR: f64 = 1.0 / 256.0;

/// Says so past the test harness's capture.
pub fn say_skipped(why: &str) {
    let (thread, mut stderr) = (std::thread::current(), std::io::stderr());
    writeln!(stderr, "skipped {}: {why}", thread.name().unwrap_or("a test")).unwrap();
}

pub fn has_gpu() -> bool {
    static FOUND: LazyLock<Result<String, BackendError>> = LazyLock::new(|| cuda::probe(0));
    let Ok(wanted) = std::env::var("BATON_TEST_GPU") else {
        say_skipped("BATON_TEST_GPU names no GPU; ci/with-cuda-sim provides one");
        return false;
    };
    let found = FOUND.as_ref().unwrap();
    assert!(found.contains(&wanted), "the GPU is {found}, not {wanted}");
    true
}

/// What the stand-in has seen this thread do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Counts {
    pub launches: u64,
    pub graph_launches: u64,
    pub synchronisations: u64,
    pub pageable_copies: u64,
}

/// `None` on a real GPU.
pub fn counts() -> Option<Counts> {
    // SAFETY: the driver is there, and the stand-in declares the function so.
    unsafe { cudarc::driver::sys::culib().get::<extern "C" fn(c_int) -> Counts>(b"batonSimCounts") }.ok().map(|f| f(1))
}

/// Why the stand-in last refused a call of this thread's. Empty on a real GPU.
pub fn last_failure() -> String {
    // SAFETY: the stand-in declares the function so, and the string lasts until this thread's next failure.
    unsafe {
        let function = cudarc::driver::sys::culib().get::<extern "C" fn() -> *const c_char>(b"batonSimLastCause");
        function.map(|function| CStr::from_ptr(function()).to_string_lossy().into_owned()).unwrap_or_default()
    }
}

/// Destroying a cuBLAS handle waits for the whole of a real GPU, which would break another test's graph capture.
pub fn take_turn() -> Option<MutexGuard<'static, ()>> {
    static GPU: Mutex<()> = Mutex::new(());
    counts().is_none().then(|| GPU.lock().unwrap_or_else(PoisonError::into_inner))
}

/// Values between -1 and 1 that bf16 holds exactly.
pub fn random(rng: &mut SmallRng, count: usize) -> Vec<f32> {
    (0..count).map(|_| bf16::from_f32(rng.random_range(-1.0..1.0)).to_f32()).collect()
}

/// The RMS norm of `values`, times `weights`.
pub fn exact_norm(values: &[f64], weights: &[f32], epsilon: f32) -> Vec<f64> {
    let mean_square = values.iter().map(|x| x * x).sum::<f64>() / values.len() as f64;
    let scale = (mean_square + f64::from(epsilon)).sqrt().recip();
    values.iter().zip(weights).map(|(x, &weight)| x * scale * f64::from(weight)).collect()
}

pub fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().copied().map(f64::from).collect()
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|x| x.to_bits()).collect()
}

#[track_caller]
pub fn assert_close(got: f32, exact: f64, tolerance: f64, context: impl std::fmt::Debug) {
    assert!((f64::from(got) - exact).abs() <= tolerance, "{got} is not within {tolerance} of {exact}: {context:?}");
}

/// Group 0 has the even layers and group 1 the odd ones.
pub fn groups(shape: &Shape, layers: u32, page_tokens: usize) -> Vec<Group> {
    let group = |index| Group {
        layout: Layout {
            page_tokens,
            head_dim: shape.head_dim,
            layers: (index..layers).step_by(2).collect(),
            heads: FIRST_HEAD..FIRST_HEAD + shape.kv_heads as u32,
        },
        pages: 1 + SEQUENCES * shape.max_context.div_ceil(page_tokens),
        window: None,
        rope_frequencies: vec![0.0; shape.head_dim / 2],
    };
    vec![group(0), group(1)]
}

pub fn span(layout: &Layout, page: PageId) -> Span {
    Span { offset: layout.page_offset(page), len: layout.page_bytes() }
}

pub fn read(arena: &dyn KvMemory, spans: &[Span]) -> Vec<u8> {
    let mut bytes = Vec::new();
    // SAFETY: tests read what no step is writing.
    unsafe { arena.read(spans, &mut |slices| slices.iter().try_for_each(|slice| bytes.write_all(slice))) }.unwrap();
    bytes
}

pub fn write(arena: &dyn KvMemory, spans: &[Span], mut bytes: &[u8]) {
    let mut fill =
        |slices: &mut [&mut [u8]]| slices.iter_mut().try_for_each(|x| std::io::Read::read_exact(&mut bytes, x));
    // SAFETY: tests write what nothing else is using.
    unsafe { arena.write(spans, &mut fill) }.unwrap();
}

pub struct Rig {
    pub cuda: Cuda,
    pub shape: Shape,
    pub groups: Vec<Group>,
    pub arenas: PerGroup<Arc<dyn KvMemory>>,
}

impl Rig {
    pub fn new(shape: &Shape, options: CudaOptions, groups: Vec<Group>) -> Self {
        let mut cuda = Cuda::new(shape.clone(), options).unwrap();
        let arenas = cuda.allocate_kv(&groups).unwrap();
        let rig = Self { cuda, shape: shape.clone(), groups, arenas };
        rig.poison(|_| true);
        rig
    }

    /// With two layers and pages of 16 tokens.
    pub fn plain(shape: &Shape, options: CudaOptions) -> Self {
        Self::new(shape, options, groups(shape, 2, 16))
    }

    pub fn poison(&self, which: impl Fn(PageId) -> bool) {
        for arena in &self.arenas {
            let pages = (0..arena.pages() as u32).map(PageId).filter(|&page| which(page));
            let spans: Vec<_> = pages.map(|page| span(arena.layout(), page)).collect();
            write(&**arena, &spans, &vec![0xff; spans.len() * arena.layout().page_bytes()]);
        }
    }

    /// Page `index` of a sequence, in each group. Sequences are interleaved, and run backwards through the arena.
    pub fn page(&self, sequence: usize, index: usize) -> PerGroup<PageId> {
        let page =
            |(number, group): (usize, &Group)| group.pages - 1 - index * SEQUENCES - (sequence + number) % SEQUENCES;
        self.groups.iter().enumerate().map(|group| PageId(page(group) as u32)).collect()
    }

    /// Pages that lie wholly before the window are gone from its table.
    pub fn chunk(&self, sequence: usize, start: usize, input: Input) -> Chunk {
        let mut chunk =
            Chunk { start: start as u32, input, pages: Arc::default(), logits_requests: Default::default() };
        for (number, Group { layout, window, .. }) in self.groups.iter().enumerate() {
            let gone = (start + 1).saturating_sub(window.unwrap_or(usize::MAX)) / layout.page_tokens;
            let page = |index| if index < gone { PageId::SCRATCH } else { self.page(sequence, index)[number] };
            let pages = (0..(start + chunk.rows()).div_ceil(layout.page_tokens)).map(page).collect();
            Arc::make_mut(&mut chunk.pages).push(pages);
        }
        chunk
    }

    /// A chunk for operations that do not look at its tokens.
    pub fn rows(&self, sequence: usize, start: usize, rows: usize) -> Chunk {
        self.chunk(sequence, start, Input::Known(vec![0; rows]))
    }

    pub fn matrix(&mut self, values: &[f32], columns: usize) -> MatrixId {
        let bytes = bf16_bytes(values);
        self.cuda.load_matrix(&[tensor(&bytes, columns)]).unwrap()
    }

    pub fn vector(&mut self, values: &[f32]) -> VectorId {
        self.cuda.load_vector(tensor(&bf16_bytes(values), values.len())).unwrap()
    }

    /// Issues a step. What it returns waits for the step.
    pub fn issue(&mut self, batch: &Batch, model: &dyn Fn(&mut dyn Forward)) -> impl FnOnce() -> Vec<Scored> + use<> {
        let (finish, result) = mpsc::channel();
        self.cuda.step(batch, model, Box::new(|_| ()), Box::new(move |scored| finish.send(scored).unwrap()));
        move || result.recv().unwrap().unwrap()
    }

    pub fn run(&mut self, chunks: Vec<Chunk>, model: &dyn Fn(&mut dyn Forward)) -> Vec<Scored> {
        self.issue(&Batch { chunks, trailer_writes: Vec::new() }, model)()
    }

    pub fn bytes(&self, group: usize, page: PageId) -> Vec<u8> {
        read(&*self.arenas[group], &[span(&self.groups[group].layout, page)])
    }
}

pub fn bf16_bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|&x| bf16::from_f32(x).to_le_bytes()).collect()
}

pub fn tensor(bytes: &[u8], columns: usize) -> Tensor<'_> {
    Tensor { dtype: Dtype::Bf16, rows: bytes.len() / 2 / columns, columns, bytes }
}
