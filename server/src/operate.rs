//! Draining, role switches and changes to the list of workers, as a [`Service`](crate::Service) is asked for them and reports them.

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
    /// Serve in this role, unless it is draining. `--auto-roles` asks for this.
    AutoSwitch(Role),
    /// For a router: use this worker, which was started in this role.
    Add(Role),
    /// For a router: move this worker's requests, and then forget it.
    Remove,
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
