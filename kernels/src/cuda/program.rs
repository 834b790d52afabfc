//! A program on the device: its buffers, and every kernel that does not touch the KV cache.

use baton_program::Program;

use super::buffers::Buffers;
use super::compiler::{Source, files};
use super::driver::{DeviceMemory, Kernel, Result, Stream};
use super::gpu::Gpu;
use super::latent::Latent;
use super::matmul::Matmul;
use super::moe::Moe;
use super::ranks::{AllGatherer, NcclCollectives};
use super::sample;
use super::streams::StreamKernels;
use crate::Capacity;

/// Threads in a block of any kernel of rows.cu.
pub(super) const ROW_THREADS: usize = 512;

pub(super) fn source() -> Source {
    let text = files!("embed.cuh", "rows.cu");
    Source { name: "rows", text, defines: Vec::new() }
}

/// All that a pass needs apart from the weights and the KV cache.
pub(super) struct DeviceProgram {
    pub program: Program,
    pub capacity: Capacity,
    /// The frequencies of the program's RoPEs, as f32.
    pub ropes: Vec<DeviceMemory>,
    pub buffers: Buffers,
    /// The scored tokens of the last step that had logits requests.
    pub results: DeviceMemory,
    /// Set once the rank has joined its process group.
    pub collectives: Option<NcclCollectives>,
    /// Set if the stage has several ranks.
    pub gatherer: Option<AllGatherer>,
    pub matmul: Matmul,
    /// Set if the program has experts.
    pub moe: Option<Moe>,
    /// Set if the program has latents.
    pub latent: Option<Latent>,
    /// Set if the program has several residual streams.
    pub streams: Option<StreamKernels>,
    pub embed: Kernel,
    pub add_and_norm: Kernel,
    pub norm_columns: Kernel,
    pub activate: Kernel,
    pub sigmoid_gate: Kernel,
    pub per_layer_input: Kernel,
    pub soft_cap: Kernel,
    pub gather_logits_rows: Kernel,
    pub sample: Kernel,
}

impl DeviceProgram {
    pub fn load(gpu: &Gpu, stream: &Stream, program: Program, capacity: Capacity, deterministic: bool) -> Result<Self> {
        let (matmul, rows) = (Matmul::new(gpu, stream, deterministic)?, gpu.load_for_pass(&source())?);
        let row_kernel = |name| rows.kernel(name, ROW_THREADS, 0);
        let (buffers, tp) = (Buffers::new(stream, &program, capacity.max_rows)?, program.split.tp);
        let gatherer = (tp > 1).then(|| AllGatherer::new(stream, &buffers, tp, row_kernel(c"interleave")?));
        let vocab = program.vocab.width();
        Ok(Self {
            buffers,
            results: stream.zeroed(sample::most_result_bytes(capacity.max_rows), "a step's results")?,
            collectives: None,
            gatherer: gatherer.transpose()?,
            matmul,
            streams: StreamKernels::load(gpu, &program)?,
            embed: row_kernel(c"embed")?,
            add_and_norm: row_kernel(c"add_and_norm")?,
            norm_columns: row_kernel(c"norm_columns")?,
            activate: row_kernel(c"activate")?,
            sigmoid_gate: row_kernel(c"sigmoid_gate")?,
            per_layer_input: row_kernel(c"per_layer_input")?,
            soft_cap: row_kernel(c"soft_cap")?,
            gather_logits_rows: row_kernel(c"gather_logits_rows")?,
            sample: gpu.load_for_pass(&sample::source(vocab))?.kernel(
                c"sample_and_score",
                sample::threads(vocab),
                0,
            )?,
            latent: Latent::new(gpu, &program, capacity)?,
            moe: Moe::new(gpu, &program, capacity.max_rows)?,
            ropes: stream.vectors(program.ropes.iter().map(|rope| &rope.frequencies))?,
            program,
            capacity,
        })
    }
}
