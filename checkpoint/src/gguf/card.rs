//! A file's tokenizer, chat template, special tokens and generation defaults.

use std::collections::{BTreeMap, BTreeSet};

use baton_request::{ModelCard, TokenId};
use serde_json::{Map, Value};

use super::metadata::Metadata;
use super::tokenizer::{TokenType, Vocabulary};
use crate::card::sampling_in;
use crate::error::Result;
use crate::json::Object;

/// The variables that templates use, and their tokens' roles in a file. One is misspelled there.
const SPECIAL_TOKENS: [(&str, &str); 6] = [
    ("bos_token", "bos"),
    ("eos_token", "eos"),
    ("unk_token", "unknown"),
    ("pad_token", "padding"),
    ("sep_token", "seperator"),
    ("mask_token", "mask"),
];

/// A file keeps at most three of the tokens that end an answer, and often one. The others are known by their text.
const END_TOKENS: [&str; 13] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<|return|>",
    "<|call|>",
    "[EOS]",
    "[EOT]",
];

const SAMPLING: [(&str, &str); 5] = [
    ("temperature", "temp"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("repetition_penalty", "penalty_repeat"),
];

pub(super) fn read(metadata: &Metadata, name: &str, vocab: usize, context_length: usize) -> Result<ModelCard> {
    let vocabulary = Vocabulary::read(metadata)?;
    let mut special_tokens = BTreeMap::new();
    for (variable, role) in SPECIAL_TOKENS {
        special_tokens.extend(vocabulary.special(role)?.map(|(_, text)| (variable.to_owned(), text.to_owned())));
    }
    let known = (0..)
        .zip(&vocabulary.tokens)
        .filter(|(_, (text, kind))| *kind != TokenType::Normal && END_TOKENS.contains(&&**text));
    let mut eos_ids: BTreeSet<TokenId> = known.map(|(id, _)| id).collect();
    for role in ["eos", "eot", "eom"] {
        eos_ids.extend(vocabulary.special(role)?.map(|(id, _)| id));
    }
    let mut generation = Map::new();
    for (to, from) in SAMPLING {
        generation.insert(to.to_owned(), metadata.get(&format!("general.sampling.{from}"))?.unwrap_or_default());
    }
    Ok(ModelCard {
        name: name.to_owned(),
        tokenizer: vocabulary.into_json()?,
        chat_template: metadata.get("tokenizer.chat_template")?,
        tool_use_template: metadata.get("tokenizer.chat_template.tool_use")?,
        tool_call_parser: None,
        reasoning_parser: None,
        special_tokens,
        eos_ids: eos_ids.into_iter().filter(|&id| (id as usize) < vocab).collect(),
        vocab_size: vocab as u32,
        context_length: context_length as u32,
        sampling: sampling_in(&Object::parse(&metadata.path, &Value::Object(generation).to_string())?)?,
    })
}
