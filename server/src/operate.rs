//! Draining and role switches, as a [`Service`](crate::Service) is asked for them and reports them.

use serde::{Deserialize, Serialize};

use crate::Role;

/// A change to what a worker takes on. Work in progress goes on under any of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Operation {
    /// Take no new work.
    Drain,
    /// Take work again.
    Undrain,
    /// Serve in this role.
    Switch(Role),
}

/// What an [`Operation`] did to one worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OperationResult {
    /// The worker's URL, as in its status.
    pub url: String,
    /// Its role before.
    pub old_role: Role,
    /// Its role after.
    pub new_role: Role,
    /// Whether it is draining now.
    pub draining: bool,
}
