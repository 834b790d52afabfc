//! The state that all HTTP handlers share.

use std::sync::Arc;

use baton_request::Failure;
use serde_json::{Map, Value};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Service;
use crate::journal::Journal;
use crate::model::ModelSlot;

pub(crate) struct Frontend {
    pub service: Arc<dyn Service>,
    pub model: ModelSlot,
    pub journal: Journal,
    pub launch: Map<String, Value>,
    pub sglang_metrics: bool,
    /// A permit for each choice that may be in progress, and the number of permits in all.
    permits: (Arc<Semaphore>, usize),
}

impl Frontend {
    pub fn new(
        service: Arc<dyn Service>,
        launch: Map<String, Value>,
        sglang_metrics: bool,
        max_choices: usize,
    ) -> Self {
        let permits = (Arc::new(Semaphore::new(max_choices)), max_choices);
        Self { service, model: ModelSlot::default(), journal: Journal::default(), launch, sglang_metrics, permits }
    }

    /// Counts `choices` against `--max-concurrent-requests` until the permit is dropped.
    pub fn acquire_permits(&self, choices: u32) -> Result<OwnedSemaphorePermit, Failure> {
        let (free, most) = &self.permits;
        Arc::clone(free).try_acquire_many_owned(choices).map_err(|_| {
            let limit = format!("the server answers {most} choices at once (--max-concurrent-requests)");
            if choices as usize > *most {
                Failure::invalid("n", format!("{limit}, but the request has {choices}"))
            } else {
                Failure::Overloaded(format!("{limit}, and is full"))
            }
        })
    }
}
