//! The call with which a router charges a tenant in a worker's ledger.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Json;
use axum::extract::State;

use super::{LinkError, WorkerClient, decode};
use crate::limits::{Charge, OverLimit, RateLedger};

pub(super) const ROUTE: &str = "/internal/charge";
/// A request waits for this call, so a worker that has frozen is soon passed over.
const TIMEOUT: Duration = Duration::from_secs(1);

pub(super) async fn handle(
    State(ledger): State<Arc<RateLedger>>,
    Json(charge): Json<Charge>,
) -> Json<Result<(), OverLimit>> {
    Json(ledger.charge(&charge, Instant::now()))
}

impl WorkerClient {
    /// Applies `charge` to the worker's own ledger.
    pub async fn charge(&self, charge: &Charge) -> Result<Result<(), OverLimit>, LinkError> {
        decode(self.send(self.client.post(self.url.clone() + ROUTE).json(charge).timeout(TIMEOUT)).await?).await
    }
}
