//! The HTTP edge: text and JSON on one side, a [`Service`] on the other. Routers and workers serve the same routes.
//!
//! - A request is checked whole, every prompt of a batch, before any of it reaches the service.
//! - The status line waits for the service's first event, so a refusal is an HTTP error and never a broken stream.
//! - Streamed and whole replies are views of the same state, so joined deltas equal the whole reply.
//! - A client that leaves drops its [`Events`], and that is the only abort there is.
//! - Prompts and salts reach no log and no metric.

mod api;
mod body;
mod choice;
mod error;
mod fields;
mod link;
mod model;
mod peers;
mod reply;
mod serve;
mod service;
mod status;
mod telemetry;
mod text;

pub use async_trait::async_trait;
pub use link::{Link, LinkError};
pub use peers::{AllowedPeers, PeerRule};
pub use serve::{Options, serve};
pub use service::{Events, Generation, Placement, Service, WorkerId};
pub use status::{ClusterStatus, Pages, Role, WorkerStatus};
pub use telemetry::install_metrics;
