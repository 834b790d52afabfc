//! Decides each step of one worker. It is a pure state machine: [`Event`]s in, [`Action`]s out, no I/O and no clock.
//!
//! - A sequence is its tokens and how many have KV. There is no prefill phase and no decode phase, and a role is data on
//!   a sequence: its KV is computed here or pulled from a peer, and it ends in an answer or in an export.
//! - Requests, steps, reads and exports each hold their own lease. Ending a request releases its lease and issues no
//!   more work for it, and that is the whole abort path. A timeout starts a fence; it never frees a page.
//! - Every rank gets the same numbered [`Order`]s, and a command ends when all have reported. Each rank puts them through
//!   its own [`ConsensusChecker`] first.
//! - Nothing that a sequence computes is shared, and no first token is sent, until the pages that it read have been checked.
//! - A step runs under one set of weights, and no page or answer mixes two. An answer that a pause lets change its weights is
//!   computed again under the new ones.
//! - Whatever goes wrong with a tier, a peer or a hand-off, the worker computes the prompt itself, and the answer is the same.
//!
//! [`Scheduler`] only routes events. Each of its parts owns its state, and is lent to the calls that need it:
//!
//! | Part | Owns |
//! |---|---|
//! | `Queue` | The sequences, waiting and running, and what each tenant has been served |
//! | `Variants` | The weights and adapters that the ranks have |
//! | `Admission` | The choice of who runs next |
//! | `Steps` | The forward passes in flight, and which drafts they check |
//! | `CacheManager` | L1 and L2, with the backups and checks in flight |
//! | `Imports`, `Exports` | The two ends of hand-offs and peer fetches |
//! | `Canary` | The sweep over cached pages |
//! | `Outbox` | Actions, counters, and the commands that ranks have yet to finish |

mod admission;
mod answer;
mod cache;
mod canary;
mod catalog;
mod command;
mod config;
mod consensus;
mod draft_job;
mod drafts;
mod event;
mod exports;
mod ids;
mod imports;
mod outbox;
mod partial;
mod pending;
mod policies;
mod preemption;
mod queue;
mod restore;
mod running;
mod scheduler;
mod sequence;
mod stats;
mod steps;
mod tenants;

pub use catalog::{Adapter, Catalog, Epoch, Loadable};
pub use command::{Command, CommandId, Divergence, MemoryCommand, Order, Outcome, PageCopy, Report};
pub use config::{CanaryConfig, CanaryMode, Config, DraftModelConfig, Intake, RoutesConfig, SpeculationConfig};
pub use consensus::ConsensusChecker;
pub use draft_job::{CONFIDENCE_CLASSES, DraftJob};
pub use event::{Action, Event};
pub use ids::{RequestId, Tick};
pub use policies::{Policies, PrefetchPolicy, PriorityPolicy, SchedulePolicy, WritePolicy};
pub use scheduler::Scheduler;
pub use stats::{Counters, Stats, VerifyReport};
