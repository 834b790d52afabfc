//! Runs a program one row and one value at a time. It defines what each operation computes on a CPU.

mod latent;
mod matrix;
mod ops;
mod weights;

use std::sync::Arc;

use baton_batch::{AdapterId, Batch, Chunk, Input, WeightsId};
use baton_hicache::{HostArena, KvMemory, PerGroup};
use baton_program::{BufferId, Op, Program, Route, RouteStore, Split, WeightSource};
use baton_request::{Scored, TokenId};

use self::matrix::Matrix;
use self::ops::{Row, Step};
use self::weights::{LowRanks, ReferenceLoader, Weights};
use super::arithmetic::NUMERICS;
use super::delta_rule;
use crate::backend::wait_for_params;
use crate::loader::Installed;
use crate::{Backend, BackendError, Capacity, LayersDone, Loader, Prepared, ProcessGroup, StepDone};

/// The back end that the others are tested against. It runs a whole model as a lone rank, and is far too slow to serve.
pub struct Reference {
    program: Arc<Program>,
    capacity: Capacity,
    ops: Vec<Op>,
    weights: Installed<WeightsId, Weights>,
    adapters: Installed<AdapterId, LowRanks>,
    arenas: Vec<Arc<HostArena>>,
    /// The tokens that the last step gave.
    sampled: Vec<TokenId>,
    /// Each of that step's rows of each buffer.
    last_rows: Vec<Vec<Vec<f32>>>,
    /// The values that buffers start the next step with.
    written: Vec<(BufferId, Vec<f32>)>,
}

impl Reference {
    /// Loads the weights.
    pub fn new(program: Program, weights: &dyn WeightSource, capacity: Capacity) -> Result<Self, BackendError> {
        program.check()?;
        if program.split != Split::WHOLE {
            return Err(BackendError::Unsupported("the reference runs only a lone rank".to_owned()));
        }
        Ok(Self {
            ops: program.ops.clone(),
            weights: Installed::first(Weights::load(&program, weights)?),
            adapters: Installed::none(),
            program: program.into(),
            capacity,
            arenas: Vec::new(),
            sampled: Vec::new(),
            last_rows: Vec::new(),
            written: Vec::new(),
        })
    }

    fn run(&mut self, batch: &Batch, mut progress: LayersDone) -> Result<Vec<Scored>, BackendError> {
        let (program, pages) = (&*self.program, self.arenas.iter().map(|arena| arena.pages()));
        self.capacity.validate(batch, program, pages, self.sampled.len())?;
        let (Weights { matrices, vectors }, written) =
            (self.weights.get(batch.weights)?, std::mem::take(&mut self.written));
        let chunks = batch.chunks.iter().zip(self.adapters.of_chunks(batch)?);
        wait_for_params(batch, program)?;
        let mut rows: Vec<Row<'_>> = chunks.flat_map(|(chunk, adapter)| self.rows(chunk, adapter)).collect();
        for (buffer, values) in written {
            let values = values.chunks_exact(program.width(buffer));
            rows.iter_mut().zip(values).for_each(|(row, values)| row.buffers[buffer.0] = values.to_vec());
        }
        let (step, mut scored) = (Step { program, matrices, vectors, arenas: &self.arenas }, Vec::new());
        for op in &self.ops {
            if let Op::DeltaRule(rule) = op {
                let mut buffers: Vec<_> = rows.iter_mut().map(|row| &mut row.buffers).collect();
                // SAFETY: the batch is valid, and the step has the back end to itself.
                unsafe { delta_rule::run(rule, program, vectors, &self.arenas[rule.group], batch, &mut buffers) };
            } else {
                scored.extend(rows.iter_mut().filter_map(|row| step.apply(op, row)));
            }
            let finish = |group: usize, layer| {
                for write in batch.trailer_writes.iter().filter(|write| write.pages[group].is_real()) {
                    step.heads(group, layer).for_each(|head| head.finish(write.pages[group], write));
                }
            };
            match *op {
                Op::LatentStore(ref store) => store.keys().for_each(|key| finish(key.group, store.layer)),
                Op::RopeStore { group, layer, .. }
                | Op::Route(Route { store: Some(RouteStore { group, layer }), .. }) => {
                    finish(group, layer);
                }
                _ => {}
            }
            program.layer_finished_by(op).into_iter().for_each(|layer| progress(layer + 1));
        }
        self.last_rows = rows.into_iter().map(|row| row.buffers).collect();
        Ok(scored)
    }

    fn rows<'a>(&self, chunk: &'a Chunk, adapter: Option<&'a LowRanks>) -> Vec<Row<'a>> {
        let tokens = match &chunk.input {
            Input::Known(tokens) | Input::Speculative { tokens, .. } => tokens.as_slice(),
            Input::SampledBy { index } => &[self.sampled[*index as usize]],
        };
        let buffers = || self.program.buffers.iter().map(|buffer| vec![0.0; buffer.columns.width()]).collect();
        let row = |(position, &token)| Row { chunk, adapter, position, token, buffers: buffers() };
        (chunk.start as usize..).zip(tokens).map(row).collect()
    }
}

impl Backend for Reference {
    fn numerics(&self) -> String {
        NUMERICS.to_owned()
    }

    fn describe(&self) -> String {
        "the scalar reference".to_owned()
    }

    fn weight_bytes(&self) -> usize {
        self.weights.iter().flat_map(|weights| &weights.matrices).map(Matrix::bytes).sum()
    }

    fn allocate_kv(&mut self, pages: &[usize]) -> Result<PerGroup<Arc<dyn KvMemory>>, BackendError> {
        let specs = self.program.cache_specs(self.capacity.page_tokens);
        let arenas =
            specs.into_iter().zip(pages).map(|(spec, &pages)| HostArena::new(spec.layout, pages).map(Arc::new));
        self.arenas = arenas.collect::<Result<_, _>>().map_err(|error| BackendError::OutOfMemory(error.to_string()))?;
        Ok(self.arenas.iter().map(|arena| Arc::clone(arena) as Arc<dyn KvMemory>).collect())
    }

    fn join(&mut self, _: ProcessGroup) -> Result<(), BackendError> {
        unreachable!("a lone rank joins no process group")
    }

    fn loader(&self) -> Arc<dyn Loader> {
        Arc::new(ReferenceLoader(Arc::clone(&self.program)))
    }

    fn install_weights(&mut self, id: WeightsId, weights: Prepared) -> Result<(), BackendError> {
        self.weights.install(id, weights)
    }

    fn install_adapter(&mut self, id: AdapterId, adapter: Prepared) -> Result<(), BackendError> {
        self.adapters.install(id, adapter)
    }

    fn remove_weights(&mut self, id: WeightsId) -> Option<Prepared> {
        self.weights.remove(id)
    }

    fn remove_adapter(&mut self, id: AdapterId) -> Option<Prepared> {
        self.adapters.remove(id)
    }

    fn select_ops(&mut self, indices: &[usize]) {
        self.ops = indices.iter().map(|&index| self.program.ops[index].clone()).collect();
    }

    fn read(&self, buffer: BufferId, rows: usize) -> Result<Vec<f32>, BackendError> {
        Ok(self.last_rows[..rows].iter().flat_map(|row| &row[buffer.0]).copied().collect())
    }

    fn write(&mut self, buffer: BufferId, values: &[f32]) -> Result<(), BackendError> {
        self.written.push((buffer, values.to_vec()));
        Ok(())
    }

    fn step(&mut self, batch: &Batch, progress: LayersDone, done: StepDone) {
        let scored = self.run(batch, progress);
        self.sampled = scored.iter().flatten().map(|scored| scored.id).collect();
        done(scored);
    }
}
