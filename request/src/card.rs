//! What the frontend must know of a model to turn text into requests.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::TokenId;

/// A model without its weights. A router gets it from a worker, so it needs no checkpoint of its own.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelCard {
    /// The name that clients see.
    pub name: String,
    /// The text of `tokenizer.json`.
    pub tokenizer: String,
    /// The Jinja chat template, if the checkpoint has one.
    pub chat_template: Option<String>,
    /// The template named `tool_use`, which takes its place in a chat that offers tools.
    pub tool_use_template: Option<String>,
    /// The name of the format of tool calls. Without one, the template shows the format.
    pub tool_call_parser: Option<String>,
    /// The same for reasoning.
    pub reasoning_parser: Option<String>,
    /// Variables that templates use, such as `bos_token`.
    pub special_tokens: BTreeMap<String, String>,
    /// Tokens that end an answer.
    pub eos_ids: Vec<TokenId>,
    /// Token ids are below this. It can exceed the tokenizer's own count.
    pub vocab_size: u32,
    /// The most tokens in a prompt and its answer together.
    pub context_length: u32,
    /// Sampling defaults from `generation_config.json`.
    pub sampling: SamplingDefaults,
}

/// Values that the checkpoint recommends for fields that a request leaves out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs, reason = "the fields are those of `Sampling`")]
pub struct SamplingDefaults {
    pub temperature: Option<f32>,
    pub top_k: Option<u32>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repetition_penalty: Option<f32>,
}
