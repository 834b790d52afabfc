//! Writes the `tokenizer.json` that a file's vocabulary stands for.

use std::borrow::Cow;
use std::collections::HashMap;

use baton_request::TokenId;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::metadata::Metadata;
use super::pretokenizers::{Pretokenizer, byte_level};
use crate::error::{CheckpointError, Result};
use crate::tokenizer::{added_token, bos_processor};

/// SentencePiece's space.
const SPACE: &str = "▁";
/// A piece is cut at every place to find its merges, so its length is bounded.
const MAX_PIECE_BYTES: usize = 256;
/// Several times the text of the merges of the largest published SentencePiece vocabulary, Gemma's.
const MAX_MERGE_BYTES: usize = 24 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenType {
    Normal,
    /// A special token.
    Control,
    /// An added token that is not special.
    UserDefined,
    /// One that only fills a row of the embedding.
    Unused,
    /// `<0x00>` to `<0xFF>`.
    Byte,
}

/// A file's tokens, by id.
pub(super) struct Vocabulary<'a> {
    metadata: &'a Metadata,
    pub tokens: Vec<(Cow<'a, str>, TokenType)>,
}

#[derive(Serialize)]
struct TokenizerJson<'a> {
    version: &'static str,
    added_tokens: Vec<Value>,
    #[serde(flatten)]
    steps: Value,
    model: Bpe<'a>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Bpe<'a> {
    unk_token: Option<&'a str>,
    fuse_unk: bool,
    byte_fallback: bool,
    ignore_merges: bool,
    #[serde(serialize_with = "in_order")]
    vocab: HashMap<&'a str, TokenId>,
    merges: Vec<(&'a str, &'a str)>,
}

fn in_order<S: Serializer>(ids: &HashMap<&str, TokenId>, serializer: S) -> std::result::Result<S::Ok, S::Error> {
    let mut ids = Vec::from_iter(ids);
    ids.sort_unstable_by_key(|&(_, id)| id);
    serializer.collect_map(ids)
}

impl<'a> Vocabulary<'a> {
    pub fn read(metadata: &'a Metadata) -> Result<Self> {
        let (texts, types) =
            (metadata.strings("tokenizer.ggml.tokens")?, metadata.numbers("tokenizer.ggml.token_type")?);
        if texts.is_empty() || !(types.is_empty() || types.len() == texts.len()) {
            return Err(metadata.invalid(format!("it has {} tokens, and types for {}", texts.len(), types.len())));
        }
        // The converter calls some of Gemma 4's special tokens user-defined, so that llama.cpp prints them.
        let are_all_special = metadata.require::<String>("tokenizer.ggml.model")? == "gemma4";
        let token = |(id, text): (usize, &'a str)| match types.get(id).map(|&kind| kind as u32) {
            _ if text.is_empty() => (text.into(), TokenType::Unused),
            // Older converters call their padding user-defined.
            Some(4) if text == format!("[PAD{id}]") => (text.into(), TokenType::Unused),
            Some(4) if are_all_special => (text.into(), TokenType::Control),
            Some(2 | 3) => (text.into(), TokenType::Control),
            Some(4) => (text.into(), TokenType::UserDefined),
            Some(5) => (text.into(), TokenType::Unused),
            Some(6) => (text.into(), TokenType::Byte),
            _ => (text.into(), TokenType::Normal),
        };
        Ok(Self { metadata, tokens: texts.into_iter().enumerate().map(token).collect() })
    }

    /// The token that has a role such as `bos`, if the file names one that it has.
    pub fn special(&self, role: &str) -> Result<Option<(TokenId, &str)>> {
        let id = self.metadata.get::<i64>(&format!("tokenizer.ggml.{role}_token_id"))?;
        let id = id.and_then(|id| TokenId::try_from(id).ok());
        Ok(id.and_then(|id| Some((id, &*self.tokens.get(id as usize)?.0))))
    }

    /// The text of `tokenizer.json`.
    pub fn into_json(mut self) -> Result<String> {
        let metadata = self.metadata;
        let flag = |key, absent| {
            Ok::<bool, CheckpointError>(metadata.get(&format!("tokenizer.ggml.{key}"))?.unwrap_or(absent))
        };
        let kind: String = metadata.require("tokenizer.ggml.model")?;
        let pre: String = metadata.get("tokenizer.ggml.pre")?.unwrap_or("default".into());
        // The others have SentencePiece's spaces and bytes, and no words.
        let words = match (kind.as_str(), pre.as_str()) {
            ("llama" | "gemma4", _) | ("gpt2", "gemma4" | "granite-embed-multi-311m") => None,
            ("gpt2", _) => Some(Pretokenizer::named(&pre, &metadata.require::<String>("general.architecture")?)?),
            _ => {
                return Err(CheckpointError::unsupported(
                    format!("the GGUF tokenizer {kind:?}"),
                    "gpt2, llama, gemma4",
                ));
            }
        };
        let adds_space = flag("add_space_prefix", kind == "llama")?;
        let mut steps = match &words {
            Some(words) => json!({
                "normalizer": flag("normalizer.nfc", words.is_nfc)?.then(|| json!({"type": "NFC"})),
                "pre_tokenizer": words.to_json(adds_space),
                "decoder": byte_level(true, true),
            }),
            None => sentencepiece_steps(adds_space, metadata.get("tokenizer.ggml.metaspace.prepend_scheme")?),
        };
        if flag("add_bos_token", words.as_ref().is_none_or(|words| words.adds_bos))? {
            steps["post_processor"] = self.special("bos")?.map(|(id, text)| bos_processor(text, id.into())).into();
        }

        let added_tokens = self.added_tokens(words.is_none() && !adds_space);
        let usable = (0..self.tokens.len()).rev().filter(|&id| self.tokens[id].1 != TokenType::Unused);
        let vocab: HashMap<&str, TokenId> = usable.map(|id| (&*self.tokens[id].0, id as TokenId)).collect();
        let model = Bpe {
            unk_token: self.special("unknown")?.map(|it| it.1).filter(|it| words.is_none() && vocab.contains_key(it)),
            fuse_unk: words.is_none(),
            byte_fallback: words.is_none(),
            ignore_merges: words.is_some_and(|words| words.ignores_merges),
            merges: if kind == "llama" { self.merges_by_score(&vocab)? } else { self.listed_merges(&vocab)? },
            vocab,
        };
        Ok(serde_json::to_string(&TokenizerJson { version: "1.0", added_tokens, steps, model }).expect("it is JSON"))
    }

    /// The converter writes Gemma's runs of SentencePiece's spaces as plain ones. With `restores_spaces`, that is undone.
    fn added_tokens(&mut self, restores_spaces: bool) -> Vec<Value> {
        let is_added = |kind| matches!(kind, TokenType::Control | TokenType::UserDefined);
        let added = (0..).zip(&mut self.tokens).filter(|(_, token)| is_added(token.1)).map(|(id, (text, kind))| {
            let is_spaces = restores_spaces && *kind == TokenType::UserDefined && text.contains(' ');
            if is_spaces {
                *text = text.replace(' ', SPACE).into();
            }
            let mut token = added_token(id, text, *kind == TokenType::Control);
            token["normalized"] = is_spaces.into();
            token
        });
        added.collect()
    }

    fn listed_merges(&self, vocab: &HashMap<&str, TokenId>) -> Result<Vec<(&'a str, &'a str)>> {
        let parse = |(index, merge): (usize, &'a str)| {
            let is_known = |(left, right): &(&str, &str)| {
                [*left, *right, [*left, *right].concat().as_str()].iter().all(|token| vocab.contains_key(token))
            };
            let unknown = || self.metadata.invalid(format!("merge {index} of its tokenizer has a token that it lacks"));
            merge.split_once(' ').filter(is_known).ok_or_else(unknown)
        };
        self.metadata.strings("tokenizer.ggml.merges")?.into_iter().enumerate().map(parse).collect()
    }

    /// SentencePiece joins the two neighbours that make the piece with the best score.
    fn merges_by_score(&self, vocab: &HashMap<&str, TokenId>) -> Result<Vec<(&str, &str)>> {
        let scores = self.metadata.numbers("tokenizer.ggml.scores")?;
        let score = |id: usize| scores.get(id).copied().unwrap_or(0.0);
        let mut pieces = Vec::from_iter((0..self.tokens.len()).filter(|&id| self.tokens[id].1 == TokenType::Normal));
        pieces.sort_by(|&a, &b| score(b).total_cmp(&score(a)));
        let (mut merges, mut bytes) = (Vec::new(), 0);
        for id in pieces {
            let piece = &*self.tokens[id].0;
            if piece.len() > MAX_PIECE_BYTES {
                return Err(self.metadata.invalid(format!("token {id} is longer than {MAX_PIECE_BYTES} bytes")));
            }
            let cuts = piece.char_indices().rev().map(|(at, _)| piece.split_at(at));
            let before = merges.len();
            merges.extend(cuts.filter(|(left, right)| vocab.contains_key(left) && vocab.contains_key(right)));
            bytes += (merges.len() - before) * piece.len();
            if bytes > MAX_MERGE_BYTES {
                let problem = format!("the merges of its tokens would take more than {} MiB", MAX_MERGE_BYTES >> 20);
                return Err(self.metadata.invalid(problem));
            }
        }
        Ok(merges)
    }
}

/// Without a `scheme`, a space leads each stretch of text between special tokens, as in Llama 2.
fn sentencepiece_steps(adds_space: bool, scheme: Option<String>) -> Value {
    let replace = |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
    let (mut normalizers, mut pre_tokenizer) = (vec![replace(" ", SPACE)], Value::Null);
    let mut decoders = vec![replace(SPACE, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if adds_space && scheme.as_deref() != Some("never") {
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
        match scheme.filter(|scheme| scheme == "first" || scheme == "always") {
            Some(scheme) => {
                pre_tokenizer =
                    json!({"type": "Metaspace", "replacement": SPACE, "prepend_scheme": scheme, "split": false});
                normalizers.clear();
            }
            None => normalizers.insert(0, json!({"type": "Prepend", "prepend": SPACE})),
        }
    }
    json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": decoders},
    })
}
