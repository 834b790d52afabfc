//! A fresh device for each test.

use std::ffi::{CStr, c_char, c_int};
use std::fmt::Debug;
use std::io::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::sys::{self, CUresult};
use cudarc::driver::{CudaContext, CudaFunction, CudaSlice, CudaStream, DeviceRepr, DriverError, LaunchConfig};
use cudarc::nvrtc::{CompileOptions, Ptx, compile_ptx_with_opts};

const NAME: &str = "Baton stand-in GPU";
pub const NO_GRAPH_FLAGS: sys::CUgraphInstantiate_flags = sys::CUgraphInstantiate_flags_enum(0);

pub struct Gpu {
    pub stream: Arc<CudaStream>,
    pub context: Arc<CudaContext>,
    /// Faults are sticky until the context is released, so tests take turns. Dropped last.
    _turn: MutexGuard<'static, ()>,
}

/// The device, an sm_80 by default. Outside the emulator, it returns from the test.
macro_rules! gpu {
    () => {
        gpu!(80)
    };
    ($generation:literal) => {
        match $crate::rig::Gpu::open($generation) {
            Some(gpu) => gpu,
            None => return,
        }
    };
}
pub(crate) use gpu;

impl Gpu {
    pub fn open(generation: u32) -> Option<Self> {
        static TURN: Mutex<()> = Mutex::new(());
        if std::env::var("BATON_TEST_GPU").as_deref() != Ok(NAME) {
            // Written directly, because the test harness hides what a passing test prints.
            let test = std::thread::current().name().unwrap_or_default().to_owned();
            std::io::stderr().write_all(format!("SKIPPED {test}: run it under ci/with-cuda-sim\n").as_bytes()).unwrap();
            return None;
        }
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the emulator exports this signature.
        unsafe { sys::culib().get::<extern "C" fn(u32)>(b"batonSimSetGeneration").unwrap()(generation) };
        let context = CudaContext::new(0).unwrap();
        assert_eq!(context.name().unwrap(), NAME);
        // SAFETY: the tests order their streams themselves, or show what happens when they do not.
        unsafe { context.disable_event_tracking() };
        Some(Self { stream: context.new_stream().unwrap(), context, _turn: turn })
    }

    pub fn load(&self, ptx: &str, name: &str) -> Result<CudaFunction, DriverError> {
        self.context.load_module(Ptx::from_src(ptx))?.load_function(name)
    }

    /// The kernel `name` of some CUDA C++.
    pub fn compile(&self, source: &str, name: &str) -> CudaFunction {
        self.load(&ptx_of(source), name).unwrap()
    }

    /// Device memory that any stream may use at once.
    pub fn upload<T: DeviceRepr>(&self, values: &[T]) -> CudaSlice<T> {
        let slice = self.stream.clone_htod(values).unwrap();
        self.stream.synchronize().unwrap();
        slice
    }

    pub fn download<T: DeviceRepr>(&self, slice: &CudaSlice<T>) -> Vec<T> {
        self.stream.clone_dtoh(slice).unwrap()
    }
}

pub fn ptx_of(source: &str) -> String {
    ptx_for("compute_80", source)
}

pub fn ptx_for(arch: &'static str, source: &str) -> String {
    let options = CompileOptions { arch: Some(arch), fmad: Some(false), ..CompileOptions::default() };
    compile_ptx_with_opts(source, options).unwrap().to_src()
}

pub fn one_block(threads: u32) -> LaunchConfig {
    LaunchConfig { grid_dim: (1, 1, 1), block_dim: (threads, 1, 1), shared_mem_bytes: 0 }
}

/// Launches a kernel with these arguments.
macro_rules! launch {
    ($stream:expr, $kernel:expr, $config:expr $(, $argument:expr)*) => {{
        use cudarc::driver::PushKernelArg;
        // SAFETY: the arguments match the kernel's, and the emulator checks every access that it makes.
        unsafe { $stream.launch_builder($kernel)$(.arg($argument))*.launch($config) }.map(drop)
    }};
}
pub(crate) use launch;

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Counts {
    pub launches: u64,
    pub graph_launches: u64,
    pub synchronisations: u64,
    pub pageable_copies: u64,
}

pub fn counts(this_thread_only: bool) -> Counts {
    // SAFETY: the emulator exports this signature.
    unsafe { sys::culib().get::<extern "C" fn(c_int) -> Counts>(b"batonSimCounts").unwrap()(this_thread_only.into()) }
}

#[track_caller]
pub fn assert_cause(phrases: &[&str]) {
    // SAFETY: the emulator exports this signature, and the string lasts until this thread's next failure.
    let cause = unsafe {
        CStr::from_ptr(sys::culib().get::<extern "C" fn() -> *const c_char>(b"batonSimLastCause").unwrap()())
    };
    let cause = cause.to_string_lossy();
    assert!(phrases.iter().all(|phrase| cause.contains(phrase)), "{phrases:?} are not all in: {cause}");
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T, DriverError>, code: CUresult, phrases: &[&str]) {
    assert_eq!(result.unwrap_err().0, code);
    assert_cause(phrases);
}

/// Multiples of 1/8 below 4, whose products and sums are exact in every format and order used here.
pub fn exact_values(len: usize, seed: u64) -> Vec<f32> {
    use rand::{Rng, SeedableRng};
    let mut random = rand::rngs::SmallRng::seed_from_u64(seed);
    (0..len).map(|_| f32::from(random.random_range(-31i8..32)) / 8.0).collect()
}

pub fn bf16_bits(value: f32) -> u16 {
    half::bf16::from_f32(value).to_bits()
}

pub fn f16_bits(value: f32) -> u16 {
    half::f16::from_f32(value).to_bits()
}
