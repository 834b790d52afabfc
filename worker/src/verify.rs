//! Checks a worker's cache on request.

use baton_engine::Engine;
use baton_request::Failure;
use baton_server::{VerifyScope, WorkerVerifyReport};
use baton_storage::{Location, Scrubbed};
use tokio::sync::Mutex;

pub(crate) struct Verifier {
    store: Option<Location>,
    /// Scrubs take turns, so that asking often cannot load the store many times over.
    scrubbing: Mutex<()>,
}

impl Verifier {
    pub fn new(store: Option<Location>) -> Self {
        Self { store, scrubbing: Mutex::default() }
    }

    pub async fn verify(&self, engine: &Engine, scope: VerifyScope) -> Result<WorkerVerifyReport, Failure> {
        // One name can mean different stores on different hosts.
        let host = baton_daemon::host_name().unwrap_or_else(|| "this host".into());
        let store = self.store.as_ref().map(|store| format!("{store} from {host}"));
        let mut report = WorkerVerifyReport { store, ..WorkerVerifyReport::default() };
        if scope.memory {
            let found = engine.verify().await?;
            ([report.device_pages, report.host_pages], report.faults) = (found.checked, found.faults);
        }
        let Some(store) = self.store.as_ref().filter(|_| scope.storage) else { return Ok(report) };
        let _turn = self.scrubbing.lock().await;
        match baton_storage::scrub(store).await {
            Ok(Scrubbed { sound, damaged, passed_over }) => {
                report.storage_objects = Some(sound + damaged);
                report.storage_passed_over = passed_over;
                report.faults.extend((damaged > 0).then(|| format!("damaged objects removed from L3: {damaged}")));
            }
            Err(error) => report.faults.push(format!("L3 was not checked: {error}")),
        }
        Ok(report)
    }
}
