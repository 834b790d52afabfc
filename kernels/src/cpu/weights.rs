//! One set of weights, and the loader that makes further sets and adapters while steps run.

use std::sync::Arc;

use baton_program::{Adapter, Program, WeightSource};

use super::lora::PackedAdapter;
use super::matrix::Matrix;
use super::memory::{BLOCK, BumpAllocator};
use super::{Image, IsaKernels, Packer, start_threads};
use crate::HostMemory;
use crate::{BackendError, FindImage, Loader, Prepared};

/// The matrices and vectors of one checkpoint. Dropping it unmaps them.
pub struct Weights {
    /// The segments of each matrix. Only one with several parts that is not gated can have more than one.
    pub matrices: Vec<Vec<Matrix>>,
    /// The program's vectors, each padded with zeros to whole blocks.
    pub vectors: Vec<Vec<f32>>,
    /// Holds the matrices, which point into it.
    _memory: BumpAllocator,
    /// If there is one, they point into it instead.
    _image: Option<Image>,
}

impl Weights {
    pub fn load(packer: Packer<'_>, find_image: &mut FindImage<'_>) -> Result<Self, BackendError> {
        let Packer { program, weights, kernels, pool } = packer;
        let (image, mut memory) = (find_image(Packer { program, weights, kernels, pool })?, BumpAllocator::default());
        let matrices = match &image {
            Some(image) => image.matrices(kernels),
            None => program
                .load_matrices(weights, |spec, parts| Matrix::pack(parts, spec.is_gated, kernels, &mut memory, pool))?,
        };
        let mut vectors = program.load_vectors(weights)?;
        vectors.iter_mut().for_each(|vector| vector.resize(vector.len().next_multiple_of(BLOCK), 0.0));
        Ok(Self { matrices, vectors, _memory: memory, _image: image })
    }

    pub fn bytes(&self) -> usize {
        self.matrices.iter().flatten().map(Matrix::bytes).sum()
    }
}

/// It packs weights on threads of its own, which last as long as one load and never spin.
pub struct CpuLoader {
    pub program: Arc<Program>,
    pub(super) kernels: IsaKernels,
    pub threads: usize,
}

impl Loader for CpuLoader {
    fn weights(&self, source: &dyn WeightSource, image: &mut FindImage<'_>) -> Result<Prepared, BackendError> {
        let (program, pool) = (&*self.program, &mut start_threads(self.threads, false)?);
        let packer = Packer { program, weights: source, kernels: &self.kernels, pool };
        let weights = Weights::load(packer, &mut |packer| match image(packer)? {
            None => HostMemory::require_room("the weights", program.weight_bytes()).map(|()| None),
            found => Ok(found),
        })?;
        Ok(Prepared::new(Arc::new(weights)))
    }

    fn adapter(&self, adapter: &Adapter) -> Result<Prepared, BackendError> {
        adapter.check(&self.program)?;
        Ok(Prepared::new(Arc::new(PackedAdapter::new(adapter)?)))
    }
}
