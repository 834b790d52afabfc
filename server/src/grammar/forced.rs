//! Guesses the tokens that come next, where a grammar leaves no choice but of white space and of how to cut the text.

use baton_request::TokenId;
use llguidance::TokenParser;
use llguidance::toktrie::{Recognizer, TokTrie};

/// The most text that is guessed at once.
const MAX_GUESSED_BYTES: usize = 96;
/// How much of the answer is read to learn how it is spaced.
const CONTEXT_BYTES: usize = 512;

/// The model's own tokens for the text that is forced.
pub(super) fn likely_tokens(parser: &mut TokenParser) -> Vec<TokenId> {
    // The parser may have taken the bytes that are strictly forced already.
    let (all, strictly_forced) = (parser.parser.get_bytes(), parser.parser.currently_forced_bytes().len());
    let written = all.len() - strictly_forced;
    let mut text = all[written.saturating_sub(CONTEXT_BYTES)..].to_vec();
    let start = text.len() - strictly_forced;
    let is_complete = parser.parser.with_recognizer(|recognizer| {
        recognizer.trie_started("forced");
        let is_complete = extend(recognizer, &mut text, start + MAX_GUESSED_BYTES);
        recognizer.trie_finished();
        is_complete
    });
    let guess = &text[start..];
    if guess.is_empty() {
        return Vec::new();
    }
    let mut tokens = parser.token_env.tokenize_bytes(guess);
    // The last token is likely to join what follows it, unless that is a JSON value.
    if !is_complete && !guess.ends_with(b"\"") && !guess.ends_with(b":") {
        tokens.pop();
    }
    tokens
}

/// Adds to `text` while only one byte can come next, white space aside. Returns whether the grammar has then ended.
fn extend(recognizer: &mut impl Recognizer, text: &mut Vec<u8>, max_len: usize) -> bool {
    while text.len() < max_len {
        // Digits come first, so that free text is known after two tries.
        let bytes = (b'0'..TokTrie::SPECIAL_TOKEN_MARKER).chain(0..b'0').filter(|byte| !byte.is_ascii_whitespace());
        let mut choices = bytes.filter(|&byte| recognizer.byte_allowed(byte));
        let next = match (choices.next(), choices.next()) {
            (Some(only), None) => only,
            (Some(_), Some(_)) => return false,
            (None, _) => {
                let mut spaces = b" \n\t\r".iter().copied().filter(|&byte| recognizer.byte_allowed(byte));
                match (spaces.next(), spaces.next()) {
                    (Some(only), None) => only,
                    (first, _) => return first.is_none(),
                }
            }
        };
        let spaced = [likely_space(text, next), vec![next]].concat();
        let Some(pushed) = [spaced, vec![next]].into_iter().find(|bytes| try_push(recognizer, bytes)) else { break };
        text.extend(pushed);
    }
    false
}

/// Pushes all of `bytes`, or none.
fn try_push(recognizer: &mut impl Recognizer, bytes: &[u8]) -> bool {
    let pushed = bytes.iter().take_while(|&&byte| recognizer.try_push_byte(byte)).count();
    if pushed < bytes.len() {
        recognizer.pop_bytes(pushed);
    }
    pushed == bytes.len()
}

/// The white space that is still to come between the JSON in `text` and the byte `next`, if it goes on as it began.
fn likely_space(text: &[u8], next: u8) -> Vec<u8> {
    let (json, written) = text.split_at(text.trim_ascii_end().len());
    let indents = || text.split(|&byte| byte == b'\n').skip(1).map(indent_of);
    let indent = json.iter().rposition(|&byte| byte == b'\n').map_or(&[][..], |at| indent_of(&json[at + 1..]));
    let is_indented = !indent.is_empty() || written.contains(&b'\n');
    let level = || match indents().filter(|indent| !indent.is_empty()).min_by_key(|indent| indent.len() % 4 == 0) {
        Some([b'\t', ..]) => &b"\t"[..],
        Some(indent) if indent.len() % 4 == 0 => b"    ",
        _ => b"  ",
    };
    let is_tight = || json.windows(3).rfind(|it| it.starts_with(b"\":")).is_some_and(|it| it[2] != b' ');
    let space = match (json.last(), next) {
        (Some(b'{' | b'['), b'}' | b']') => Vec::new(),
        (Some(b'{' | b'['), _) if is_indented => [b"\n", indent, level()].concat(),
        (Some(b','), _) if is_indented => [b"\n", indent].concat(),
        (_, b'}' | b']') if is_indented => [b"\n", indent.strip_suffix(level()).unwrap_or_default()].concat(),
        (Some(b',' | b':'), _) if !is_tight() => b" ".to_vec(),
        _ => Vec::new(),
    };
    space.strip_prefix(written).unwrap_or_default().to_vec()
}

fn indent_of(line: &[u8]) -> &[u8] {
    &line[..line.iter().take_while(|byte| b" \t".contains(byte)).count()]
}
