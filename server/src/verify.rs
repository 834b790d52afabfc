//! What `POST /verify` and `baton verify --json` report.

use serde::{Deserialize, Serialize};

use crate::Role;

/// What a verification covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VerifyScope {
    /// L1 and L2, with an audit of their page counts.
    pub memory: bool,
    /// Every object in L3.
    pub storage: bool,
}

/// What the workers behind one address found.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VerifyReport {
    /// Whether every worker answered, and none found a fault.
    pub sound: bool,
    /// In the order of [`ClusterStatus`](crate::ClusterStatus).
    pub workers: Vec<WorkerVerifyReport>,
}

impl From<Vec<WorkerVerifyReport>> for VerifyReport {
    fn from(workers: Vec<WorkerVerifyReport>) -> Self {
        Self { sound: workers.iter().all(|worker| worker.faults.is_empty()), workers }
    }
}

/// What one worker found.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct WorkerVerifyReport {
    /// Its HTTP address.
    pub url: String,
    /// Its role.
    pub role: Role,
    /// Pages checked in L1.
    pub device_pages: usize,
    /// Pages checked in L2.
    pub host_pages: usize,
    /// Its L3, and the host that it sees it from.
    pub store: Option<String>,
    /// Objects checked there. Of the workers that name one store, only the first checks it.
    pub storage_objects: Option<u64>,
    /// Objects there that were left unchecked: they are in a later format, or too large. They are no fault.
    #[serde(default)]
    pub storage_passed_over: u64,
    /// What was damaged, does not add up, or could not be checked. Only the last kind says `not checked: `.
    pub faults: Vec<String>,
}
