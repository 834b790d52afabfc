//! A worker's part in a change to the whole cluster, and the calls with which a router makes one.
//!
//! A router has every worker prepare the change, which alters nothing that is served, and only then commit it. Preparing
//! reserves the worker, so two routers never change it at once.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::{Extension, Json};
use baton_request::Failure;
use serde::{Deserialize, Serialize};

use super::{LinkError, Refusal, WorkerClient, decode};
use crate::{ClusterRecord, ModelChange, Service};

pub(super) const ROUTE: &str = "/internal/change";
/// How long a worker stays reserved after its router last renewed the reservation.
pub const RESERVATION_TERM: Duration = Duration::from_secs(5);

/// Each names its attempt by a random number.
#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    /// `revision` is the latest that the router knows.
    Prepare {
        attempt: u64,
        revision: u64,
        change: ModelChange,
    },
    Renew(u64),
    Abandon(u64),
    Commit(u64, ModelChange, ClusterRecord),
    CatchUp(ClusterRecord),
}

/// What came of a call.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Reply {
    digest: Option<String>,
    paused_requests: usize,
}

#[derive(Default)]
pub(super) struct Participant {
    standing: Mutex<Standing>,
    /// Held while the worker changes, so that its record follows its changes in order.
    changing: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Standing {
    record: ClusterRecord,
    /// The attempt that has reserved the worker, and until when.
    reservation: Option<(u64, Instant)>,
}

impl Standing {
    fn reserved_by(&self) -> Option<u64> {
        self.reservation.filter(|&(_, until)| Instant::now() < until).map(|(attempt, _)| attempt)
    }

    fn reserve(&mut self, attempt: u64) {
        self.reservation = Some((attempt, Instant::now() + RESERVATION_TERM));
    }

    fn is_for(&self, attempt: u64) -> bool {
        self.reservation.is_some_and(|(holder, _)| holder == attempt)
    }
}

fn conflict() -> Failure {
    Failure::Unavailable("another change is in progress; ask again when it has ended".into())
}

impl Participant {
    fn standing(&self) -> MutexGuard<'_, Standing> {
        self.standing.lock().expect("nothing panics under this lock")
    }

    /// The revision of its record, and whether it is reserved for the next.
    pub fn revision(&self) -> (u64, bool) {
        let standing = self.standing();
        (standing.record.revision, standing.reserved_by().is_some())
    }

    async fn take(&self, call: Call, service: &dyn Service) -> Result<Reply, Failure> {
        match call {
            Call::Prepare { attempt, revision, change } => {
                self.reserve(attempt, revision)?;
                return Ok(Reply { digest: service.prepare(change).await?, ..Reply::default() });
            }
            Call::Renew(attempt) => {
                let mut standing = self.standing();
                standing.is_for(attempt).then(|| standing.reserve(attempt));
            }
            Call::Abandon(attempt) if self.standing().is_for(attempt) => {
                service.discard().await;
                self.standing().reservation.take_if(|(holder, _)| *holder == attempt);
            }
            Call::Abandon(_) => {}
            Call::Commit(attempt, change, record) => {
                let _alone = self.changing.lock().await;
                // It may have restarted since it prepared, or have been taken over after a long freeze.
                if !self.standing().is_for(attempt) {
                    return Err(conflict());
                }
                let paused_requests = service.change(change).await?;
                // A worker that was behind has more to do. If it cannot, it stays behind, and its router finds out why.
                let is_next = self.revision().0 == record.parent;
                let is_in_line = is_next || follow(&record, service).await.is_ok();
                let mut standing = self.standing();
                standing.reservation = None;
                is_in_line.then(|| standing.record = record);
                return Ok(Reply { paused_requests, ..Reply::default() });
            }
            Call::CatchUp(record) => self.catch_up(record, service).await?,
        }
        Ok(Reply::default())
    }

    fn reserve(&self, attempt: u64, revision: u64) -> Result<(), Failure> {
        let mut standing = self.standing();
        if standing.reserved_by().is_some() || standing.record.revision > revision {
            return Err(conflict());
        }
        standing.reserve(attempt);
        Ok(())
    }

    async fn catch_up(&self, record: ClusterRecord, service: &dyn Service) -> Result<(), Failure> {
        let _alone = self.changing.lock().await;
        match self.revision() {
            (revision, _) if revision >= record.revision => return Ok(()),
            (_, true) => return Err(conflict()),
            _ => self.standing().reservation = None,
        }
        follow(&record, service).await?;
        self.standing().record = record;
        Ok(())
    }
}

/// Makes the changes that the worker lacks, if `record` binds it.
async fn follow(record: &ClusterRecord, service: &dyn Service) -> Result<(), Failure> {
    let worker = service.status().await.workers.pop().filter(|it| it.architecture == record.architecture);
    for change in worker.map(|it| record.changes_for(&it)).unwrap_or_default() {
        service.change(change).await?;
    }
    Ok(())
}

pub(super) async fn record(Extension(participant): Extension<Arc<Participant>>) -> Json<ClusterRecord> {
    Json(participant.standing().record.clone())
}

/// The call runs in a task, so a router that dies leaves no change half made.
pub(super) async fn handle(
    State(service): State<Arc<dyn Service>>,
    Extension(participant): Extension<Arc<Participant>>,
    Json(call): Json<Call>,
) -> Result<Json<Reply>, Refusal> {
    let task = tokio::spawn(async move { participant.take(call, &*service).await });
    task.await.unwrap_or_else(|error| Err(Failure::Unavailable(error.to_string()))).map(Json).map_err(Refusal)
}

impl WorkerClient {
    /// The worker's copy of the record.
    pub async fn record(&self) -> Result<ClusterRecord, LinkError> {
        decode(self.get(ROUTE).await?).await
    }

    /// Reserves the worker for `attempt`, and has it load what `change` needs. Gives the digest of that.
    pub async fn prepare(&self, attempt: u64, revision: u64, change: ModelChange) -> Result<Option<String>, LinkError> {
        Ok(self.call(Call::Prepare { attempt, revision, change }).await?.digest)
    }

    /// Keeps the worker reserved for another [`RESERVATION_TERM`].
    pub async fn renew(&self, attempt: u64) -> Result<(), LinkError> {
        self.post(ROUTE, &Call::Renew(attempt)).await.map(drop)
    }

    /// Ends the reservation and frees what was prepared, if `attempt` still has it.
    pub async fn abandon(&self, attempt: u64) -> Result<(), LinkError> {
        self.post(ROUTE, &Call::Abandon(attempt)).await.map(drop)
    }

    /// Has the worker make the change that it prepared, and keep `record`. Gives the number of its paused requests.
    pub async fn commit(&self, attempt: u64, change: ModelChange, record: ClusterRecord) -> Result<usize, LinkError> {
        Ok(self.call(Call::Commit(attempt, change, record)).await?.paused_requests)
    }

    /// Returns once the worker is as `record` says.
    pub async fn catch_up(&self, record: ClusterRecord) -> Result<(), LinkError> {
        self.call(Call::CatchUp(record)).await.map(drop)
    }

    async fn call(&self, call: Call) -> Result<Reply, LinkError> {
        self.post_patiently(ROUTE, &call).await
    }
}
