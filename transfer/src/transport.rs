//! What a rank asks of a way to move bytes.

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
    /// Where it listens.
    pub bind: SocketAddr,
    /// Proved on every connection.
    pub secret: ClusterSecret,
    /// The rank's arenas.
    pub memory: PerGroup<Arc<dyn KvMemory>>,
    /// How long a peer may be silent in the middle of a transfer.
    pub timeout: Duration,
}

/// Some layers of some pages, to be pulled into this rank's part of them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Read {
    /// This side's room.
    pub room: RoomId,
    /// The other side's name for the pages.
    pub export: ExportId,
    /// The other side's ranks.
    pub holders: Arc<[Holder]>,
    /// The model's layers.
    pub layers: Range<u32>,
    /// In each layer group.
    pub pages: PerGroup<Vec<PageRead>>,
}

/// One page of a [`Read`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PageRead {
    /// In the holder's arena.
    pub src: PageId,
    /// In this rank's arena.
    pub dst: PageId,
    /// What this side, from its own tokens and namespace, knows that the page must be.
    pub tag: Tag,
}

impl Read {
    /// What to take from each holder's `kind` endpoint to fill this read's layers of a page of group `group`. Fails unless that is every
    /// tile exactly once.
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
        // With fewer KV heads than ranks, neighbours hold the same tiles. Rooms take turns among them.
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
    /// The room was fenced.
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

/// Given the bytes that were moved and checked, once nothing more will be written to the read's destination.
pub type ReadDone = Box<dyn FnOnce(Result<usize, ReadError>) + Send>;

/// Serves a rank's offered pages, and pulls pages from other ranks. No method blocks.
pub trait Transport: Send + Sync {
    /// Where peers read from.
    fn endpoints(&self) -> Vec<Endpoint>;

    /// Lets peers read `pages`, from the moment that this returns.
    fn grant(&self, export: ExportId, pages: PerGroup<Vec<PageId>>);

    /// Ends a grant, cutting off any read of it, and calls `done` once its pages are no longer being read.
    fn revoke(&self, export: ExportId, done: Box<dyn FnOnce() + Send>);

    /// Pulls and checks pages. The caller holds a lease on the destination until `done`, which is always called.
    fn read(&self, read: Read, done: ReadDone);

    /// Ends a room: its unfinished reads fail soon, and what the transport kept for it is dropped.
    fn fence(&self, room: RoomId);
}
