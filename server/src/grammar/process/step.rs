//! The job of an answer's process, and its reply.

use std::sync::Arc;

use baton_request::{GuidedToken, TokenId};

use super::wire::{from_words, to_words};

/// Moves past tokens, and then looks ahead.
#[derive(Default)]
pub struct Step {
    /// How many tokens of the answer come before `tokens`. At 0, the process forgets any earlier answer.
    pub position: usize,
    pub tokens: Vec<TokenId>,
    pub proposed: Vec<TokenId>,
    pub draft_len: usize,
}

/// The reply to a [`Step`].
pub struct Masks {
    pub allowed: Arc<[u32]>,
    pub draft: Vec<GuidedToken>,
    /// Whether the process's lexer is far from its limits.
    pub is_light: bool,
}

impl Step {
    pub(super) fn encode(&self) -> Vec<u8> {
        let head = [self.position, self.draft_len, self.tokens.len()].map(|count| count.try_into().unwrap_or(u32::MAX));
        from_words(&[&head, &self.tokens, &self.proposed])
    }

    pub(super) fn decode(bytes: &[u8]) -> Self {
        let words: Vec<u32> = to_words(bytes);
        let (tokens, proposed) = words[3..].split_at(words[2] as usize);
        Self {
            position: words[0] as usize,
            tokens: tokens.into(),
            proposed: proposed.into(),
            draft_len: words[1] as usize,
        }
    }
}

impl Masks {
    /// Each mask follows two words: the first has the draft's length and `is_light`, and the others their token.
    pub(super) fn encode(&self) -> Vec<u8> {
        let head = [self.draft.len() as u32, self.is_light.into()];
        let tokens: Vec<[u32; 2]> = self.draft.iter().map(|token| [token.id, token.is_forced.into()]).collect();
        let drafted = tokens.iter().zip(&self.draft).flat_map(|(head, token)| [&head[..], &token.allowed]);
        from_words(&[&head[..], &self.allowed].into_iter().chain(drafted).collect::<Vec<_>>())
    }

    pub(super) fn decode(bytes: &[u8]) -> Self {
        let entry = |bytes: &[u8]| {
            let (head, mask) = bytes.split_at(2 * size_of::<u32>());
            let head: Vec<u32> = to_words(head);
            (head[0], head[1] == 1, to_words::<Arc<[u32]>>(mask))
        };
        let draft_len = u32::from_ne_bytes(*bytes.first_chunk().expect("a reply has a head")) as usize;
        let mut entries = bytes.chunks(bytes.len() / (draft_len + 1)).map(entry);
        let (_, is_light, allowed) = entries.next().expect("a reply has a mask");
        let draft = entries.map(|(id, is_forced, allowed)| GuidedToken { id, is_forced, allowed }).collect();
        Self { allowed, draft, is_light }
    }
}
