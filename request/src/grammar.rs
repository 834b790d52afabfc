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

    /// Starts to move past a token, and never blocks. `done` gets the guide back with its next mask, or a failure if the
    /// grammar has become too costly to follow.
    fn accept(self: Box<Self>, token: TokenId, done: Accepted);
}

/// Gets a [`Guide`] back once it has moved past a token.
pub type Accepted = Box<dyn FnOnce(Result<Box<dyn Guide>, Failure>) + Send>;
