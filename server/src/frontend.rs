//! The state that all HTTP handlers share.

use std::sync::Arc;
use std::time::Duration;

use baton_request::Failure;
use serde_json::{Map, Value};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::journal::Journal;
use crate::model::ModelSlot;
use crate::store::{ResponseKey, ResponseRecord, ResponseStore, StoreCall};
use crate::{ClientLimits, Service};

pub(crate) struct Frontend {
    pub service: Arc<dyn Service>,
    pub model: ModelSlot,
    pub journal: Journal,
    pub launch: Map<String, Value>,
    pub sglang_metrics: bool,
    pub incremental_streaming: bool,
    /// How long a stream that has keep-alive events may be silent.
    pub keep_alive: Duration,
    /// A worker's stored responses. A router's stays empty.
    pub responses: Arc<ResponseStore>,
    /// A permit for each choice that may be in progress, and the number of permits in all.
    permits: (Arc<Semaphore>, usize),
}

impl Frontend {
    pub fn new(
        service: Arc<dyn Service>,
        launch: Map<String, Value>,
        sglang_metrics: bool,
        incremental_streaming: bool,
        limits: ClientLimits,
    ) -> Self {
        Self {
            service,
            model: ModelSlot::default(),
            journal: Journal::default(),
            launch,
            sglang_metrics,
            incremental_streaming,
            keep_alive: limits.client_timeout / 5,
            responses: Arc::new(ResponseStore::new(limits.stored_response_bytes)),
            permits: (Arc::new(Semaphore::new(limits.choices)), limits.choices),
        }
    }

    /// Uses a worker's own store of responses, or those of a router's workers.
    pub async fn store(&self, key: &ResponseKey, call: StoreCall) -> Result<Option<ResponseRecord>, Failure> {
        if self.service.is_worker() { Ok(self.responses.call(key, call)) } else { self.service.store(key, call).await }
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
