//! Loads weights and adapters on the caller's thread, while steps run on another.
//!
//! Each load has a stream of its own, and waits only for that. Waiting for the whole device would spoil a graph that is being
//! captured.

use std::sync::{Arc, Mutex, Weak};

use baton_program::{Adapter, Program, WeightSource};

use super::adapters::{self, AdapterKernels, DeviceAdapter, Image};
use super::driver::{DeviceMemory, Module, Result, Stream};
use super::gpu::Gpu;
use super::matmul::MatrixKernels;
use super::resident::Resident;
use super::weight_set::WeightSet;
use crate::loader::FindImage;
use crate::{BackendError, Loader, Prepared};

/// A load leaves this much free. New graphs and transfers allocate as they go, and a step that cannot would end the worker.
const SPARE_BYTES: usize = 128 << 20;

pub(super) struct DeviceLoader {
    gpu: Gpu,
    program: Program,
    max_rows: usize,
    kernels: MatrixKernels,
    /// What the matrices of the first set take. Later sets are expected to take as much.
    first_bytes: usize,
    shared: Mutex<SharedByAdapters>,
}

#[derive(Default)]
struct SharedByAdapters {
    /// It is loaded with the first adapter and kept, since loading or unloading a module can stall the whole device.
    module: Option<Arc<Module>>,
    kernels: Weak<AdapterKernels>,
}

impl DeviceLoader {
    /// Loads the first set of weights too.
    pub fn new(
        gpu: &Gpu,
        stream: &Stream,
        program: &Program,
        source: &dyn WeightSource,
        (kernels, max_rows): (MatrixKernels, usize),
    ) -> Result<(Self, Resident<WeightSet>)> {
        let first = WeightSet::load(stream, program, source, (&kernels, max_rows), |_| Ok(()))?;
        let (first_bytes, shared) = (first.matrix_bytes(), Mutex::default());
        let loader = Self { gpu: gpu.clone(), program: program.clone(), max_rows, kernels, first_bytes, shared };
        Ok((loader, Resident::new(&gpu.context, first)?))
    }

    fn new_stream(&self) -> Result<Stream> {
        self.gpu.context.bind().and_then(|()| Stream::new(&self.gpu.context, false))
    }

    /// Fails unless `bytes` more can be taken for `purpose`.
    fn require_room(&self, bytes: usize, purpose: &str) -> Result<()> {
        let (free, _) = self.gpu.context.memory()?;
        if bytes + SPARE_BYTES <= free {
            return Ok(());
        }
        Err(BackendError::OutOfMemory(format!(
            "{} has {} MiB free, and cannot give {} MiB more for {purpose} and keep {} MiB for steps",
            self.gpu.context.name,
            free >> 20,
            bytes.div_ceil(1 << 20),
            SPARE_BYTES >> 20
        )))
    }

    fn adapter_kernels(&self, stream: &Stream) -> Result<Arc<AdapterKernels>> {
        let SharedByAdapters { module, kernels: shared } = &mut *self.shared.lock().unwrap();
        if let Some(kernels) = shared.upgrade() {
            return Ok(kernels);
        }
        let module = match module {
            Some(module) => module,
            none => none.insert(self.gpu.load_for_pass(&adapters::source())?),
        };
        let kernels = Arc::new(AdapterKernels::new(module, stream, &self.program, self.max_rows)?);
        *shared = Arc::downgrade(&kernels);
        Ok(kernels)
    }
}

impl Loader for DeviceLoader {
    fn weights(&self, source: &dyn WeightSource, _: &mut FindImage<'_>) -> Result<Prepared> {
        // A set that will not fit is refused before its first matrix, and not once it has filled the GPU.
        let has_room = |loaded| self.require_room(self.first_bytes.saturating_sub(loaded), "the weights");
        let stream = self.new_stream()?;
        let set = WeightSet::load(&stream, &self.program, source, (&self.kernels, self.max_rows), has_room)?;
        self.require_room(0, "the weights")?;
        Resident::new(&self.gpu.context, set).map(Prepared::new)
    }

    fn adapter(&self, adapter: &Adapter) -> Result<Prepared> {
        let (image, stream) = (Image::new(&self.program, adapter)?, self.new_stream()?);
        let has_room = || self.require_room(image.bytes().len(), "an adapter");
        // The first adapter brings the workspace, so the room is measured on both sides of that.
        let kernels = has_room().and_then(|()| self.adapter_kernels(&stream))?;
        let memory = has_room().and_then(|()| DeviceMemory::new(&stream.context, image.bytes().len(), "an adapter"))?;
        stream.upload(memory.address(), image.bytes())?;
        Resident::new(&self.gpu.context, DeviceAdapter { memory, kernels }).map(Prepared::new)
    }
}
