//! Changes the weights, adapters, memory or pausing of every worker, or of none.
//!
//! The workers prepare the change, and then commit it with the cluster's next record. Once one has committed, any router
//! finds that record at its next poll, and has every other worker catch up.

use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use baton_request::Failure;
use baton_server::{ClusterRecord, LinkError, ModelChange, RESERVATION_TERM, Role, WorkerStatus};
use futures_util::future::join_all;
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::worker::WorkerHandle;

/// The pauses between a worker's tries to catch up double, from the first to the last.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LAST_PAUSE: Duration = Duration::from_secs(30);

/// One change, from its preparation to its end.
struct Attempt<'a> {
    cluster: &'a Cluster,
    id: u64,
    workers: Vec<(Arc<WorkerHandle>, WorkerStatus)>,
    record: ClusterRecord,
}

/// Returns once every worker that is up has made `change`. Gives the number of requests that are paused.
pub(crate) async fn make(cluster: Arc<Cluster>, change: ModelChange) -> Result<usize, Failure> {
    // It runs in a task, so a client that leaves does not stop it between two commits.
    let task = tokio::spawn(async move {
        let _alone = cluster.changing.lock().await;
        cluster.refresh_all().await;
        let attempt = Attempt::new(&cluster)?;
        let outcome = tokio::select! {
            outcome = attempt.run(change) => outcome,
            _ = join_all(attempt.workers.iter().map(|(worker, _)| attempt.keep_reserved(worker))) => unreachable!(),
        };
        join_all(attempt.workers.iter().map(|(worker, _)| worker.link.abandon(attempt.id))).await;
        cluster.refresh_all().await;
        outcome
    });
    task.await.unwrap_or_else(|error| Err(Failure::Unavailable(error.to_string())))
}

impl<'a> Attempt<'a> {
    /// A worker that is behind catches up afterwards. If all are, the change itself may be what they need.
    fn new(cluster: &'a Cluster) -> Result<Self, Failure> {
        let registry = cluster.registry();
        let up = || registry.entries().filter(|entry| entry.reported.healthy);
        let are_all_behind = up().all(|entry| entry.is_behind);
        let chosen = up().filter(|entry| are_all_behind || !entry.is_behind);
        let workers = Vec::from_iter(chosen.map(|entry| (Arc::clone(&entry.worker), entry.reported.clone())));
        if workers.is_empty() {
            return Err(registry.outage());
        }
        Ok(Self { cluster, id: RandomState::new().hash_one(()), workers, record: registry.record.clone() })
    }

    async fn keep_reserved(&self, worker: &WorkerHandle) -> Infallible {
        loop {
            sleep(RESERVATION_TERM / 5).await;
            let _ = worker.link.renew(self.id).await;
        }
    }

    async fn run(&self, mut change: ModelChange) -> Result<usize, Failure> {
        let weights = Vec::from_iter(self.workers.iter().map(|(_, status)| status.format.get("weights")));
        if matches!(change, ModelChange::Version { .. }) && weights.iter().any(|it| *it != weights[0]) {
            return Err(unchanged("they have different weights, which one version cannot name".into()));
        }
        let (prepared, digest) = self.prepare(&change).await?;
        change.source_mut().into_iter().for_each(|source| source.digest.clone_from(&digest));
        let statuses = Vec::from_iter(self.workers.iter().map(|(_, status)| status.clone()));
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_millis() as u64;
        let record = self.record.after(&change, &statuses, &self.cluster.link_token, now);
        self.commit(prepared, change, record).await
    }

    /// Gives the workers that are ready, and the digest of what they have loaded. One that has died is left out.
    async fn prepare(
        &self,
        change: &ModelChange,
    ) -> Result<(Vec<&(Arc<WorkerHandle>, WorkerStatus)>, Option<String>), Failure> {
        let prepare = self.workers.iter().map(|(it, _)| it.link.prepare(self.id, self.record.revision, change.clone()));
        let (mut prepared, mut digests) = (Vec::new(), Vec::new());
        for (member, outcome) in self.workers.iter().zip(join_all(prepare).await) {
            match outcome {
                Ok(digest) => {
                    prepared.push(member);
                    digests.push(digest);
                }
                Err(LinkError::Unreachable(_) | LinkError::Lost(_)) => {}
                Err(error) => return Err(unchanged(format!("{} refused: {error}", member.0.link.url()))),
            }
        }
        if let Some(other) = digests.iter().position(|digest| *digest != digests[0]) {
            let [one, other] = [0, other].map(|at| prepared[at].0.link.url());
            return Err(unchanged(format!(
                "{one} and {other} find different files at that path, or load them differently"
            )));
        }
        Ok((prepared, digests.pop().ok_or_else(|| unchanged("none answered".into()))?))
    }

    /// Prefill workers are the first to gain anything, and the last to stop, so that no hand-off fails on the way.
    async fn commit(
        &self,
        prepared: Vec<&(Arc<WorkerHandle>, WorkerStatus)>,
        change: ModelChange,
        record: ClusterRecord,
    ) -> Result<usize, Failure> {
        let stops = matches!(change, ModelChange::Pause(_) | ModelChange::Release(_) | ModelChange::UnloadAdapter(_));
        let (mut paused_requests, mut failures) = (None, Vec::new());
        for role in if stops { [Role::Decode, Role::Prefill] } else { [Role::Prefill, Role::Decode] } {
            let workers = Vec::from_iter(prepared.iter().filter(|(_, status)| status.role == role).map(|(it, _)| it));
            let commits = workers.iter().map(|worker| worker.link.commit(self.id, change.clone(), record.clone()));
            for (worker, outcome) in workers.iter().zip(join_all(commits).await) {
                match outcome {
                    Ok(requests) => *paused_requests.get_or_insert(0) += requests,
                    // It has died or restarted since it prepared.
                    Err(
                        LinkError::Unreachable(_) | LinkError::Lost(_) | LinkError::Refused(Failure::Unavailable(_)),
                    ) => {}
                    Err(error) => failures.push(format!("{} failed: {error}", worker.link.url())),
                }
            }
            if paused_requests.is_none() && !failures.is_empty() {
                return Err(unchanged(failures.join("; ")));
            }
        }
        // A worker that was lost may have committed, so the change stands even if none has said so.
        self.cluster.adopt(record);
        failures.iter().for_each(|failure| tracing::error!("{failure}; it gets no requests until it has caught up"));
        let why = "every worker was lost while it made the change; each gets it when it is back";
        paused_requests.ok_or_else(|| Failure::Unavailable(why.into()))
    }
}

fn unchanged(why: String) -> Failure {
    Failure::invalid("", format!("no worker was changed: {why}"))
}

/// Has a worker catch up whenever it is behind the cluster's record. It never returns.
pub(crate) async fn follow(cluster: &Cluster, worker: &WorkerHandle) -> Infallible {
    let mut pause = FIRST_PAUSE;
    loop {
        let mut is_behind = worker.is_behind.subscribe();
        let _ = is_behind.wait_for(|&is_behind| is_behind).await;
        let record = cluster.registry().record.clone();
        let (revision, outcome) = (record.revision, worker.link.catch_up(record).await);
        let refusal =
            if let Err(LinkError::Refused(why @ Failure::Invalid { .. })) = &outcome { Some(why) } else { None };
        cluster.edit_registry(|registry| registry.set_obstacle(worker, refusal.map(Failure::to_string)));
        cluster.refresh(worker).await;
        if outcome.is_err() {
            // A later change may remove the obstacle.
            let _ = tokio::time::timeout(pause, cluster.until(|registry| registry.record.revision > revision)).await;
        }
        pause = if refusal.is_some() { LAST_PAUSE.min(2 * pause) } else { FIRST_PAUSE };
    }
}
