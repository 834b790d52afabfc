//! Makes the text of a `tokenizer.json` from a `tiktoken.model`, as Kimi's checkpoints have it.
//!
//! That file has a token in base64 and its rank on each line. A rank is the token's id, and also its place among the merges.
//! The pattern that splits a text is only in the Python class that `tokenizer_config.json` names.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use baton_request::TokenId;
use serde_json::{Map, Value, json};

use super::added_token;
use crate::error::{CheckpointError, Result};
use crate::json::{Object, read_text};

pub(crate) const TIKTOKEN: &str = "tiktoken.model";

/// The tokenizer class of Moonshot AI's models, and its pattern.
const CLASS: &str = "TikTokenTokenizer";
const PATTERN: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// That class has this many special tokens after the file's. Its config names some, and the others are reserved.
const SPECIAL_TOKENS: TokenId = 256;
/// Finding a token's merges takes time in the square of its length. Published tokens have a few hundred bytes at most.
const MAX_TOKEN_BYTES: usize = 4096;

/// `config` is the `tokenizer_config.json` beside `path`.
pub(crate) fn read(path: &Path, config: &Object) -> Result<String> {
    let class: String = config.get("tokenizer_class")?.unwrap_or_default();
    if class != CLASS {
        return Err(CheckpointError::unsupported(format!("a {TIKTOKEN} with the tokenizer_class {class:?}"), CLASS));
    }
    let tokens = tokens_in(&read_text(path)?).map_err(|problem| CheckpointError::invalid(path, problem))?;
    let ranks: HashMap<&[u8], usize> = tokens.iter().map(Vec::as_slice).zip(0..).collect();
    if ranks.len() < tokens.len() || (0..=u8::MAX).any(|byte| !ranks.contains_key(&[byte][..])) {
        return Err(CheckpointError::invalid(path, "it must have each byte as a token, and no token twice"));
    }
    let alphabet = byte_alphabet();
    let names: Vec<String> =
        tokens.iter().map(|token| token.iter().map(|&byte| alphabet[usize::from(byte)]).collect()).collect();
    // tiktoken joins any two neighbours that make a token, so every way to cut a token in two is a merge.
    let mut merges = Vec::new();
    for token in &tokens {
        let halves = |at: usize| Some([*ranks.get(&token[..at])?, *ranks.get(&token[at..])?]);
        let mut pairs: Vec<[usize; 2]> = (1..token.len()).filter_map(halves).collect();
        pairs.sort_unstable();
        merges.extend(pairs.into_iter().map(|pair| pair.map(|rank| &names[rank])));
    }
    let vocab: Map<String, Value> = names.iter().cloned().zip((0..tokens.len()).map(Value::from)).collect();
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
    let split = json!({"type": "Split", "pattern": {"Regex": PATTERN}, "behavior": "Isolated", "invert": false});
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": special_tokens(config, tokens.len() as TokenId)?,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [split, bytes]},
        "decoder": bytes,
        "model": {"type": "BPE", "ignore_merges": true, "vocab": vocab, "merges": merges},
    });
    Ok(tokenizer.to_string())
}

/// The tokens, in the order of their ranks.
fn tokens_in(text: &str) -> std::result::Result<Vec<Vec<u8>>, String> {
    let token = |(rank, line): (usize, &str)| {
        let (encoded, _) =
            line.split_once(' ').filter(|(_, found)| found.parse::<usize>() == Ok(rank)).unwrap_or_default();
        let token = BASE64_STANDARD.decode(encoded).ok().filter(|token| (1..=MAX_TOKEN_BYTES).contains(&token.len()));
        token.ok_or_else(|| format!("expected a token of 1 to {MAX_TOKEN_BYTES} bytes in base64, and the rank {rank}"))
    };
    text.lines().filter(|line| !line.is_empty()).enumerate().map(token).collect()
}

/// Every id from `first` on needs a token, because a tokenizer numbers its added tokens in turn.
fn special_tokens(config: &Object, first: TokenId) -> Result<Vec<Value>> {
    let listed: BTreeMap<TokenId, Value> = config.get("added_tokens_decoder")?.unwrap_or_default();
    let ids = first..first + SPECIAL_TOKENS;
    if let Some(id) = listed.keys().find(|id| !ids.contains(id)) {
        return Err(config.invalid(format!("added_tokens_decoder has the id {id}, but {TIKTOKEN} leaves it {ids:?}")));
    }
    let token = |id| match listed.get(&id).and_then(|token| token["content"].as_str()) {
        Some(content) => added_token(id, content, true),
        None => added_token(id, &format!("<|reserved_token_{id}|>"), true),
    };
    Ok(ids.map(token).collect())
}

/// The character that stands for each byte in a byte-level vocabulary. Printable bytes stand for themselves.
fn byte_alphabet() -> Vec<char> {
    let mut others = '\u{100}'..;
    let letter = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
        _ => others.next().expect("the range has no end"),
    };
    (0..=u8::MAX).map(letter).collect()
}
