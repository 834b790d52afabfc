//! Enforces `uniqueItems`, which no grammar can, by taking tokens out of a mask.
//!
//! A set is a JSON array that follows one of some keys. A token is barred if it ends an item that the set has already, or
//! if the grammar would then leave no other way to go on. That depends only on the answer's text.

use std::rc::Rc;

use llguidance::TokenParser;
use llguidance::toktrie::{Recognizer, SimpleVob, TokTrie};
use serde_json::Value;

use super::values::are_equal;

/// A search for a number that differs from the earlier ones pads it with zeros up to this length.
const MAX_PADDED_BYTES: usize = 24;

/// The keys of a grammar's sets, as JSON.
pub(super) struct SetKeys(Vec<String>);

impl SetKeys {
    pub fn new(names: impl IntoIterator<Item = String>) -> Self {
        Self(names.into_iter().map(|name| Value::from(name).to_string()).collect())
    }

    /// Takes the barred tokens out of `mask`, which `parser` has just made.
    pub fn bar_repeats(&self, parser: &mut TokenParser, mask: &mut SimpleVob) {
        if self.0.is_empty() {
            return;
        }
        // The parser has taken the bytes that are forced, and every allowed token begins with them.
        let (mut text, forced) = (parser.parser.get_bytes().to_vec(), parser.parser.currently_forced_bytes().len());
        let mut sets = Vec::new();
        (1..=text.len()).for_each(|end| _ = self.read_last(&text[..end], &mut sets));
        let is_in_string = !sets.is_empty() && sets.iter().all(|set| set.is_quoted);
        let repeated: Vec<u8> = sets.iter().flat_map(OpenSet::repeating_bytes).collect();
        let may_be_barred = |bytes: &[u8]| match is_in_string {
            true => repeated.contains(&bytes[0]) || bytes.contains(&b'"'),
            false => !sets.is_empty() || bytes.contains(&b'[') && bytes.contains(&b','),
        };
        let trie = parser.token_env.tok_trie();
        parser.parser.with_recognizer(|recognizer| {
            recognizer.trie_started("sets");
            mask.clone().iter_set_entries(|id| {
                let bytes = trie.token(id as u32).get(forced..).unwrap_or_default();
                let is_text = bytes.first().is_some_and(|&first| first != TokTrie::SPECIAL_TOKEN_MARKER);
                if is_text && may_be_barred(bytes) && !self.can_follow(bytes, true, &mut text, &sets, recognizer) {
                    mask.disallow_token(id as u32);
                }
            });
            recognizer.trie_finished();
        });
    }

    /// Whether `bytes`, which the grammar allows, repeat no item and leave a way to go on that repeats none. Without
    /// `may_search`, they must themselves leave no doubt.
    fn can_follow(
        &self,
        bytes: &[u8],
        may_search: bool,
        text: &mut Vec<u8>,
        sets: &[OpenSet],
        recognizer: &mut impl Recognizer,
    ) -> bool {
        let (mut sets, start) = (sets.to_vec(), text.len());
        text.extend(bytes);
        let mut can = (start + 1..=text.len()).all(|end| self.read_last(&text[..end], &mut sets));
        if can && sets.iter().any(OpenSet::may_repeat) {
            if !may_search {
                text.truncate(start);
                return false;
            }
            let pushed = bytes.iter().take_while(|&&byte| recognizer.try_push_byte(byte)).count();
            let is_quoted = sets.iter().any(|set| set.is_quoted);
            let allowed = (0..TokTrie::SPECIAL_TOKEN_MARKER).filter(|&byte| recognizer.byte_allowed(byte));
            // White space between values changes nothing, so it is tried only where the grammar insists on it.
            let (spaces, others): (Vec<u8>, _) = allowed.partition(|byte| byte.is_ascii_whitespace() && !is_quoted);
            let next = if others.is_empty() { spaces } else { others };
            // Digits can leave a number as it is for ever, as in 1.000 or 0e999.
            let number = sets.iter().find(|set| set.is_between_values() && set.has_item_already());
            let is_worth_searching = |byte: u8| {
                number.is_none_or(|set| !byte.is_ascii_digit() || byte == b'0' && set.item.len() < MAX_PADDED_BYTES)
            };
            can = next
                .into_iter()
                .any(|byte| self.can_follow(&[byte], is_worth_searching(byte), text, &sets, recognizer));
            recognizer.pop_bytes(pushed);
        }
        text.truncate(start);
        can
    }

    /// Updates `sets` with the last byte of `text`. Returns false if that ends an item which its set has already.
    fn read_last(&self, text: &[u8], sets: &mut Vec<OpenSet>) -> bool {
        let (&byte, before) = text.split_last().expect("there is a byte");
        let repeats = sets.iter().any(|set| set.ends_item(byte) && set.has_item_already());
        sets.retain_mut(|set| set.push(byte));
        let key = || before.trim_ascii_end().strip_suffix(b":").unwrap_or_default().trim_ascii_end();
        if byte == b'[' && self.0.iter().any(|known| key().ends_with(known.as_bytes())) {
            sets.push(OpenSet::default());
        }
        !repeats
    }
}

/// A set whose closing bracket is still to come.
#[derive(Clone, Default)]
struct OpenSet {
    /// The text and the value of each item so far. A text has no white space outside its strings.
    earlier: Rc<Vec<(Vec<u8>, Value)>>,
    item: Vec<u8>,
    depth: usize,
    is_quoted: bool,
    is_escaped: bool,
}

impl OpenSet {
    fn ends_item(&self, byte: u8) -> bool {
        self.is_between_values() && b",]".contains(&byte)
    }

    fn is_between_values(&self) -> bool {
        !self.is_quoted && self.depth == 0
    }

    fn has_item_already(&self) -> bool {
        self.has(&self.item)
    }

    fn has(&self, item: &[u8]) -> bool {
        value_of(item).is_some_and(|value| self.earlier.iter().any(|(_, other)| are_equal(other, &value)))
    }

    /// Whether the item is a number that lacks a digit, and would be a repeat with a zero.
    fn is_a_digit_from_repeat(&self) -> bool {
        self.item.last().is_some_and(|last| b".eE+-".contains(last)) && self.has(&[&self.item[..], b"0"].concat())
    }

    /// The bytes after which the item would still begin as an earlier one does.
    fn repeating_bytes(&self) -> impl Iterator<Item = u8> {
        self.earlier.iter().filter_map(|(text, _)| text.strip_prefix(&self.item[..])?.first().copied())
    }

    fn may_repeat(&self) -> bool {
        self.repeating_bytes().next().is_some()
            || self.is_between_values() && (self.has_item_already() || self.is_a_digit_from_repeat())
    }

    /// Returns whether the set is still open. Text that only looks like a set, as in reasoning, ends with its first bad item.
    fn push(&mut self, byte: u8) -> bool {
        if self.ends_item(byte) {
            let Some(value) = value_of(&self.item).filter(|_| byte == b',') else { return false };
            Rc::make_mut(&mut self.earlier).push((std::mem::take(&mut self.item), value));
            return true;
        }
        match byte {
            _ if self.is_escaped => self.is_escaped = false,
            b'\\' => self.is_escaped = self.is_quoted,
            b'"' => self.is_quoted = !self.is_quoted,
            _ if self.is_quoted => {}
            b'[' | b'{' => self.depth += 1,
            b']' | b'}' => self.depth = self.depth.saturating_sub(1),
            _ if byte.is_ascii_whitespace() => return true,
            _ => {}
        }
        self.item.push(byte);
        true
    }
}

fn value_of(text: &[u8]) -> Option<Value> {
    match serde_json::from_slice(text) {
        Ok(value) => Some(value),
        // A number can be too large for a float, and a value too deep for the parser. Its text then stands for it.
        Err(_) => serde_json::from_slice::<&serde_json::value::RawValue>(text).ok().map(|raw| raw.get().into()),
    }
}
