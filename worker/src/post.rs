//! What a worker takes on: its role, and whether it is draining.

use baton_engine::Intake;
use baton_server::{Operation, Role};

#[derive(Clone, Copy)]
pub(crate) struct Post {
    pub role: Role,
    first_role: Role,
    /// By the operator, who can undo it.
    is_drained: bool,
    /// By a signal, for good.
    is_leaving: bool,
}

impl Post {
    pub fn new(role: Role) -> Self {
        Self { role, first_role: role, is_drained: false, is_leaving: false }
    }

    pub fn apply(&mut self, operation: Operation) {
        match operation {
            Operation::Drain => self.is_drained = true,
            Operation::Undrain => self.is_drained = false,
            // Whoever drains a worker in order to switch it wants it to serve afterwards.
            Operation::Switch(role) => (self.role, self.is_drained) = (role, false),
        }
    }

    pub fn leave(&mut self) {
        self.is_leaving = true;
    }

    pub fn is_draining(self) -> bool {
        self.is_drained || self.is_leaving
    }

    pub fn is_switched(self) -> bool {
        self.role != self.first_role
    }

    pub fn intake(self) -> Intake {
        match self.role {
            _ if self.is_draining() => Intake::Draining,
            Role::Prefill => Intake::Claims,
            Role::Decode => Intake::Fetches,
        }
    }
}
