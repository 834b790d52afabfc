//! Launches the kernels of hyper-connections.

use baton_program::{Op, Program, ReadStreams, WriteStreams};

use super::buffers::Buffers;
use super::compiler::Source;
use super::driver::{Address, DeviceMemory, Kernel, Result, Stream};
use super::gpu::Gpu;

const THREADS: usize = 256;

/// The kernel file, if `program` needs it.
pub(super) fn source(program: &Program) -> Option<Source> {
    let is_needed = program.ops.iter().any(|op| matches!(op, Op::ReadStreams(_) | Op::WriteStreams(_)));
    is_needed.then(|| Source { name: "streams", text: include_str!("../../cuda/streams.cu"), defines: Vec::new() })
}

pub(super) struct StreamKernels {
    read: Kernel,
    write: Kernel,
}

impl StreamKernels {
    /// `None` if `program` has one residual stream.
    pub fn load(gpu: &Gpu, program: &Program) -> Result<Option<Self>> {
        let Some(source) = source(program) else { return Ok(None) };
        let module = gpu.load_for_pass(&source)?;
        Ok(Some(Self {
            read: module.kernel(c"read_streams", THREADS, 0)?,
            write: module.kernel(c"write_streams", THREADS, 0)?,
        }))
    }

    pub fn read(
        &self,
        stream: &Stream,
        op: &ReadStreams,
        buffers: &Buffers,
        vectors: &[DeviceMemory],
        rows: usize,
    ) -> Result<()> {
        let [weights, biases, scales] = op.mixing.map_or([Address::NULL; 3], |mixing| {
            [buffers.address(mixing.weights), vectors[mixing.biases.0].address(), vectors[mixing.scales.0].address()]
        });
        let (norm_epsilon, epsilon, iterations) =
            op.mixing.map_or((0.0, 0.0, 0), |it| (it.norm_epsilon, it.epsilon, it.iterations));
        let ([streams, output], width) =
            ([op.streams, op.output].map(|it| buffers.address(it)), buffers.width(op.output) as u32 / 4);
        self.read.launch(
            stream,
            (rows, 1),
            [&streams, &weights, &biases, &scales, &norm_epsilon, &epsilon, &iterations, &output, &width],
        )
    }

    pub fn write(&self, stream: &Stream, op: &WriteStreams, buffers: &Buffers, rows: usize) -> Result<()> {
        let [input, streams] = [op.input, op.streams].map(|buffer| buffers.address(buffer));
        let (weights, width) =
            (op.weights.map_or(Address::NULL, |it| buffers.address(it)), buffers.width(op.input) as u32 / 4);
        self.write.launch(stream, (rows, 1), [&input, &weights, &streams, &width])
    }
}
