//! A tokenized request and the stream that answers it: all that the HTTP frontend and an engine say to each other.
//!
//! A [`Request`] is one sample of one prompt, and it is complete: every default has been filled in and it has a
//! seed, so any worker with the same weights answers it with the same [`Event`]s.

mod cache_update;
mod card;
mod event;
mod grammar;
mod lineage;
mod namespace;
mod request;
mod resume;

pub use cache_update::CacheUpdate;
pub use card::{ModelCard, SamplingDefaults};
pub use event::{
    CachedTokens, Event, Failure, Finish, Logprob, LowerTier, Phase, RoutedExperts, Scored, Started, WeightVersion,
};
pub use grammar::{Accepted, Advance, Grammar, Guide, GuidedToken};
pub use lineage::Lineage;
pub use namespace::Namespace;
pub use request::{
    AdmissionClass, ClientId, MAX_ASKED_TOKENS, MAX_TOP_LOGPROBS, PeerHint, PromptScoring, Request, Resume, Sampling,
    Stop,
};

/// An index into the model's vocabulary.
pub type TokenId = u32;

/// The target of the log lines that follow single requests. Each has the request's `id`, and none of its text.
pub const REQUEST_LOG: &str = "baton::requests";
