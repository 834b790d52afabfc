//! The CUDA back end in a rig, and the arithmetic that its results are compared with.

use std::ffi::{CStr, c_char, c_int};
use std::io::Write;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use baton_hicache::Layout;
use baton_kernels::BackendError;
use baton_kernels::cuda::{self, BarePool, Cuda, CudaOptions};
use half::bf16;
use rand::Rng;
use rand::rngs::SmallRng;

use crate::common::{Model, Rig};

pub const EAGER: CudaOptions =
    CudaOptions { ordinal: 0, deterministic: true, decode_graphs: false, prefill_graphs: false };
pub const GRAPHS: CudaOptions = CudaOptions { decode_graphs: true, prefill_graphs: true, ..EAGER };
/// The most by which rounding to bf16 changes a value, as a share of it.
pub const BF16_ERROR: f64 = 1.0 / 256.0;

/// Says that a test is skipped, past the test harness's capture.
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

/// What the emulator has seen this thread do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Counts {
    pub launches: u64,
    pub graph_launches: u64,
    pub synchronisations: u64,
    pub pageable_copies: u64,
}

impl Counts {
    pub fn since(self, before: Self) -> Self {
        Self {
            launches: self.launches - before.launches,
            graph_launches: self.graph_launches - before.graph_launches,
            synchronisations: self.synchronisations - before.synchronisations,
            pageable_copies: self.pageable_copies - before.pageable_copies,
        }
    }
}

/// `None` on a real GPU.
pub fn counts() -> Option<Counts> {
    // SAFETY: the driver is there, and the emulator declares the function so.
    unsafe { cudarc::driver::sys::culib().get::<extern "C" fn(c_int) -> Counts>(b"batonSimCounts") }.ok().map(|f| f(1))
}

/// Why the emulator last refused a call of this thread's. Empty on a real GPU.
pub fn last_failure() -> String {
    // SAFETY: the emulator declares the function so, and the string lasts until this thread's next failure.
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

/// The emulated GPU that tests of memory take turns on. Other tests keep to GPU 0, and ranks to the last four.
const UNSHARED_GPU: usize = 1;

/// Options for a GPU whose free memory nothing else changes. Only the emulator has one.
pub fn gpu_to_itself() -> Option<(MutexGuard<'static, ()>, CudaOptions)> {
    static GPU: Mutex<()> = Mutex::new(());
    has_gpu().then_some(())?;
    if counts().is_none() {
        say_skipped("other processes may change a real GPU's free memory");
        return None;
    }
    Some((GPU.lock().unwrap_or_else(PoisonError::into_inner), CudaOptions { ordinal: UNSHARED_GPU, ..GRAPHS }))
}

pub fn free_bytes(rig: &Rig<Cuda>) -> usize {
    rig.backend.memory().unwrap().0
}

/// Takes all the free memory of [`gpu_to_itself`], which `rig` is on, but for about `left` bytes.
pub fn take_all_but(rig: &Rig<Cuda>, left: usize) -> BarePool {
    /// What the emulator rounds a pool up to.
    const ROUNDING: usize = 64 << 10;
    let layout = Layout { page_tokens: 16, head_dim: 32, layers: vec![0], heads: 0..1 };
    let pool = |bytes: usize| BarePool::new(UNSHARED_GPU, &layout, bytes / layout.page_bytes()).unwrap();
    // A pool comes with buffers, which are as large for any pool of a few MiB or more.
    let (free, trial) = (free_bytes(rig), 8 << 20);
    let buffers = {
        let _trial = pool(trial);
        free - free_bytes(rig) - trial
    };
    pool((free - buffers - left) / ROUNDING * ROUNDING)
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

pub fn on_gpu(model: &Model, options: CudaOptions) -> Rig<Cuda> {
    Rig::new(model, |program| Cuda::new(program, model, model.capacity, options))
}

/// With arenas of these sizes, which are left as they come.
pub fn on_gpu_with_pages(model: &Model, options: CudaOptions, pages: &[usize]) -> Rig<Cuda> {
    Rig::with_pages(model, pages, |program| Cuda::new(program, model, model.capacity, options))
}
