//! A worker's copy of the [`Roster`], and the call with which a router exchanges its own for it.

use std::sync::{Arc, Mutex};

use axum::{Extension, Json};

use super::{LinkError, WorkerClient, decode};
use crate::Roster;

pub(super) const ROUTE: &str = "/internal/roster";

/// The roster and its digest, which every status poll asks for.
#[derive(Default)]
pub(super) struct RosterCopy(Mutex<(Roster, u64)>);

impl RosterCopy {
    pub fn digest(&self) -> u64 {
        self.0.lock().expect("nothing panics under this lock").1
    }
}

pub(super) async fn handle(Extension(copy): Extension<Arc<RosterCopy>>, Json(theirs): Json<Roster>) -> Json<Roster> {
    let (roster, digest) = &mut *copy.0.lock().expect("nothing panics under this lock");
    roster.merge(theirs);
    *digest = roster.digest();
    Json(roster.clone())
}

impl WorkerClient {
    /// Merges `roster` into the worker's copy, and returns that copy.
    pub async fn exchange_roster(&self, roster: &Roster) -> Result<Roster, LinkError> {
        decode(self.post(ROUTE, roster).await?).await
    }
}
