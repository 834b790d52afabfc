//! One set of a program's weights on the device, with all that depends on their addresses or their formats.

use baton_program::{Op, Program, WeightSource};

use super::driver::{DeviceMemory, Result, Stream};
use super::matmul::{MatrixKernels, SetKernels};
use super::moe::ExpertTables;
use super::regions::Regions;
use super::weights::Matrix;

pub(super) struct WeightSet {
    pub matrices: Vec<Matrix>,
    /// The program's vectors, as f32.
    pub vectors: Vec<DeviceMemory>,
    /// The address of each matrix, if the program multiplies heads by matrices of their own.
    pub addresses: Option<DeviceMemory>,
    pub experts: ExpertTables,
    pub kernels: SetKernels,
    /// This rank's gates of each row and then its ups, in bf16, if some product cannot apply its activation itself.
    pub gate_up: Option<DeviceMemory>,
}

impl WeightSet {
    /// `may_go_on` is asked before each matrix, with the bytes of those loaded so far. Nothing is left queued on `stream`.
    pub fn load(
        stream: &Stream,
        program: &Program,
        source: &dyn WeightSource,
        (kernels, max_rows): (&MatrixKernels, usize),
        may_go_on: impl Fn(usize) -> Result<()>,
    ) -> Result<Self> {
        let (mut regions, mut loaded_bytes) = (Regions::default(), 0);
        let matrices = program.load_matrices(source, |spec, parts| {
            may_go_on(loaded_bytes)?;
            Matrix::load(stream, &mut regions, parts, spec.is_gated).inspect(|it| loaded_bytes += it.memory.bytes)
        })?;
        let kernels = kernels.for_set(program, &matrices, max_rows)?;
        let unfused_gates = program.ops.iter().filter_map(|op| match *op {
            Op::GatedLinear { matrix, activation, .. } => {
                Some(&matrices[matrix.0]).filter(|matrix| !kernels.can_gate(matrix, max_rows, activation))
            }
            _ => None,
        });
        let allocate = |outputs| DeviceMemory::new(&stream.context, 2 * max_rows * outputs, "a batch's activations");
        let has_heads = program.ops.iter().any(|op| matches!(op, Op::HeadLinear(_)));
        let addresses = has_heads.then(|| stream.addresses(matrices.iter().map(|matrix| matrix.memory.address())));
        Ok(Self {
            vectors: stream.vectors(&program.load_vectors(source)?)?,
            addresses: addresses.transpose()?,
            experts: ExpertTables::new(stream, program, &matrices)?,
            gate_up: unfused_gates.map(|matrix| matrix.outputs).max().map(allocate).transpose()?,
            kernels,
            matrices,
        })
    }

    pub fn matrix_bytes(&self) -> usize {
        self.matrices.iter().map(|matrix| matrix.memory.bytes).sum()
    }
}
