//! A model's tokens, as llguidance needs them.

use std::sync::Arc;

use baton_request::TokenId;
use llguidance::toktrie::{TokRxInfo, TokTrie, TokenizerEnv};
use tokenizers::Tokenizer;

use crate::model::Model;

/// Forced text is tokenized again at each step, and only its first token is used. So only this many bytes get the
/// model's own tokenization.
const CANONICAL_BYTES: usize = 512;

pub(super) struct GrammarTokenizer {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

impl GrammarTokenizer {
    /// No grammar allows a special token, but for the markers of reasoning and of calls, which count as their text.
    pub fn new(Model { card, vocabulary, tokenizer, .. }: &Model) -> Result<Self, String> {
        let eos = *card.eos_ids.first().ok_or("the model has no end-of-sequence token")?;
        let word = |id| {
            let is_text = !(vocabulary.is_special(id) || card.eos_ids.contains(&id)) || vocabulary.is_marker(id);
            [if is_text { &[][..] } else { &[TokTrie::SPECIAL_TOKEN_MARKER] }, vocabulary.bytes(id)].concat()
        };
        let words: Vec<Vec<u8>> = (0..card.vocab_size).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(card.vocab_size, eos), &words).with_eos_tokens(&card.eos_ids);
        Ok(Self { trie, tokenizer: Arc::clone(tokenizer) })
    }

    /// The model's own tokens for `text` in the middle of an answer, if they decode to the same bytes.
    fn canonical_tokens(&self, text: &str) -> Option<Vec<TokenId>> {
        // Some tokenizers put a space before a text. A control character takes that space, and joins no other token.
        ["", "\u{2}"].into_iter().find_map(|lead| {
            let encoding = self.tokenizer.encode_fast(format!("{lead}{text}"), false).ok()?;
            let (mut ids, mut rest) = (encoding.get_ids().to_vec(), text.as_bytes());
            let mut first = ids.len();
            while !rest.is_empty() {
                first = first.checked_sub(1)?;
                rest = rest.strip_suffix(self.trie.token(ids[first]))?;
            }
            Some(ids.split_off(first))
        })
    }
}

/// Text that a grammar forces is given the tokens that the model was trained on.
impl TokenizerEnv for GrammarTokenizer {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<TokenId> {
        let spell =
            |text: &str| self.canonical_tokens(text).unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()));
        let (near, far) = bytes.split_at(bytes.len().min(CANONICAL_BYTES));
        // llguidance drops the last tokens, because they may merge with what follows. These spare ones are there to be
        // dropped.
        let spare = self.trie.greedy_tokenize(&far[..far.len().min(self.trie.max_token_len() * 2)]);
        [self.trie.tokenize_with_greedy_fallback(near, spell), spare].concat()
    }
}
