//! The nodes of a graph, and points in a graph that is being captured.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Handle, Work};

#[derive(Clone)]
pub enum Node {
    Work(Arc<Work>),
    /// In a graph, an external event node, which acts at each launch.
    Record(Handle),
    Wait(Handle),
}

/// A point in a capture, given by the nodes that precede it.
#[derive(Clone)]
pub struct CapturePoint {
    pub origin: Handle,
    /// Distinguishes this capture from earlier ones on the same stream.
    pub identity: Arc<()>,
    /// The number of nodes, by the stream that added them.
    pub nodes: HashMap<Handle, usize>,
}
