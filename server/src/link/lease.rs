//! The lease that lets one router at a time switch roles. Routers never talk to each other, so workers keep it.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::{Extension, Json};

use super::{LinkError, WorkerClient, decode};

pub(super) const ROUTE: &str = "/internal/lease";
/// How long a router keeps the lease after it last asked for it.
const TERM: Duration = Duration::from_secs(10);

/// The router that holds the lease, and until when.
#[derive(Default)]
pub(super) struct Lease(Mutex<Option<(u64, Instant)>>);

impl Lease {
    fn take(&self, router: u64, now: Instant) -> bool {
        let mut held = self.0.lock().expect("nothing panics under this lock");
        let is_free = held.is_none_or(|(holder, until)| holder == router || until <= now);
        if is_free {
            *held = Some((router, now + TERM));
        }
        is_free
    }
}

pub(super) async fn handle(Extension(lease): Extension<Arc<Lease>>, Json(router): Json<u64>) -> Json<bool> {
    Json(lease.take(router, Instant::now()))
}

impl WorkerClient {
    /// Takes or renews the worker's lease for `router`, a random number. Returns false if another router holds it.
    pub async fn take_lease(&self, router: u64) -> Result<bool, LinkError> {
        decode(self.post(ROUTE, &router).await?).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_router_gets_the_lease_only_a_term_after_its_holder_last_asked() {
        let (lease, start) = (Lease::default(), Instant::now());
        let asks = [(1, 0), (2, 9), (1, 9), (2, 18), (2, 19), (1, 19)];
        let granted = asks.map(|(router, second)| lease.take(router, start + Duration::from_secs(second)));
        assert_eq!(granted, [true, false, true, false, true, false]);
    }
}
