//! Gathers the tokenizer, chat template, special tokens and generation defaults from the files that may hold them.

use std::ops::RangeInclusive;
use std::path::Path;

use baton_request::{ModelCard, SamplingDefaults, TokenId};
use serde::Deserialize;

use crate::error::{CheckpointError, Result};
use crate::json::{self, Object};
use crate::tokenizer::{self, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, special_tokens};

pub(crate) const CONFIG: &str = "config.json";
const GENERATION_CONFIG: &str = "generation_config.json";
const TEMPLATE_JINJA: &str = "chat_template.jinja";
const TOOL_USE_JINJA: &str = "additional_chat_templates/tool_use.jinja";
const TEMPLATE_JSON: &str = "chat_template.json";

/// Files that a checkpoint may lack.
pub(crate) const OPTIONAL_FILES: [&str; 6] =
    [TOKENIZER_CONFIG, GENERATION_CONFIG, SPECIAL_TOKENS, TEMPLATE_JINJA, TOOL_USE_JINJA, TEMPLATE_JSON];

pub(crate) fn read(folder: &Path, name: &str, vocab: usize, context_length: usize) -> Result<ModelCard> {
    let optional = |file| Object::read_optional(&folder.join(file));
    let tokenizer_path = folder.join(TOKENIZER);
    let tokenizer = tokenizer::read(folder)?;
    let (tokenizer_config, generation) = (optional(TOKENIZER_CONFIG)?, optional(GENERATION_CONFIG)?);

    let special_tokens = special_tokens(folder, &tokenizer_config)?;

    let config = optional(CONFIG)?;
    let mut eos_ids = Vec::new();
    for json in [config.object("text_config")?.as_ref(), Some(&config), Some(&generation)].into_iter().flatten() {
        eos_ids.extend(eos_ids_in(json)?);
    }
    if let Some(eos) = special_tokens.get("eos_token") {
        eos_ids.extend(token_id(&tokenizer_path, &tokenizer, eos)?);
    }
    // An id outside the vocabulary can never be sampled.
    eos_ids.retain(|&id| (id as usize) < vocab);
    eos_ids.sort_unstable();
    eos_ids.dedup();

    // As in transformers, a template in a file of its own hides all those in JSON files.
    let template = |file, name| match json::read_text(&folder.join(file)) {
        Err(CheckpointError::MissingFile { .. }) if folder.join(TEMPLATE_JINJA).exists() => Ok(None),
        Err(CheckpointError::MissingFile { .. }) => {
            Ok(template_in(&optional(TEMPLATE_JSON)?, name)?.or(template_in(&tokenizer_config, name)?))
        }
        text => text.map(Some),
    };
    Ok(ModelCard {
        name: name.to_owned(),
        tokenizer,
        chat_template: template(TEMPLATE_JINJA, "default")?,
        tool_use_template: template(TOOL_USE_JINJA, "tool_use")?,
        tool_call_parser: None,
        reasoning_parser: None,
        special_tokens,
        eos_ids,
        vocab_size: vocab as u32,
        context_length: context_length as u32,
        sampling: sampling_in(&generation)?,
    })
}

fn eos_ids_in(json: &Object) -> Result<Vec<TokenId>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a token id or a list of them")]
    enum Ids {
        One(i64),
        Many(Vec<i64>),
    }
    let ids = match json.get("eos_token_id")? {
        Some(Ids::One(id)) => vec![id],
        Some(Ids::Many(ids)) => ids,
        None => Vec::new(),
    };
    // Some configs write -1 for "none".
    Ok(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
}

/// The id of a special token. Special tokens are always among the tokenizer's `added_tokens`.
fn token_id(path: &Path, tokenizer: &str, token: &str) -> Result<Option<TokenId>> {
    #[derive(Deserialize)]
    struct Added {
        id: TokenId,
        content: String,
    }
    #[derive(Deserialize)]
    struct AddedOnly {
        #[serde(default)]
        added_tokens: Vec<Added>,
    }
    let added = json::parse::<AddedOnly>(path, tokenizer)?.added_tokens;
    Ok(added.iter().find(|added| added.content == token).map(|added| added.id))
}

fn template_in(json: &Object, name: &str) -> Result<Option<String>> {
    #[derive(Deserialize)]
    struct Named {
        name: String,
        template: String,
    }
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a template or a list of named templates")]
    enum Templates {
        One(String),
        Many(Vec<Named>),
    }
    Ok(json.get("chat_template")?.and_then(|templates| match templates {
        Templates::One(template) => Some(template).filter(|_| name == "default"),
        Templates::Many(all) => all.into_iter().find(|named| named.name == name).map(|named| named.template),
    }))
}

pub(crate) fn sampling_in(json: &Object) -> Result<SamplingDefaults> {
    let within = |key, range: RangeInclusive<f32>| match json.get::<f32>(key)? {
        Some(value) if !range.contains(&value) => Err(json.invalid(format!("{key} cannot be {value}"))),
        value => Ok(value),
    };
    Ok(SamplingDefaults {
        temperature: within("temperature", 0.0..=f32::MAX)?,
        // Both 0 and -1 are written for "off".
        top_k: json.get::<i64>("top_k")?.and_then(|k| k.try_into().ok()).filter(|&k| k > 0),
        top_p: within("top_p", f32::MIN_POSITIVE..=1.0)?,
        min_p: within("min_p", 0.0..=1.0)?,
        repetition_penalty: within("repetition_penalty", f32::MIN_POSITIVE..=f32::MAX)?,
    })
}
