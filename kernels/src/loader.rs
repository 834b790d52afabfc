//! Weights and adapters that are loaded while steps run, and then installed between two of them.

use std::any::Any;
use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt;

use baton_batch::{AdapterId, Batch, WeightsId};
use baton_program::{Adapter, WeightSource};

use crate::BackendError;
pub(crate) use crate::FindImage;
use crate::error::bad_batch;

/// Does the slow work of loading for one back end, on any thread, while that back end runs steps. If the result does not
/// fit in memory, the error is [`BackendError::OutOfMemory`], and the back end is unharmed.
pub trait Loader: Send + Sync {
    /// Reads and packs the tensors of the back end's program from `source`. Only the CPU back end calls `image`.
    fn weights(&self, source: &dyn WeightSource, image: &mut FindImage<'_>) -> Result<Prepared, BackendError>;

    /// Checks and packs an adapter that was made for the back end's program. It works with any set of weights.
    fn adapter(&self, adapter: &Adapter) -> Result<Prepared, BackendError>;
}

/// A set of weights or an adapter, for the back end whose [`Loader`] made it. Dropping it frees it, which can be slow.
pub struct Prepared(Box<dyn Any + Send>);

impl Prepared {
    pub(crate) fn new(loaded: impl Any + Send) -> Self {
        Self(Box::new(loaded))
    }
}

impl fmt::Debug for Prepared {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Prepared")
    }
}

/// The sets of weights, or the adapters, that a back end has.
pub(crate) struct Installed<Id, T>(BTreeMap<Id, T>);

impl<Id: Copy + Ord + fmt::Debug, T: Any + Send> Installed<Id, T> {
    pub fn none() -> Self {
        Self(BTreeMap::new())
    }

    pub fn install(&mut self, id: Id, prepared: Prepared) -> Result<(), BackendError> {
        let refusal = |why| BackendError::Unsupported(format!("{id:?} cannot be installed: {why}"));
        let Entry::Vacant(entry) = self.0.entry(id) else { return Err(refusal("the id is in use")) };
        entry.insert(*prepared.0.downcast().map_err(|_| refusal("it was prepared as something else"))?);
        Ok(())
    }

    pub fn remove(&mut self, id: Id) -> Option<Prepared> {
        self.0.remove(&id).map(Prepared::new)
    }

    /// The error is that of a step which names `id`.
    pub fn get(&self, id: Id) -> Result<&T, BackendError> {
        self.0.get(&id).ok_or_else(|| bad_batch(format!("{id:?} is not installed")))
    }

    pub fn iter(&self) -> impl Iterator<Item = &T> {
        self.0.values()
    }
}

impl<T> Installed<WeightsId, T> {
    /// What a back end starts with.
    pub fn first(weights: T) -> Self {
        Self([(WeightsId::default(), weights)].into())
    }
}

impl<T: Any + Send> Installed<AdapterId, T> {
    /// The adapter of each chunk of `batch`.
    pub fn of_chunks(&self, batch: &Batch) -> Result<Vec<Option<&T>>, BackendError> {
        batch.chunks.iter().map(|chunk| chunk.adapter.map(|id| self.get(id)).transpose()).collect()
    }
}
