//! The ids of requests and sequences, and the scheduler's unit of time.

use std::time::Duration;

/// Time since any fixed moment. Only deadlines use it; recency is a logical counter.
pub type Tick = Duration;

/// A request's id. Whoever submits the request chooses it, and never uses it twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// A sequence's id, and its place among its tenant's: a lower one goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SeqId {
    /// Its priority, with the sign that puts the most urgent first.
    pub rank: i64,
    /// Sequences are numbered as they arrive, but one that is resumed after its worker died comes before all others.
    pub number: u64,
}
