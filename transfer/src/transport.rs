//! The `Transport` trait, through which a rank serves and pulls KV pages.

use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use baton_hicache::trailer::Damage;
use baton_hicache::{KvMemory, Layout, PageId, PerGroup, Run, Tag};
use serde::{Deserialize, Serialize};

use crate::ClusterSecret;
use crate::protocol::{Endpoint, ExportId, Holder, RoomId, TransportKind};

/// What every transport is started with.
#[derive(Clone)]
pub struct TransportConfig {
    /// The address to listen on.
    pub bind: SocketAddr,
    /// The secret that both ends of every connection must prove.
    pub secret: ClusterSecret,
    /// The rank's KV arenas, one for each cache group.
    pub memory: PerGroup<Arc<dyn KvMemory>>,
    /// How long a peer may be silent in the middle of a transfer.
    pub timeout: Duration,
}

/// A request to pull some layers of some pages into this rank's shard of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Read {
    /// The reader's id for the hand-off.
    pub room: RoomId,
    /// The holder's id for the offered pages.
    pub export: ExportId,
    /// The ranks of the worker that has the pages.
    pub holders: Arc<[Holder]>,
    /// Which of the model's layers to read.
    pub layers: Range<u32>,
    /// The pages to read, for each cache group.
    pub pages: PerGroup<Vec<PageRead>>,
}

/// One page of a [`Read`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageRead {
    /// The page in the holder's arena.
    pub src: PageId,
    /// The page in this rank's arena.
    pub dst: PageId,
    /// The tag that the page's trailers must have. The reader derives it from its own tokens and namespace.
    pub tag: Tag,
}

impl Read {
    /// Plans the read for one cache group: which runs of each page to take from which holder's `kind` endpoint. Fails
    /// unless the runs cover every tile of this read's layers exactly once.
    pub(crate) fn parts(
        &self,
        kind: TransportKind,
        group: usize,
        own: &Layout,
    ) -> Result<Vec<(SocketAddr, Vec<Run>)>, ReadError> {
        let alike = |theirs: &&Layout| {
            (theirs.page_tokens, theirs.head_dim) == (own.page_tokens, own.head_dim) && theirs.layers.is_sorted()
        };
        let holders: Vec<(SocketAddr, &Layout)> = (self.holders.iter())
            .filter_map(|holder| Some((holder.address(kind)?, holder.layouts.get(group).filter(alike)?)))
            .collect();
        // With fewer KV heads than ranks, neighbouring ranks hold the same tiles. Rooms take turns among those
        // replicas.
        let parts: Vec<_> = (holders.chunk_by(|one, next| one.1 == next.1))
            .map(|replicas| replicas[self.room.0 as usize % replicas.len()])
            .map(|(address, theirs)| (address, own.runs_from(theirs, self.layers.clone())))
            .filter(|(_, runs)| !runs.is_empty())
            .collect();
        let tiles = |runs: &[Run]| -> Vec<usize> {
            runs.iter().flat_map(|run| (run.dst..run.dst + run.len).step_by(own.tile_bytes())).collect()
        };
        let mut covered: Vec<usize> = parts.iter().flat_map(|(_, runs)| tiles(runs)).collect();
        covered.sort_unstable();
        if covered == tiles(&own.runs_from(own, self.layers.clone())) { Ok(parts) } else { Err(ReadError::Uncovered) }
    }
}

/// Why a read's destination must not be used.
#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    /// The bytes arrived, and were wrong.
    #[error("a page arrived damaged: {0}")]
    Damaged(#[from] Damage),
    /// The holder does not serve these pages, or no longer does.
    #[error("the peer refused to serve the pages")]
    Refused,
    /// The offer's layouts do not add up to this rank's.
    #[error("the peer's ranks do not hold every layer and head")]
    Uncovered,
    /// The read was cancelled by [`Transport::fence`].
    #[error("the transfer was cancelled")]
    Fenced,
    /// The two workers were started with different transports.
    #[error("the workers differ in --transport ({here} here, {there} there)")]
    #[allow(missing_docs, reason = "each side's transports, by name")]
    NoCommonTransport { here: String, there: String },
    /// No link could be set up.
    #[error("the KV link cannot be set up: {0}")]
    Unreachable(std::io::Error),
    /// The link failed.
    #[error("the KV link failed: {0}")]
    Link(#[from] std::io::Error),
}

impl ReadError {
    /// A stable name, for metrics.
    pub fn label(&self) -> &'static str {
        match self {
            Self::Damaged(_) => "damaged",
            Self::Refused => "refused",
            Self::Uncovered | Self::NoCommonTransport { .. } => "mismatched",
            Self::Fenced => "cancelled",
            Self::Unreachable(_) | Self::Link(_) => "link",
        }
    }
}

/// Called once nothing more will be written to a read's destination, with the number of bytes moved and checked.
pub type ReadDone = Box<dyn FnOnce(Result<usize, ReadError>) + Send>;

/// Serves a rank's offered pages, and pulls pages from other ranks. No method blocks.
pub trait Transport: Send + Sync {
    /// The addresses that peers read from.
    fn endpoints(&self) -> Vec<Endpoint>;

    /// Lets peers read `pages`, from the moment that this returns.
    fn grant(&self, export: ExportId, pages: PerGroup<Vec<PageId>>);

    /// Ends a grant, cutting off any read of it, and calls `done` once its pages are no longer being read.
    fn revoke(&self, export: ExportId, done: Box<dyn FnOnce() + Send>);

    /// Pulls and checks pages. The caller holds a lease on the destination until `done`, which is always called.
    fn read(&self, read: Read, done: ReadDone);

    /// Cancels a room's reads: the unfinished ones fail soon, and the transport drops its state for the room.
    fn fence(&self, room: RoomId);
}
