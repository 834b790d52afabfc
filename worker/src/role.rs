//! A worker's role: what it starts as, and how draining and role switches change that.

use baton_engine::Intake;
use baton_request::Failure;
use baton_server::{Operation, Role};

/// All that differs between starting a prefill worker and a decode worker.
#[derive(Clone, Copy, Debug)]
pub struct RoleSettings {
    /// Only a prefill worker computes prompts for peers.
    pub role: Role,
    /// The default control port, used if it is free and no flag names another. 0 lets the system choose.
    pub control_port: u16,
}

/// A worker's current role, and whether it is draining.
#[derive(Clone, Copy)]
pub(crate) struct RoleState {
    pub role: Role,
    initial_role: Role,
    /// Set by `baton drain`, and cleared by `--undo`.
    is_drained: bool,
    /// Set by a signal, and never cleared.
    is_shutting_down: bool,
}

impl RoleState {
    pub fn new(role: Role) -> Self {
        Self { role, initial_role: role, is_drained: false, is_shutting_down: false }
    }

    pub fn apply(&mut self, operation: Operation) -> Result<(), Failure> {
        match operation {
            Operation::Drain => self.is_drained = true,
            Operation::Undrain => self.is_drained = false,
            // Whoever drains a worker in order to switch it wants it to serve afterwards.
            Operation::Switch(role) => (self.role, self.is_drained) = (role, false),
            Operation::AutoSwitch(_) if self.is_draining() => return Err(draining()),
            Operation::AutoSwitch(role) => self.role = role,
            Operation::Add(_) | Operation::Remove => {
                return Err(Failure::invalid("", "this is a worker, and only a router has a list of workers"));
            }
        }
        Ok(())
    }

    pub fn shut_down(&mut self) {
        self.is_shutting_down = true;
    }

    pub fn is_draining(self) -> bool {
        self.is_drained || self.is_shutting_down
    }

    pub fn is_switched(self) -> bool {
        self.role != self.initial_role
    }

    pub fn intake(self) -> Intake {
        match self.role {
            _ if self.is_draining() => Intake::Draining,
            Role::Prefill => Intake::Claims,
            Role::Decode => Intake::Fetches,
        }
    }
}

/// The refusal of a worker that is draining.
pub(crate) fn draining() -> Failure {
    Failure::Unavailable("the worker is draining".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_operators_switch_ends_a_drain() {
        let mut state = RoleState::new(Role::Decode);
        state.apply(Operation::Drain).unwrap();
        assert_eq!(state.apply(Operation::AutoSwitch(Role::Prefill)), Err(draining()));
        assert_eq!((state.role, state.intake()), (Role::Decode, Intake::Draining));
        state.apply(Operation::Switch(Role::Prefill)).unwrap();
        assert_eq!(state.intake(), Intake::Claims);
    }
}
