//! Follows an answer's blocks, for the APIs that stream one block at a time.

use crate::choice::Choice;

/// What a client is told next about a block.
pub(super) enum Step<'a> {
    Open,
    /// More of its text, or of a call's arguments.
    Delta(&'a str),
    Close,
}

/// How much of an answer's blocks a client has been sent.
#[derive(Default)]
pub(super) struct BlockCursor {
    index: usize,
    /// The bytes that have been sent of that block, if it is open.
    bytes: Option<usize>,
}

impl BlockCursor {
    /// The next step and the index of its block, or `None` if the client is up to date.
    pub fn next<'a>(&mut self, choice: &'a Choice) -> Option<(usize, Step<'a>)> {
        let (index, text) = (self.index, choice.text_of(choice.blocks.get(self.index)?));
        let is_over = index + 1 < choice.blocks.len() || choice.finish_reason.is_some();
        let step;
        (step, self.index, self.bytes) = match self.bytes {
            None => (Step::Open, index, Some(0)),
            Some(sent) if sent < text.len() => (Step::Delta(&text[sent..]), index, Some(text.len())),
            Some(_) if is_over => (Step::Close, index + 1, None),
            Some(_) => return None,
        };
        Some((index, step))
    }
}
