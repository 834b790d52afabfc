//! The HTTP edge: text and JSON on one side, a [`Service`] on the other.

mod serve;
mod service;
mod status;
mod telemetry;

pub use async_trait::async_trait;
pub use serve::{Options, serve};
pub use service::{Events, Generation, Placement, Service, WorkerId};
pub use status::{ClusterStatus, Pages, Role, WorkerStatus};
pub use telemetry::install_metrics;
