//! The fields that all the routes share, their defaults and their limits.

use std::collections::BTreeMap;
use std::sync::Arc;

use baton_request::{Failure, Grammar, ModelCard, Namespace, PromptScoring, Request, Sampling, Stop, TokenId};
use serde_json::value::RawValue;

use super::{response_format, unsupported};
use crate::choice::{Prompt, TextOptions};
use crate::fields::{Fields, at_most, shorten};
use crate::grammar::{Constraints, OutputFormat};
use crate::model::Model;
use crate::random::random;
use crate::text::{AnswerForm, ReasoningMode, StopString};
use crate::tools::ToolSet;

/// The most choices in one request: prompts times samples.
pub(super) const MAX_CHOICES: usize = 256;
const MAX_SAMPLES: u32 = 128;
const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_STOP_IDS: usize = 1024;
const MAX_BIASES: usize = 4096;
const MAX_SALT_BYTES: usize = 1024;
/// The most top logprobs in one reply, which is held in memory whole.
const MAX_ALTERNATIVES: usize = 1 << 22;
/// A lower temperature is greedy.
const MIN_TEMPERATURE: f32 = 1e-6;

/// A route's names for the fields that routes name differently. The first that a request has wins.
pub(super) struct FieldNames {
    pub max_tokens: &'static [&'static str],
    pub min_tokens: &'static str,
    pub default_max_tokens: Option<u32>,
}

/// Everything about a request but its prompt.
#[derive(Clone)]
pub(super) struct Params {
    pub samples: u32,
    pub text: TextOptions,
    pub namespace: Namespace,
    /// The number of top logprobs for each output token, if logprobs are wanted.
    pub logprobs: Option<u32>,
    /// The first prompt position whose logprob is wanted.
    pub score_from: Option<u32>,
    /// The tokens whose logprobs are wanted wherever any is.
    pub asked_tokens: Vec<TokenId>,
    format: Option<Arc<(&'static str, OutputFormat)>>,
    grammar: Option<Grammar>,
    sampling: Sampling,
    seed: Option<u64>,
    stop: Stop,
    default_max_tokens: Option<u32>,
}

impl Params {
    /// Reads the shared fields. The caller sets the namespace and the logprobs, which each route keeps in a different
    /// place.
    pub fn read(fields: &mut Fields, names: &FieldNames, card: &ModelCard) -> Result<Self, Failure> {
        unsupported::refuse(fields)?;
        let seeds = i128::from(i64::MIN)..=i128::from(u64::MAX);
        let seed = fields.integer("seed", seeds.clone())?.or(fields.integer("sampling_seed", seeds)?);
        let format = response_format::read(fields)?.map(Arc::new);
        // llama.cpp's name for the limit, where -1 is none.
        let n_predict = fields.integer("n_predict", -1..=i64::from(u32::MAX))?.map(|most| u32::try_from(most).ok());
        let stop = read_stop(fields, names, card)?;
        Ok(Self {
            grammar: Constraints { format: format.as_deref(), ..Constraints::default() }.grammar()?,
            format,
            samples: fields.integer("n", 1..=MAX_SAMPLES)?.unwrap_or(1),
            text: read_text_options(fields)?,
            namespace: Namespace::default(),
            logprobs: None,
            score_from: None,
            asked_tokens: Vec::new(),
            sampling: read_sampling(fields, card)?,
            seed: seed.map(|seed| seed as u64),
            stop: Stop { max_tokens: stop.max_tokens.or(n_predict.flatten()), ..stop },
            default_max_tokens: names.default_max_tokens.filter(|_| n_predict.is_none()),
        })
    }

    /// Lets a chat's answer have reasoning and tool calls, in its grammar and in its parser.
    pub fn set_chat_form(&mut self, thinking: ReasoningMode, tools: Option<ToolSet>) -> Result<(), Failure> {
        self.grammar = Constraints { format: self.format.as_deref(), tools: tools.as_ref(), thinking }.grammar()?;
        let has_format = self.format.is_some();
        self.text.form = AnswerForm { thinking, keeps_reasoning: false, tools: tools.map(Arc::new), has_format };
        Ok(())
    }

    /// A seed for a request that gave none. It has 53 bits, so that it survives a client that reads JSON numbers as
    /// doubles. A greedy answer needs no seed.
    fn random_seed(&self) -> u64 {
        if self.sampling.temperature == 0.0 { 0 } else { random() >> 11 }
    }

    pub fn prompt(&self, id: &str, tokens: Vec<TokenId>, card: &ModelCard) -> Result<Prompt, Failure> {
        let length = u32::try_from(tokens.len()).unwrap_or(u32::MAX);
        let room = card.context_length.saturating_sub(length).max(1);
        let default = self.default_max_tokens.map(|default| default.max(self.stop.min_tokens).min(room));
        let from = self.score_from.map(|from| from.max(1)).filter(|&from| from < length);
        let mut request = Request {
            grammar: self.grammar.clone(),
            id: id.to_owned(),
            prompt: tokens,
            namespace: self.namespace.clone(),
            sampling: Sampling { seed: self.seed.unwrap_or_else(|| self.random_seed()), ..self.sampling.clone() },
            stop: Stop { max_tokens: self.stop.max_tokens.or(default), ..self.stop.clone() },
            logprobs: self.logprobs,
            prompt_scoring: from.zip(self.logprobs).map(|(from, top)| PromptScoring { from, top }),
            asked_tokens: self.asked_tokens.clone(),
            ..Request::default()
        };
        // Whatever `ignore_eos` says, nothing else can follow the end of a grammar.
        request.stop.ids.extend(card.eos_ids.iter().filter(|_| self.grammar.is_some()));
        request.validate(card.vocab_size, card.context_length)?;
        Ok(Prompt { request, samples: self.samples, text: self.text.clone(), experts_from: 0 })
    }
}

fn read_sampling(fields: &mut Fields, card: &ModelCard) -> Result<Sampling, Failure> {
    let defaults = card.sampling;
    let mut number = |name| Ok::<_, Failure>(fields.get::<f64>(name)?.map(|x| x as f32));
    let temperature = number("temperature")?.or(defaults.temperature).unwrap_or(1.0);
    Ok(Sampling {
        temperature: if (0.0..MIN_TEMPERATURE).contains(&temperature) { 0.0 } else { temperature },
        top_p: number("top_p")?.or(defaults.top_p).unwrap_or(1.0),
        min_p: number("min_p")?.or(defaults.min_p).unwrap_or(0.0),
        frequency_penalty: number("frequency_penalty")?.unwrap_or(0.0),
        presence_penalty: number("presence_penalty")?.unwrap_or(0.0),
        repetition_penalty: number("repetition_penalty")?.or(defaults.repetition_penalty).unwrap_or(1.0),
        top_k: match fields.integer("top_k", -1..=i64::from(u32::MAX))? {
            Some(top_k) => top_k.max(0) as u32,
            None => defaults.top_k.unwrap_or(0),
        },
        logit_bias: read_logit_bias(fields)?,
        ..Sampling::default()
    })
}

fn read_logit_bias(fields: &mut Fields) -> Result<Vec<(TokenId, f32)>, Failure> {
    let biases: BTreeMap<String, Option<f64>> = fields.get("logit_bias")?.unwrap_or_default();
    at_most("logit_bias", biases.len(), MAX_BIASES, "entries")?;
    let entry = |(key, bias): (String, f64)| match key.parse() {
        Ok(id) => Ok((id, bias as f32)),
        Err(_) => Err(Failure::invalid("logit_bias", format!("logit_bias key {:?} is not a token id", shorten(&key)))),
    };
    biases.into_iter().filter_map(|(key, bias)| Some((key, bias?))).map(entry).collect()
}

fn read_stop(fields: &mut Fields, names: &FieldNames, card: &ModelCard) -> Result<Stop, Failure> {
    let mut max_tokens = None;
    for name in names.max_tokens {
        max_tokens = max_tokens.or(fields.integer(name, 0..=u32::MAX)?);
    }
    let mut ids: Vec<TokenId> = fields.list("stop_token_ids", MAX_STOP_IDS)?;
    if !fields.flag("ignore_eos")? {
        ids.extend(&card.eos_ids);
    }
    let min_tokens = fields.integer(names.min_tokens, 0..=card.context_length)?.unwrap_or(0);
    Ok(Stop { max_tokens, min_tokens, ids })
}

fn read_text_options(fields: &mut Fields) -> Result<TextOptions, Failure> {
    let stops: Vec<String> = fields.list("stop", MAX_STOP_STRINGS)?;
    at_most("stop", stops.iter().map(String::len).max().unwrap_or(0), MAX_STOP_BYTES, "bytes in one string")?;
    Ok(TextOptions {
        stops: stops.into_iter().filter(|stop| !stop.is_empty()).map(StopString::new).collect(),
        keep_stop: fields.flag("no_stop_trim")? | fields.flag("include_stop_str_in_output")?,
        skip_special_tokens: fields.get("skip_special_tokens")?.unwrap_or(true),
        ..TextOptions::default()
    })
}

/// The namespace that a request asks for. It parses the fields itself, because a parser's error would quote them.
pub(super) fn namespace(cache_salt: Option<&RawValue>, extra_key: Option<&RawValue>) -> Result<Namespace, Failure> {
    let text = |name, raw: Option<&RawValue>| {
        let text = raw.map_or(Ok(String::new()), |raw| serde_json::from_str(raw.get()));
        let text = text.map_err(|_| Failure::invalid(name, format!("{name} must be a string of Unicode text")))?;
        at_most(name, text.len(), MAX_SALT_BYTES, "bytes").map(|()| text)
    };
    Ok(Namespace {
        cache_salt: text("cache_salt", cache_salt)?,
        extra_key: text("extra_key", extra_key)?,
        ..Namespace::default()
    })
}

/// A prompt as it was sent.
pub(super) enum Input {
    Text(String),
    Tokens(Vec<TokenId>),
}

impl Input {
    /// Reads text, token ids, or a list of either, and says whether it was such a list.
    pub fn read(fields: &mut Fields, name: &str) -> Result<(Vec<Self>, bool), Failure> {
        let json = fields.peek(name).ok_or_else(|| Failure::invalid(name, format!("{name} is required")))?;
        Ok(match json.strip_prefix('[').map(|items| items.trim_start().as_bytes().first()) {
            None => (fields.get(name)?.into_iter().map(Self::Text).collect(), false),
            Some(Some(b'"')) => (fields.list(name, MAX_CHOICES)?.into_iter().map(Self::Text).collect(), true),
            Some(Some(b'[')) => (fields.list(name, MAX_CHOICES)?.into_iter().map(Self::Tokens).collect(), true),
            Some(_) => (fields.get(name)?.into_iter().map(Self::Tokens).collect(), false),
        })
    }

    pub fn tokens(&self, model: &Model, add_special_tokens: bool) -> Result<Vec<TokenId>, Failure> {
        match self {
            Self::Text(text) => model.encode(text, add_special_tokens),
            Self::Tokens(tokens) => Ok(tokens.clone()),
        }
    }
}

pub(super) fn check_choices(choices: usize) -> Result<(), Failure> {
    at_most("n", choices, MAX_CHOICES, "choices over all the prompts")
}

/// Refuses a reply that could grow too large to hold.
pub(super) fn check_totals(prompts: &[Prompt], card: &ModelCard) -> Result<(), Failure> {
    let alternatives = |Prompt { request, samples, .. }: &Prompt| {
        let length = request.prompt.len();
        let output = request.stop.max_tokens.map_or(card.context_length as usize - length, |most| most as usize);
        let scored = request.prompt_scoring.map_or(0, |scoring| length - scoring.from as usize);
        let top = request.logprobs.unwrap_or(0) as usize + request.asked_tokens.len();
        // Each sample repeats the prompt's scores, even if they have no alternatives.
        *samples as usize * (output * top + scored * top.max(1))
    };
    let total = prompts.iter().map(alternatives).sum();
    at_most("top_logprobs", total, MAX_ALTERNATIVES, "alternatives over all the tokens that the reply may have")
}
