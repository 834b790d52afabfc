//! `/generate`, in SGLang's shapes.

use std::borrow::Cow;
use std::io::{self, Write};
use std::time::Instant;

use baton_request::{CachedTokens, Failure, MAX_ASKED_TOKENS, MAX_TOP_LOGPROBS, Scored, TokenId};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::output::Lazy;
use super::params::{FieldNames, Input, MAX_CHOICES, Params, check_choices, namespace};
use super::{Context, Endpoint, Streaming, check_id, rename_prompt, sse, to_f64, unsupported};
use crate::choice::{Choice, Cursor, FinishReason, Prompt, VersionSpan};
use crate::error::ApiError;
use crate::experts::ExpertsView;
use crate::fields::Fields;
use crate::model::Model;
use crate::text::Vocabulary;

const NAMES: FieldNames =
    FieldNames { max_tokens: &["max_new_tokens"], min_tokens: "min_new_tokens", default_max_tokens: Some(128) };
const SAMPLING_PARAMS: &str = "frequency_penalty ignore_eos include_stop_str_in_output json_schema logit_bias \
                               max_new_tokens min_new_tokens min_p n n_predict no_stop_trim presence_penalty regex \
                               repetition_penalty response_format sampling_seed seed skip_special_tokens stop \
                               stop_token_ids temperature top_k top_p";

pub(crate) struct Native {
    /// Whether the reply is a list, and events carry an index.
    many: bool,
    /// Whether logprobs carry their tokens' text.
    with_text: bool,
    /// By prompt: the first position in `input_token_logprobs`.
    score_from: Vec<Option<u32>>,
    arrived: Instant,
    /// Whether each event has only what is new.
    is_incremental: bool,
    returns_token_ids: bool,
}

impl Endpoint for Native {
    const ROUTE: &'static str = "/generate";

    fn read(
        fields: &mut Fields,
        Context { model, id, frontend, .. }: &Context,
    ) -> Result<(Self, Vec<Prompt>), Failure> {
        let arrived = Instant::now();
        let asked_tokens = fields.get::<&RawValue>("token_ids_logprob")?;
        unsupported::refuse(fields)?;
        unsupported::refuse_misplaced(fields, SAMPLING_PARAMS, "belongs in sampling_params")?;
        unsupported::refuse_misplaced(
            fields,
            "max_completion_tokens max_tokens",
            "is max_new_tokens in sampling_params",
        )?;
        let with_text = fields.flag("return_text_in_logprobs")?;
        let name = match (fields.peek("text"), fields.peek("input_ids")) {
            (Some(_), None) => "text",
            (None, Some(_)) => "input_ids",
            _ => return Err(Failure::invalid("text", "give either text or input_ids")),
        };
        let (inputs, batch) = Input::read(fields, name)?;
        let mut params = read_params(fields, model, inputs.len())?;
        asked_tokens.into_iter().try_for_each(|raw| read_asked_tokens(raw, &mut params))?;
        let choices = params.iter().map(|params| params.samples as usize).sum();
        check_choices(choices)?;
        let ids: Vec<Option<String>> = per_prompt(fields, "rid", inputs.len())?;
        ids.iter().flatten().try_for_each(|id| check_id("rid", id))?;
        let prompts = inputs.iter().zip(&params).zip(&ids).map(|((input, params), rid)| {
            params.prompt(rid.as_deref().unwrap_or(id), input.tokens(model, true)?, &model.card)
        });
        let mut prompts: Vec<_> = prompts.collect::<Result<_, _>>().map_err(|failure| rename_prompt(failure, name))?;
        prompts.iter_mut().for_each(|prompt| prompt.request.counts_drafts = true);
        let score_from = params.iter().map(|params| params.score_from).collect();
        let (is_incremental, returns_token_ids) = (frontend.incremental_streaming, fields.flag("return_token_ids")?);
        Ok((
            Self { many: batch || choices > 1, with_text, score_from, arrived, is_incremental, returns_token_ids },
            prompts,
        ))
    }

    fn rename(field: &str) -> Option<&'static str> {
        match field {
            "max_tokens" => Some("max_new_tokens"),
            "min_tokens" => Some("min_new_tokens"),
            "top_logprobs" => Some("top_logprobs_num"),
            _ => None,
        }
    }

    fn streaming(&self) -> Streaming {
        if self.is_incremental { Streaming::Tokens } else { Streaming::Cumulative }
    }

    fn write_update(&mut self, model: &Model, choice: &Choice, sent: Cursor, out: &mut impl Write) -> io::Result<()> {
        let view = self.view(&model.vocabulary, choice, if self.is_incremental { sent } else { Cursor::default() });
        sse::write_event(&Output { index: self.many.then_some(choice.index), ..view }, out)
    }

    fn write_end(&mut self, _: &[Choice], error: Option<ApiError>, out: &mut impl Write) -> io::Result<()> {
        sse::write_done(None::<()>, error, out)
    }

    fn whole<'a>(&'a self, model: &'a Model, choices: &'a [Choice]) -> impl Serialize {
        let view = |choice| self.view(&model.vocabulary, choice, Cursor::default());
        match choices {
            [only] if !self.many => Whole::One(Box::new(view(only))),
            _ => Whole::Many(Lazy::new(choices.iter().map(view))),
        }
    }
}

/// A field that is one value for the whole batch, or a list with one for each prompt.
pub(super) fn per_prompt<'a, T>(fields: &mut Fields<'a>, name: &str, prompts: usize) -> Result<Vec<Option<T>>, Failure>
where
    T: Deserialize<'a> + Clone,
{
    let is_list = fields.peek(name).is_some_and(|json| json.starts_with('['));
    let mut values: Vec<Option<T>> = fields.list(name, MAX_CHOICES)?;
    if !is_list {
        return Ok(vec![values.pop().flatten(); prompts]);
    }
    if values.len() != prompts {
        return Err(Failure::invalid(name, format!("{name} has {} items for {prompts} prompts", values.len())));
    }
    Ok(values)
}

/// The parameters of each prompt.
fn read_params(fields: &mut Fields, model: &Model, prompts: usize) -> Result<Vec<Params>, Failure> {
    let mut all: Vec<Params> = Vec::new();
    let shared = !fields.peek("sampling_params").is_some_and(|json| json.starts_with('['));
    for raw in per_prompt::<&RawValue>(fields, "sampling_params", prompts)? {
        all.push(match all.first() {
            Some(first) if shared => first.clone(),
            _ => read_sampling_params(raw.unwrap_or(RawValue::NULL), model)?,
        });
    }
    let (salts, keys) = (per_prompt(fields, "cache_salt", prompts)?, per_prompt(fields, "extra_key", prompts)?);
    let wanted: Vec<Option<bool>> = per_prompt(fields, "return_logprob", prompts)?;
    let tops: Vec<Option<u32>> = per_prompt(fields, "top_logprobs_num", prompts)?;
    let starts: Vec<Option<i32>> = per_prompt(fields, "logprob_start_len", prompts)?;
    for (i, params) in all.iter_mut().enumerate() {
        let (top, start) = (tops[i].unwrap_or(0), starts[i].unwrap_or(-1));
        if top > MAX_TOP_LOGPROBS {
            let message = format!("top_logprobs_num must be at most {MAX_TOP_LOGPROBS}, but it is {top}");
            return Err(Failure::invalid("top_logprobs_num", message));
        }
        if start < -1 {
            let message = format!("logprob_start_len must be -1 or more, but it is {start}");
            return Err(Failure::invalid("logprob_start_len", message));
        }
        params.namespace = namespace(salts[i], keys[i])?;
        params.logprobs = (wanted[i] == Some(true)).then_some(top);
        params.score_from = u32::try_from(start).ok();
    }
    Ok(all)
}

/// Reads `token_ids_logprob`: one list of tokens for the whole batch, or a list with one for each prompt.
fn read_asked_tokens(raw: &RawValue, all: &mut [Params]) -> Result<(), Failure> {
    const NAME: &str = "token_ids_logprob";
    let mut fields = Fields::default();
    fields.set(NAME, raw);
    let is_nested = raw.get().strip_prefix('[').is_some_and(|items| items.trim_start().starts_with(['[', 'n']));
    let lists = match is_nested {
        true => per_prompt(&mut fields, NAME, all.len())?,
        false => vec![Some(fields.list(NAME, MAX_ASKED_TOKENS)?); all.len()],
    };
    for (params, tokens) in all.iter_mut().zip(lists) {
        params.asked_tokens = tokens.unwrap_or_default();
        if params.logprobs.is_none() && !params.asked_tokens.is_empty() {
            return Err(Failure::invalid(NAME, format!("{NAME} needs return_logprob")));
        }
    }
    Ok(())
}

fn read_sampling_params(raw: &RawValue, model: &Model) -> Result<Params, Failure> {
    let mut fields = Fields::of_value("sampling_params", raw)?;
    let params = Params::read(&mut fields, &NAMES, &model.card)?;
    // SGLang's clients send these, and neither changes the tokens.
    fields.flag("spaces_between_special_tokens")?;
    fields.integer("stream_interval", 0..=u32::MAX)?;
    fields.refuse_unknown("sampling_params")?;
    Ok(params)
}

#[derive(Serialize)]
#[serde(untagged)]
enum Whole<'a> {
    One(Box<Output<'a>>),
    Many(Lazy<'a, Output<'a>>),
}

#[derive(Serialize)]
struct Output<'a> {
    text: &'a str,
    output_ids: Vec<TokenId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [TokenId]>,
    meta_info: MetaInfo<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
}

#[derive(Serialize)]
struct MetaInfo<'a> {
    id: &'a str,
    system_fingerprint: Option<&'a str>,
    weight_version: Option<&'a str>,
    weight_versions: Vec<VersionSpan<'a>>,
    seed: i64,
    finish_reason: Option<Value>,
    prompt_tokens: usize,
    completion_tokens: usize,
    cached_tokens: u32,
    cached_tokens_details: CachedTokens,
    transferred_tokens: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    handoff_fallback: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    e2e_latency: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    spec_accept_length: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    routed_experts: Option<ExpertsView<'a>>,
    #[serde(flatten)]
    logprobs: Option<Logprobs<'a>>,
}

/// `[logprob, token id, text]`.
type Triple<'a> = (Option<f64>, TokenId, Option<Cow<'a, str>>);

#[derive(Serialize)]
struct Logprobs<'a> {
    input_token_logprobs: Vec<Triple<'a>>,
    output_token_logprobs: Vec<Triple<'a>>,
    output_token_logprobs_length: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_top_logprobs: Option<Lazy<'a, Option<Vec<Triple<'a>>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_top_logprobs: Option<Lazy<'a, Vec<Triple<'a>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    input_token_ids_logprobs: Option<Lazy<'a, Option<Vec<Triple<'a>>>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    output_token_ids_logprobs: Option<Lazy<'a, Vec<Triple<'a>>>>,
}

impl Native {
    /// The part of `choice` after `sent`. Its counts are of the whole.
    fn view<'a>(&self, vocabulary: &'a Vocabulary, choice: &'a Choice, sent: Cursor) -> Output<'a> {
        let (request, started) = (&choice.prompt.request, &choice.started);
        let finish_reason = choice.finish_reason.as_ref().map(|reason| match reason {
            FinishReason::StopToken(id) => json!({"type": "stop", "matched": id}),
            FinishReason::StopString(text) => json!({"type": "stop", "matched": text}),
            FinishReason::Length => json!({"type": "length", "length": choice.tokens.len()}),
            FinishReason::Abort => json!({"type": "abort", "message": "the request was aborted"}),
        });
        let meta_info = MetaInfo {
            id: &request.id,
            system_fingerprint: choice.fingerprint.as_deref(),
            weight_version: choice.weight_version(),
            weight_versions: choice.weight_versions(),
            routed_experts: choice.routed_experts(),
            seed: choice.seed,
            e2e_latency: finish_reason.is_some().then(|| self.arrived.elapsed().as_secs_f64()),
            spec_accept_length: finish_reason.is_some().then(|| choice.tokens_per_step()),
            finish_reason,
            prompt_tokens: request.prompt.len(),
            completion_tokens: choice.tokens.len(),
            cached_tokens: started.cached.total(),
            cached_tokens_details: started.cached,
            transferred_tokens: started.transferred_tokens,
            handoff_fallback: started.fallback.as_deref(),
            logprobs: request.logprobs.map(|top| self.logprobs(vocabulary, choice, sent, top > 0)),
        };
        let output_ids = choice.tokens[sent.tokens..].iter().map(|token| token.id).collect();
        let prompt_token_ids = (self.returns_token_ids && sent == Cursor::default()).then_some(&*request.prompt);
        Output { text: &choice.text()[sent.text_bytes..], output_ids, prompt_token_ids, meta_info, index: None }
    }

    fn logprobs<'a>(
        &self,
        vocabulary: &'a Vocabulary,
        choice: &'a Choice,
        sent: Cursor,
        with_top: bool,
    ) -> Logprobs<'a> {
        let with_text = self.with_text;
        let triple = move |id, logprob: Option<f32>| (logprob.map(to_f64), id, with_text.then(|| vocabulary.text(id)));
        let own = |token: &Scored| triple(token.id, token.logprob);
        let top = move |token: &Scored| token.top.iter().map(|other| triple(other.id, Some(other.logprob))).collect();
        let ids = &choice.prompt.request.asked_tokens;
        let asked = move |token: &Scored| ids.iter().zip(&token.asked).map(|(&id, &it)| triple(id, Some(it))).collect();
        let has_prompt = sent == Cursor::default();
        // Nothing predicts the first token, so its entry is made here.
        let has_first = has_prompt && self.score_from[choice.prompt_index] == Some(0);
        let first = has_first.then(|| choice.prompt.request.prompt[0]);
        let input = if has_prompt { &choice.started.prompt_scores[..] } else { &[] };
        let output = &choice.tokens[sent.tokens..];
        Logprobs {
            input_token_logprobs: first.iter().map(|&id| triple(id, None)).chain(input.iter().map(own)).collect(),
            output_token_logprobs: output.iter().map(own).collect(),
            output_token_logprobs_length: choice.tokens.len(),
            input_top_logprobs: with_top
                .then(|| Lazy::new(first.into_iter().map(|_| None).chain(input.iter().map(top).map(Some)))),
            output_top_logprobs: with_top.then(|| Lazy::new(output.iter().map(top))),
            input_token_ids_logprobs: (!ids.is_empty())
                .then(|| Lazy::new(first.into_iter().map(|_| None).chain(input.iter().map(asked).map(Some)))),
            output_token_ids_logprobs: (!ids.is_empty()).then(|| Lazy::new(output.iter().map(asked))),
        }
    }
}
