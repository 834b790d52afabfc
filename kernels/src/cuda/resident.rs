//! Weights and adapters that may be dropped on any thread while the steps that read them are still in flight.

use std::any::Any;
use std::fmt::Debug;
use std::ops::Deref;
use std::sync::Arc;

use super::driver::{Context, Event, Result, Stream};
use crate::loader::Installed;
use crate::{BackendError, Prepared};

/// A set of weights or an adapter. Dropping it waits for the steps that were issued before it was removed, because the
/// driver does not promise that freeing memory does.
pub(super) struct Resident<T> {
    value: T,
    context: Arc<Context>,
    removed: Event,
}

impl<T> Resident<T> {
    pub fn new(context: &Arc<Context>, value: T) -> Result<Self> {
        Ok(Self { value, context: context.clone(), removed: Event::new(context)? })
    }
}

impl<T> Deref for Resident<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> Drop for Resident<T> {
    fn drop(&mut self) {
        // Only a device that has failed refuses, and that runs nothing more.
        let _ = self.context.bind().and_then(|()| self.removed.wait());
    }
}

/// Installs `prepared` for the back end whose steps run on `stream`.
pub(super) fn install<Id: Copy + Ord + Debug, T: Any + Send>(
    installed: &mut Installed<Id, Resident<T>>,
    stream: &Stream,
    id: Id,
    prepared: Prepared,
) -> Result<()> {
    installed.install(id, prepared)?;
    // Each back end opens a `Context` of its own. Another's weights could make a kernel fault, which would end the GPU's use.
    if Arc::ptr_eq(&installed.get(id)?.context, &stream.context) {
        return Ok(());
    }
    installed.remove(id);
    Err(BackendError::Unsupported(format!("{id:?} cannot be installed: it was prepared for another back end")))
}

/// Takes out `id`, which the steps so far on `stream` may read.
pub(super) fn remove<Id: Copy + Ord + Debug, T: Any + Send>(
    installed: &mut Installed<Id, Resident<T>>,
    stream: &Stream,
    id: Id,
) -> Option<Prepared> {
    let removed = &installed.get(id).ok()?.removed;
    // As in `drop`. The next step reports the failure.
    let _ = stream.context.bind().and_then(|()| stream.record(removed));
    installed.remove(id)
}
