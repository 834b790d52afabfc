//! Writes what `tokenizer_config.json` says about encoding into the text of `tokenizer.json`.
//!
//! The frontend then needs the one text, and its fingerprint covers all that turns text into tokens. A tokenizer that agrees
//! with its config is returned as it was read.

mod tiktoken;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use baton_request::TokenId;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

pub(crate) use self::tiktoken::TIKTOKEN;
use crate::error::{CheckpointError, Result};
use crate::json::{self, Object};

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";

/// Classes that begin a text with BOS unless `add_bos_token` is false, whatever `tokenizer.json` says.
const BOS_CLASSES: [&str; 4] = ["LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer"];
/// A class that takes no notice of `add_bos_token`.
const NO_BOS_CLASS: &str = "Qwen2Tokenizer";
const TOKEN_FLAGS: [&str; 5] = ["single_word", "lstrip", "rstrip", "normalized", "special"];

/// The tokens of the tokenizer `text`, with their ids. A Unigram model lists them, and the others map them to their ids.
pub(crate) fn tokens(folder: &Path, text: &str) -> Result<BTreeSet<(u64, String)>> {
    let json: Value = json::parse(&folder.join(TOKENIZER), text)?;
    let vocab = &json["model"]["vocab"];
    let mapped = vocab.as_object().into_iter().flatten().map(|(token, id)| (id.as_u64(), Some(token.as_str())));
    let listed = (0..).zip(vocab.as_array().into_iter().flatten()).map(|(id, it)| (Some(id), it[0].as_str()));
    let added =
        json["added_tokens"].as_array().into_iter().flatten().map(|it| (it["id"].as_u64(), it["content"].as_str()));
    Ok(mapped.chain(listed).chain(added).filter_map(|(id, token)| Some((id?, token?.to_owned()))).collect())
}

pub(crate) fn read(folder: &Path) -> Result<String> {
    let (path, config) = (folder.join(TOKENIZER), Object::read_optional(&folder.join(TOKENIZER_CONFIG))?);
    if config.get("split_special_tokens")? == Some(true) {
        return Err(CheckpointError::unsupported("split_special_tokens", "special tokens that are read whole"));
    }
    let text = match json::read_text(&path) {
        Err(CheckpointError::MissingFile { .. }) if folder.join(TIKTOKEN).exists() => {
            tiktoken::read(&folder.join(TIKTOKEN), &config)?
        }
        text => text?,
    };
    let named = special_tokens(folder, &config)?;
    let mut tokenizer = Tokenizer { parts: json::parse(&path, &text)?, text, path, is_changed: false };
    tokenizer.add_tokens(&config, &named)?;
    tokenizer.set_bos(&config, named.get("bos_token"))?;
    if let Some(is_added) = config.get("add_prefix_space")? {
        tokenizer.set_prefix_space(is_added)?;
    }
    Ok(if tokenizer.is_changed { serde_json::to_string(&tokenizer.parts).expect("it is JSON") } else { tokenizer.text })
}

/// The text of `bos_token` and the like, by name.
pub(crate) fn special_tokens(folder: &Path, tokenizer_config: &Object) -> Result<BTreeMap<String, String>> {
    let mut tokens = special_tokens_in(&Object::read_optional(&folder.join(SPECIAL_TOKENS))?);
    tokens.extend(special_tokens_in(tokenizer_config));
    Ok(tokens)
}

/// A token is its text, or an object whose `content` is its text. That leaves out flags such as `add_bos_token`.
fn special_tokens_in(json: &Object) -> BTreeMap<String, String> {
    let tokens = json.fields().iter().filter(|(key, _)| key.ends_with("_token"));
    let text = |value: &Value| Some(value.get("content").unwrap_or(value).as_str()?.to_owned());
    tokens.filter_map(|(key, value)| Some((key.clone(), text(value)?))).collect()
}

struct Tokenizer {
    path: PathBuf,
    /// The file's original text.
    text: String,
    /// The file's top-level values. They stay unparsed, because the vocabulary is large and is not changed.
    parts: BTreeMap<String, Box<RawValue>>,
    is_changed: bool,
}

impl Tokenizer {
    fn part(&self, name: &str) -> Result<Value> {
        self.parts.get(name).map_or(Ok(Value::Null), |raw| json::parse(&self.path, raw.get()))
    }

    fn set_part(&mut self, name: &str, value: Value) -> Result<()> {
        if self.part(name)? != value {
            self.parts.insert(name.to_owned(), to_raw_value(&value).expect("it is JSON"));
            self.is_changed = true;
        }
        Ok(())
    }

    fn added_tokens(&self) -> Result<Vec<Value>> {
        let tokens = self.part("added_tokens")?;
        Ok(tokens.as_array().into_iter().flatten().filter(|token| token.is_object()).cloned().collect())
    }

    /// Adds the tokens of `added_tokens_decoder`, with their flags, and makes special the words that the config names so.
    fn add_tokens(&mut self, config: &Object, named: &BTreeMap<String, String>) -> Result<()> {
        let mut tokens = self.added_tokens()?;
        let content = |token: &Value| token.get("content").unwrap_or(token).as_str().map(str::to_owned);
        let mut places: BTreeMap<String, usize> =
            tokens.iter().enumerate().filter_map(|(place, token)| Some((content(token)?, place))).collect();
        let listed: BTreeMap<TokenId, Value> = config.get("added_tokens_decoder")?.unwrap_or_default();
        for (id, listed) in listed {
            let Some(text) = content(&listed) else { continue };
            let place = *places.entry(text).or_insert_with_key(|text| {
                tokens.push(added_token(id, text, listed["special"] == true));
                tokens.len() - 1
            });
            for flag in TOKEN_FLAGS.into_iter().filter(|flag| listed[flag].is_boolean()) {
                tokens[place][flag] = listed[flag].clone();
            }
        }
        let lists = ["additional_special_tokens", "extra_special_tokens"].map(|key| config.fields().get(key));
        let unnamed = lists.into_iter().flatten().filter_map(Value::as_array).flatten().filter_map(content);
        let mut missing: Vec<_> =
            named.values().cloned().chain(unnamed).filter(|it| !places.contains_key(it)).collect();
        missing.sort_unstable();
        missing.dedup();
        let model = if missing.is_empty() { Value::Null } else { self.part("model")? };
        for text in missing {
            tokens.extend(id_in(&model["vocab"], &text).map(|id| added_token(id, &text, true)));
        }
        if tokens.is_empty() { Ok(()) } else { self.set_part("added_tokens", tokens.into()) }
    }

    /// `add_eos_token` is left to `tokenizer.json`, as SGLang leaves it.
    fn set_bos(&mut self, config: &Object, bos: Option<&String>) -> Result<()> {
        let class: String = config.get("tokenizer_class")?.unwrap_or_default();
        let is_wanted = match (class.trim_end_matches("Fast"), config.get("add_bos_token")?) {
            (class, flag) if BOS_CLASSES.contains(&class) => flag.unwrap_or(true),
            (class, Some(true)) if class != NO_BOS_CLASS => true,
            _ => return Ok(()),
        };
        let mut processor = self.part("post_processor")?;
        let is_added = steps(&mut processor, "processors").any(|step| step["single"][0]["SpecialToken"].is_object());
        let replacement = match bos {
            _ if is_wanted == is_added => return Ok(()),
            _ if !is_wanted => Value::Null,
            None => return Ok(()),
            Some(bos) => {
                let added = self.added_tokens()?.into_iter().find(|token| token["content"] == **bos);
                let unknown = || config.invalid(format!("bos_token {bos:?} is not a token of {TOKENIZER}"));
                bos_processor(bos, added.ok_or_else(unknown)?["id"].take())
            }
        };
        self.set_part("post_processor", replacement)
    }

    /// Each kind of tokenizer has its own way to put a space before a text, and to take it off again.
    fn set_prefix_space(&mut self, is_added: bool) -> Result<()> {
        for (name, list) in [("normalizer", "normalizers"), ("pre_tokenizer", "pretokenizers"), ("decoder", "decoders")]
        {
            let mut part = self.part(name)?;
            if name == "pre_tokenizer" && part["type"] == "ByteLevel" {
                part["add_prefix_space"] = is_added.into();
            }
            for step in steps(&mut part, list).filter(|step| step["type"] == "Metaspace") {
                if is_added == (step["prepend_scheme"] == "never") {
                    step["prepend_scheme"] = if is_added { "first" } else { "never" }.into();
                    step.as_object_mut().and_then(|step| step.shift_remove("add_prefix_space"));
                }
            }
            if let Some(steps) = part.get_mut(list).and_then(Value::as_array_mut).filter(|_| !is_added) {
                steps.retain(|step| step["prepend"] != "▁" && !(step["content"] == " " && step["start"] == 1));
            }
            self.set_part(name, part)?;
        }
        Ok(())
    }
}

/// The steps of a part, which is one step or a sequence of them under the key `list`.
fn steps<'a>(part: &'a mut Value, list: &str) -> std::slice::IterMut<'a, Value> {
    if part.get(list).is_some_and(Value::is_array) {
        part[list].as_array_mut().expect("it is a list").iter_mut()
    } else {
        std::slice::from_mut(part).iter_mut()
    }
}

/// The `post_processor` that starts a text with the token `bos`.
pub(crate) fn bos_processor(bos: &str, id: Value) -> Value {
    let first = json!({"SpecialToken": {"id": bos, "type_id": 0}});
    let [a, b] = ["A", "B"].map(|id| json!({"Sequence": {"id": id, "type_id": 0}}));
    json!({
        "type": "TemplateProcessing",
        "single": [first, a],
        "pair": [first, a, first, b],
        "special_tokens": {bos: {"id": bos, "ids": [id], "tokens": [bos]}},
    })
}

pub(crate) fn added_token(id: TokenId, content: &str, is_special: bool) -> Value {
    json!({
        "id": id,
        "content": content,
        "single_word": false,
        "lstrip": false,
        "rstrip": false,
        "normalized": !is_special,
        "special": is_special,
    })
}

/// A token's id. A BPE vocabulary maps tokens to ids, and a Unigram one lists tokens with their scores.
fn id_in(vocabulary: &Value, token: &str) -> Option<TokenId> {
    let id = match vocabulary {
        Value::Array(scored) => scored.iter().position(|entry| entry[0] == token).map(|index| index as u64),
        ids => ids[token].as_u64(),
    };
    id?.try_into().ok()
}
