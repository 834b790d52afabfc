//! The HTTP frontend: text and JSON on one side, a [`Service`] on the other. Routers and workers serve the same routes.
//!
//! - A request is checked whole, every prompt of a batch, before any of it reaches the service.
//! - The status line waits for the service's first event, so a refusal is an HTTP error and not a broken stream. Only a
//!   stream that must be kept alive begins sooner.
//! - Streamed and whole replies are views of the same state, so joined deltas equal the whole reply.
//! - A client that leaves drops its [`Events`], and so does `/abort_request`. There is no other abort.
//! - All work for a client counts against its [`baton_budget::Share`].
//! - With [`Tenants`], every namespace that reaches the service from a public route lies within the caller's own.
//! - No route is reached by a web page that [`Origins`] does not allow.
//! - Prompts, salts and API keys reach no log, metric or trace, and no error quotes a salt or a key.

mod access;
mod api;
mod body;
mod change;
mod choice;
mod connections;
mod error;
mod experts;
mod fields;
mod fingerprint;
mod frontend;
mod grammar;
mod journal;
mod limits;
mod link;
mod meter;
mod model;
mod operate;
mod options;
mod origins;
mod paths;
mod peers;
mod probe;
mod python;
mod random;
mod record;
mod rendezvous;
mod reply;
mod roster;
mod serve;
mod service;
mod status;
mod store;
mod telemetry;
mod tenants;
mod text;
mod tls;
mod tools;
mod usage;
mod verify;

pub use access::{ApiKey, Keys};
pub use api::{DEFAULT_BOOTSTRAP_PORT, check_adapter_name, check_version};
pub use async_trait::async_trait;
pub use change::{Memory, ModelChange, PauseMode, Source};
pub use connections::ClientLimits;
pub use fingerprint::system_fingerprint;
pub use grammar::{Grammars, serve_grammars_if_asked};
pub use journal::{
    Explanation, HandoffDecision, HandoffEstimate, HandoffReason, Hop, KvPart, PromptExplanation, RouteHistory, Stage,
    Traces,
};
pub use limits::{Charge, OverLimit, TenantLimits};
pub use link::{Handoff, LinkError, RESERVATION_TERM, WorkerClient};
pub use operate::{Operation, OperationResult};
pub use options::Options;
pub use origins::{AllowedHost, AllowedOrigin, Origins};
pub use peers::{AllowedPeers, PeerRule};
pub use probe::{CachedPrefixes, ClusterProbe, WorkerProbe};
pub use record::ClusterRecord;
pub use roster::Roster;
pub use serve::serve;
pub use service::{CacheFeed, Events, Generation, Placement, Service, WorkerId};
pub use status::{ClusterStatus, PageCounts, RankStatus, Role, StepTotals, WorkerStatus, WorkerTotals};
pub use store::{ResponseKey, ResponseRecord, StoreCall};
pub use telemetry::install_metrics;
pub use tenants::{TenantError, Tenants};
pub use text::check_parsers;
pub use tls::{ServerTls, Trust};
pub use verify::{VerifyReport, VerifyScope, WorkerVerifyReport};
