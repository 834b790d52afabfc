//! Constraints on an answer's text.

use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{Failure, TokenId};

/// The texts that an answer may be. It has no state: where an answer stands in it follows from the output so far.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grammar {
    /// The field of the client's request that it was made from, for errors.
    pub field: String,
    /// In llguidance's dialect of Lark.
    pub lark: Arc<str>,
}

/// One answer's place in its [`Grammar`].
pub trait Guide: Send + fmt::Debug {
    /// The tokens that may come next: bit `id % 32` of word `id / 32`. They include the model's end-of-sequence tokens if
    /// the answer may end here.
    fn allowed(&self) -> &Arc<[u32]>;

    /// Moves past a token. It fails if the grammar has become too costly to follow.
    fn accept(&mut self, token: TokenId) -> Result<(), Failure>;
}
