//! The state that all HTTP handlers share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_request::Failure;
use serde_json::{Map, Value};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::journal::Journal;
use crate::limits::{Charge, OverLimit, RateLedger};
use crate::model::ModelSlot;
use crate::store::{ResponseKey, ResponseRecord, ResponseStore, StoreCall};
use crate::usage::Accounts;
use crate::{Keys, Options, Service, Traces};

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
    /// A worker's count of what tenants have used. A router's stays empty.
    pub ledger: Arc<RateLedger>,
    pub accounts: Accounts,
    pub keys: Keys,
    pub traces: Option<Traces>,
    /// A permit for each choice that may be in progress, and the number of permits in all.
    permits: (Arc<Semaphore>, usize),
}

impl Frontend {
    pub fn new(service: Arc<dyn Service>, options: Options) -> Self {
        let Options { keys, limits, sglang_metrics, incremental_streaming, launch, traces, .. } = options;
        Self {
            service,
            model: ModelSlot::default(),
            journal: Journal::default(),
            launch,
            sglang_metrics,
            incremental_streaming,
            keep_alive: limits.client_timeout / 5,
            responses: Arc::new(ResponseStore::new(limits.stored_response_bytes)),
            ledger: Arc::default(),
            accounts: Accounts::new(keys.tenants.as_deref()),
            keys,
            traces,
            permits: (Arc::new(Semaphore::new(limits.choices)), limits.choices),
        }
    }

    /// Uses a worker's own store of responses, or those of a router's workers.
    pub async fn store(&self, key: &ResponseKey, call: StoreCall) -> Result<Option<ResponseRecord>, Failure> {
        if self.service.is_worker() { Ok(self.responses.call(key, call)) } else { self.service.store(key, call).await }
    }

    /// Charges a tenant in a worker's own ledger, or in those of a router's workers.
    pub async fn charge(&self, charge: &Charge) -> Result<(), OverLimit> {
        if self.service.is_worker() {
            self.ledger.charge(charge, Instant::now())
        } else {
            self.service.charge(charge).await
        }
    }

    pub fn free_permits(&self) -> usize {
        self.permits.0.available_permits()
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
