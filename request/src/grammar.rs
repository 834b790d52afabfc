//! Structured output, also called guided or constrained decoding.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Failure, TokenId};

/// The texts that an answer may be. A grammar has no state: an answer's position in it follows from the output so far.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grammar {
    /// The field of the client's request that it was made from, for errors.
    pub field: String,
    /// The grammar's source, in llguidance's dialect of Lark.
    pub lark: Arc<str>,
}

/// A grammar matcher: one answer's position in its [`Grammar`].
pub trait Guide: Send + fmt::Debug {
    /// The token bitmask: bit `id % 32` of word `id / 32` is set if token `id` may come next. The end-of-sequence
    /// tokens are set if the answer may end here.
    fn allowed(&self) -> &Arc<[u32]>;

    /// The tokens that the last [`advance`](Self::advance) found by looking ahead. The guide has not moved past them.
    /// None of them is an end-of-sequence token.
    fn draft(&self) -> &[GuidedToken];

    /// Starts to move past tokens and to look ahead, and never blocks. `done` gets the guide back with its next mask
    /// and draft, or a failure if the grammar has become too costly to follow. A draft never causes a failure.
    fn advance(self: Box<Self>, advance: Advance, done: Accepted);
}

/// What a [`Guide`] is to do next.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Advance {
    /// The tokens to move past. There may be none.
    pub tokens: Vec<TokenId>,
    /// A guess at the tokens after those. The draft follows it for as long as the grammar allows, and then goes on with
    /// the tokens that the grammar forces.
    pub proposed: Vec<TokenId>,
    /// The most tokens that the draft may have.
    pub draft_len: usize,
}

/// One token of a [`Guide`]'s draft.
#[derive(Clone, Debug, PartialEq)]
pub struct GuidedToken {
    /// The token.
    pub id: TokenId,
    /// Whether it came from the grammar, and not from [`Advance::proposed`]. The model may still choose another, since
    /// text can be spaced and cut into tokens in several ways.
    pub is_forced: bool,
    /// The mask after this token.
    pub allowed: Arc<[u32]>,
}

/// Gets a [`Guide`] back once it has advanced.
pub type Accepted = Box<dyn FnOnce(Result<Box<dyn Guide>, Failure>) + Send>;
