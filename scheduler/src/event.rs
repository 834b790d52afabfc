//! What goes into a scheduler and what comes out.

use std::net::SocketAddr;
use std::sync::Arc;

use baton_hicache::Change;
use baton_request::{Advance, Failure, Guide, Request};
use baton_transfer::protocol::{RoomId, ToDecode, ToPrefill};

use crate::{Catalog, Intake, MemoryCommand, Order, Outcome, Report, RequestId, VerifyReport};

/// Something that happened.
#[derive(Debug)]
pub enum Event {
    /// A request that [`Scheduler::check`](crate::Scheduler::check) has just accepted.
    Submit {
        /// The request's id in later events and actions.
        id: RequestId,
        /// The request.
        request: Box<Request>,
        /// The worker that computes what the cache lacks of its prompt.
        prefill: Option<SocketAddr>,
        /// The state of its grammar, if it has one, after any output that it already has.
        guide: Option<Box<dyn Guide>>,
    },
    /// A request's client has left. Unknown and finished requests are ignored.
    Abort(RequestId),
    /// Answers an [`Action::Advance`]. Unknown and finished requests are ignored.
    Advanced(RequestId, Result<Box<dyn Guide>, Failure>),
    /// A report from the rank with this index.
    Rank(usize, Report),
    /// A message in a room that this worker opened.
    FromPrefill(RoomId, ToDecode),
    /// A message in a room that a peer opened.
    FromDecode(RoomId, ToPrefill),
    /// The worker has changed its role or its state.
    Intake(Intake),
    /// Serve these weights and adapters, which the ranks must have unless the catalog says otherwise.
    Serve(Box<Catalog>),
    /// Have the ranks do this. An [`Action::Done`] answers it, and only then may another follow.
    Memory(MemoryCommand),
    /// Whether to stop admitting sequences and issuing steps. What is in flight goes on.
    Pause(bool),
    /// Take every sequence's pages away.
    Retract,
    /// End every answer.
    AbortAll,
    /// Check every cached page, and audit the page states. One [`Action::Verified`] answers all who have asked by then.
    Verify,
    /// [`Scheduler::deadline`](crate::Scheduler::deadline) may have passed.
    Timeout,
}

/// Something to do. There is one for every token, so what is large and rare is boxed.
#[derive(Debug)]
pub enum Action {
    /// Send this to every rank, in order.
    ToRanks(Arc<Order>),
    /// Open a room with the worker at this address.
    Open(RoomId, SocketAddr),
    /// Send this in a room that this worker opened.
    ToPrefill(RoomId, Box<ToPrefill>),
    /// Send this in a room that a peer opened.
    ToDecode(RoomId, ToDecode),
    /// The next item of an answer.
    Output(RequestId, baton_request::Event),
    /// Have a request's guide advance, on another thread, and give it back in an [`Event::Advanced`].
    Advance(RequestId, Box<dyn Guide>, Box<Advance>),
    /// The cache has changed.
    Changed(Change),
    /// Log this: a cached page was bad, and has been dropped.
    Damaged(String),
    /// A verification has ended.
    Verified(VerifyReport),
    /// How an [`Event::Memory`] ended on all ranks.
    Done(Box<Outcome>),
    /// End the worker, for this reason. Nothing follows it.
    Halt(String),
}
