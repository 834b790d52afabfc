//! The hand-off, as the two leaders speak it.
//!
//! ```text
//! D -> P  Claim             the prompt, and how many of its pages decode already has; it has reserved the rest
//! P -> D  Offer             prefill has reserved the whole prompt, and its ranks will serve these pages
//! P -> D  Ready, Scores ... as layer blocks and chunks finish
//! D -> P  Release           every read has completed, on every rank
//! P -> D  Intact            the pages were held throughout; only now may decode seal them and run
//! ```
//!
//! A peer fetch is the same exchange, opened with `Fetch`.
//!
//! Either side can end a room at any time, with `Cancel` or `Revoked`. A broken link is delivered as one of those.
//! Prefill computes all but the last prompt token and decode samples every token, so no sampler state crosses the wire.

use std::net::SocketAddr;
use std::ops::Range;

use baton_hicache::{Layout, PageId, PageKey, PerGroup};
use baton_request::{CachedTokens, Lineage, Namespace, PeerHint, PromptScoring, Scored, TokenId};
use serde::{Deserialize, Serialize};

/// Changes with any change to the messages, their encoding or the page layout.
pub const VERSION: u32 = 7;

/// One hand-off. Each side numbers its own rooms; the stream is what joins the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RoomId(pub u64);

/// Names the pages of one offer to the ranks that serve them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ExportId {
    /// Chosen at random when the worker starts, so that an offer from before a restart names nothing.
    pub boot: u64,
    /// The prefill side's room.
    pub room: RoomId,
}

/// From decode to prefill.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToPrefill {
    /// Opens the room.
    Claim(Box<Claim>),
    /// Every read has completed.
    Release,
    /// Ends the room: decode no longer wants the pages.
    Cancel,
    /// Opens the room, in place of a claim.
    Fetch(Fetch),
}

/// From prefill to decode.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum ToDecode {
    /// Where the pages will be.
    Offer(Box<Offer>),
    /// These tiles can be read.
    Ready(Ready),
    /// The logprobs of the next prompt tokens.
    Scores(Vec<Scored>),
    /// Ends the room: what decode read was what prefill wrote.
    Intact,
    /// Ends the room, and says why. Nothing that was read may be used.
    Revoked(String),
}

/// Asks for the KV of all but the last token of a prompt.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Claim {
    /// The whole prompt.
    pub prompt: Vec<TokenId>,
    /// The prompt's namespace.
    pub namespace: Namespace,
    /// The leading pages that decode found in its own cache.
    pub have_pages: u32,
    /// Prompt logprobs come from whoever computes the prompt.
    pub scoring: Option<PromptScoring>,
    /// A peer that prefill may fetch some of the prompt from.
    pub hint: Option<PeerHint>,
    /// The request's id, for logs.
    pub id: String,
    /// The request's [`priority`](baton_request::Request::priority).
    pub priority: i32,
    /// Its [`cache_share`](baton_request::Request::cache_share).
    pub cache_share: Option<f32>,
    /// The weights and the adapter that must compute it.
    pub lineage: Lineage,
    /// The request's [`asked_tokens`](baton_request::Request::asked_tokens).
    pub asked_tokens: Vec<TokenId>,
    /// The tokens that decode has computed for the request's tenant since that tenant's last claim.
    pub tenant_tokens: u32,
}

/// Asks any worker for pages that it has cached. It computes nothing, so its offer may be shorter than this.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fetch {
    /// The pages' keys, from the sequence's first page.
    pub keys: Vec<PageKey>,
    /// The leading pages that are not wanted.
    pub have_pages: u32,
    /// How many pages the sequence will have when it resumes, which decides the pages that it needs of each cache group.
    /// It is past the end of `keys` if another source supplies the rest.
    pub boundary: u32,
}

/// Answers a claim.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Offer {
    /// The id that each read must present.
    pub export: ExportId,
    /// Prefill's ranks.
    pub holders: Vec<Holder>,
    /// Prefill's ids for the pages that decode lacks. One that decode does not need is the scratch page.
    pub pages: PerGroup<Vec<PageId>>,
    /// What prefill did not have to compute.
    pub cached: CachedTokens,
    /// See [`Started::tokens_without_snapshot`](baton_request::Started::tokens_without_snapshot).
    pub tokens_without_snapshot: u32,
}

/// A rank that serves part of each page.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Holder {
    /// One for each transport that it serves on.
    pub endpoints: Vec<Endpoint>,
    /// Its part of each cache group.
    pub layouts: PerGroup<Layout>,
}

impl Holder {
    /// Where it serves on `kind`, if it does.
    pub fn address(&self, kind: TransportKind) -> Option<SocketAddr> {
        self.endpoints.iter().find(|endpoint| endpoint.kind == kind).map(|endpoint| endpoint.address)
    }
}

/// Where a rank serves pages on one transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// The transport.
    pub kind: TransportKind,
    /// An unspecified IP means the host that the room was opened with.
    pub address: SocketAddr,
}

/// A way for pages to travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum TransportKind {
    /// In the clear, on any network.
    Tcp,
    /// Encrypted.
    Quic,
    /// In the clear, read by the NIC. Its address is the TCP port where queue pairs are set up.
    Rdma,
    /// Copied by the reader's GPU from a pool on its own host. Its address is the TCP port where reads are granted.
    Shm,
}

impl TransportKind {
    /// Every kind, whether or not this build has it.
    pub const ALL: [Self; 4] = [Self::Tcp, Self::Quic, Self::Rdma, Self::Shm];

    /// Its name, as `--transport` spells it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Quic => "quic",
            Self::Rdma => "rdma",
            Self::Shm => "shm",
        }
    }

    /// The kind that has this name.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.name() == name)
    }
}

impl std::fmt::Display for TransportKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name())
    }
}

/// A rectangle of finished tiles. They come in order: every layer of some pages, then every layer of the next.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ready {
    /// The pages, counted from the prompt's first.
    pub pages: Range<u32>,
    /// The layers, by the model's numbers.
    pub layers: Range<u32>,
}
