//! `baton bench kernels`: each kernel's rate, as a share of what the same device was just measured to do at best.

mod cases;
mod latent;
mod recurrent;
mod report;
mod rig;
mod weights;

use baton_kernels::cpu::{Cpu, CpuOptions, Isa};
use baton_kernels::cuda::{self, Cuda, CudaOptions};
use baton_kernels::{Backend, BackendError, Capacity, Ceilings};
use baton_program::{Dtype, MatrixSpec, Program, Quantizer};
use clap::builder::{PossibleValuesParser, TypedValueParser};

use self::cases::{Formats, Kernel, Workload};
use self::report::{Operands, Report};
use self::rig::Rig;
use self::weights::RandomWeights;
use super::EMULATOR;
use crate::terminal;

#[derive(clap::Args)]
pub struct Args {
    /// Where to compute; auto takes a GPU if the machine has one
    #[arg(long, value_enum, default_value_t = Device::Auto)]
    device: Device,
    /// Compute threads on the CPU [default: one for each core]
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1024))]
    threads: Option<u16>,
    /// The CPU kernels, as a worker takes them [default: the fastest]
    #[arg(long, value_name = "KIND")]
    cpu_kernels: Option<Isa>,
    /// On a GPU, time Baton's own matrix products in place of cuBLAS
    #[arg(long)]
    enable_deterministic_inference: bool,
    /// Use a tiny shape, which only shows that everything runs [default: SmolLM2-135M's on a CPU, Llama 3 8B's on a GPU]
    #[arg(long)]
    small: bool,
    /// Quantize the dense model's weights
    #[arg(long, value_name = "FORMAT", value_parser = quantizers())]
    quantization: Option<Quantizer>,
    /// Time only the kernels of these layers [default: all]
    #[arg(long, value_enum, num_args = 1..)]
    layers: Vec<Layers>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Device {
    Auto,
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Layers {
    Dense,
    Latent,
    Recurrent,
    /// Only the limits are measured
    None,
}

fn quantizers() -> impl TypedValueParser<Value = Quantizer> {
    PossibleValuesParser::new(Quantizer::NAMED.map(|quantizer| quantizer.quantization().name))
        .map(|name| Quantizer::named(&name).expect("it is one of the names"))
}

impl Args {
    fn times(&self, layers: Layers) -> bool {
        self.layers.is_empty() || self.layers.contains(&layers)
    }

    fn program(&self, workload: Workload) -> Program {
        let mut program = workload.architecture().whole().clone();
        if let Some(quantizer) = self.quantization {
            program.quantize(quantizer);
        }
        program
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let report = match (args.device, (args.device == Device::Auto).then(cuda::absence).flatten()) {
        (Device::Cpu, _) => on_cpu(args),
        (_, Some(reason)) => {
            terminal::note(&format!("using the CPU, because {reason}\n"));
            on_cpu(args)
        }
        _ => on_gpu(args, cuda::probe(0)?.contains(EMULATOR)),
    }?;
    terminal::print(&if args.json { format!("{:#}\n", report.json()) } else { report.table() })
}

fn on_cpu(args: &Args) -> anyhow::Result<Report> {
    let workload = if args.small { Workload::SMALL } else { Workload::SMOLLM2_135M };
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = args.threads.map_or(cores, usize::from);
    let (program, options) =
        (args.program(workload), CpuOptions { threads, spin: threads <= cores, isa: args.cpu_kernels });
    let open = |program: &Program, capacity| Cpu::new(program.clone(), &RandomWeights::new(program), capacity, options);
    let mut cpu = open(&program, workload.capacity())?;
    let ceilings = cpu.measure_ceilings(workload.ceiling_bytes)?;
    measure(args, cpu, open, &program, workload, ceilings, size_of::<f32>())
}

fn on_gpu(args: &Args, is_emulated: bool) -> anyhow::Result<Report> {
    let workload = if args.small || is_emulated { Workload::SMALL } else { Workload::LLAMA3_8B };
    let deterministic = args.enable_deterministic_inference;
    let options = CudaOptions { ordinal: 0, deterministic, decode_graphs: true, prefill_graphs: true };
    let program = args.program(workload);
    let open =
        |program: &Program, capacity| Cuda::new(program.clone(), &RandomWeights::new(program), capacity, options);
    let gpu = open(&program, workload.capacity())?;
    let ceilings = gpu.measure_ceilings(workload.ceiling_bytes)?;
    Ok(Report { is_emulated, ..measure(args, gpu, open, &program, workload, ceilings, Dtype::Bf16.bytes())? })
}

/// The back end keeps an activation in `value_bytes`. `open` makes another like it, for another program.
fn measure<B: Backend + 'static>(
    args: &Args,
    backend: B,
    open: impl Fn(&Program, Capacity) -> Result<B, BackendError>,
    program: &Program,
    workload: Workload,
    ceilings: Ceilings,
    value_bytes: usize,
) -> anyhow::Result<Report> {
    let weights: usize = program.matrices.iter().map(MatrixSpec::weights).sum();
    let formats = Formats { weight_bits: 8.0 * backend.weight_bytes() as f64 / weights as f64, value_bytes };
    let (device, mut rows) = (backend.describe(), Vec::new());
    // The back end is dropped before the next is opened.
    if let Some(backend) = Some(backend).filter(|_| args.times(Layers::Dense)) {
        let mut rig = Rig::new(Box::new(backend), program, workload)?;
        let has_integers = args.quantization.is_some_and(|quantizer| quantizer != Quantizer::Fp8);
        for case in workload.cases() {
            let operands =
                if has_integers && case.kernel != Kernel::Attention { Operands::Int8 } else { Operands::Bf16 };
            let (sizes, cost) = ([case.sequences, case.tokens, case.context], workload.cost(case, formats));
            rows.push(report::Row { name: case.name(), sizes, cost, operands, seconds: rig.time(case)? });
        }
    }
    if args.times(Layers::Latent) {
        rows.extend(latent::measure(workload, value_bytes, &open)?);
    }
    if args.times(Layers::Recurrent) {
        rows.extend(recurrent::measure(workload, value_bytes, &open)?);
    }
    Ok(Report { device, is_emulated: false, workload, ceilings, rows })
}
