//! Decides each step of one worker. It is a pure state machine: [`Event`]s in, [`Action`]s out, no I/O and no clock.
//!
//! - A sequence is its tokens and how many have KV. There is no prefill phase and no decode phase, and a role is data on
//!   a sequence: its KV is computed here or pulled from a peer, and it ends in an answer or in an export.
//! - Requests, steps, reads and exports each hold their own lease. Ending a request releases its lease and issues no
//!   more work for it, and that is the whole abort path. A timeout starts a fence; it never frees a page.
//! - Every rank gets the same numbered [`Order`]s, and an operation ends when all have reported. Each checks them
//!   against its own [`ConsensusChecker`] first.
//! - Nothing that a sequence computes is shared, and no first token is sent, until the pages that it read have been checked.
//! - Whatever goes wrong with a tier, a peer or a hand-off, the worker computes the prompt itself, and the answer is the same.

mod answer;
mod api;
mod backup;
mod canary;
mod checks;
mod consensus;
mod exports;
mod imports;
mod late;
mod partial;
mod pause;
mod policies;
mod queue;
mod ranks;
mod restore;
mod scheduler;
mod sequence;
mod steps;
mod worker;

pub use api::{Action, Config, Counters, Event, Intake, RequestId, Stats, Tick};
pub use canary::{CanaryConfig, CanaryMode, VerifyReport};
pub use consensus::{ConsensusChecker, Divergence, Order};
pub use policies::{Policies, PrefetchPolicy, SchedulePolicy, WritePolicy};
pub use ranks::{Command, CommandId, Outcome, PageCopy, Report};
pub use scheduler::Scheduler;
