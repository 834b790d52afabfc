//! What OpenAI's routes have in common.

use std::borrow::Cow;
use std::time::{SystemTime, UNIX_EPOCH};

use baton_request::{Failure, ModelCard, TokenId};
use serde::Serialize;

use super::check_id;
use super::output::Lazy;
use super::params::{FieldNames, Params, namespace};
use crate::choice::{Choice, Cursor, FinishReason, VersionSpan};
use crate::experts::ExpertsView;
use crate::fields::{Fields, unsupported};

pub(super) fn read_params(fields: &mut Fields, names: &FieldNames, card: &ModelCard) -> Result<Params, Failure> {
    let mut params = Params::read(fields, names, card)?;
    params.namespace = namespace(fields.get("cache_salt")?, fields.get("extra_key")?)?;
    if fields.integer("best_of", 1..=u32::MAX)?.is_some_and(|best_of| best_of > params.samples) {
        return Err(unsupported("best_of", "best_of above n"));
    }
    Ok(params)
}

/// The request's id: SGLang's `rid`, vLLM's `request_id`, or else `default`.
pub(super) fn read_id(fields: &mut Fields, default: &str) -> Result<String, Failure> {
    for name in ["rid", "request_id"] {
        if let Some(id) = fields.get::<String>(name)? {
            return check_id(name, &id).map(|()| id);
        }
    }
    Ok(default.to_owned())
}

pub(super) fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

/// The fields around the choices.
pub(super) struct ResponseMeta {
    id: String,
    created: u64,
    model: String,
    include_usage: bool,
    /// Whether each event has its choice's usage so far.
    continuous_usage: bool,
    pub returns_token_ids: bool,
    pub has_several_choices: bool,
}

#[derive(Serialize)]
pub(super) struct Envelope<'a, Choices> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: Cow<'a, str>,
    system_fingerprint: Option<&'a str>,
    metadata: Metadata<'a>,
    /// Only if there is one choice. Otherwise each has its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    sglext: Option<Extension<'a>>,
    choices: Choices,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Option<Usage>>,
    /// Only for a chat. A completion has them in each choice.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt_token_ids: Option<&'a [TokenId]>,
}

/// The weights of the first choice.
#[derive(Serialize)]
struct Metadata<'a> {
    weight_version: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    weight_versions: Option<Vec<VersionSpan<'a>>>,
}

#[derive(Serialize)]
struct Extension<'a> {
    routed_experts: ExpertsView<'a>,
}

/// What a choice has beside OpenAI's own fields.
#[derive(Serialize)]
pub(super) struct Extras<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    weight_versions: Option<Vec<VersionSpan<'a>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    sglext: Option<Extension<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    seed: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<TokenId>>,
}

impl ResponseMeta {
    pub fn read(fields: &mut Fields, id: String, card: &ModelCard) -> Result<Self, Failure> {
        let mut stream_options = fields.object("stream_options")?;
        stream_options.refuse(&["include_internal_content"])?;
        Ok(Self {
            id,
            created: unix_seconds(),
            model: card.name.clone(),
            include_usage: stream_options.flag("include_usage")?,
            continuous_usage: stream_options.flag("continuous_usage_stats")?,
            returns_token_ids: fields.flag("return_token_ids")?,
            has_several_choices: false,
        })
    }

    /// The extra fields of a choice's part after `sent`.
    pub fn extras<'a>(&self, choice: &'a Choice, sent: Cursor) -> Extras<'a> {
        let ids = || choice.tokens[sent.tokens..].iter().map(|token| token.id).collect();
        Extras {
            weight_versions: changed_versions(choice),
            sglext: extension(choice).filter(|_| self.has_several_choices),
            seed: (sent == Cursor::default()).then_some(choice.seed),
            token_ids: self.returns_token_ids.then(ids),
        }
    }

    /// The prompt's token ids, if they were asked for and nothing has been sent yet.
    pub fn prompt_token_ids<'a>(&self, choice: &'a Choice, sent: Cursor) -> Option<&'a [TokenId]> {
        (self.returns_token_ids && sent == Cursor::default()).then_some(&choice.prompt.request.prompt)
    }

    /// One streamed chunk. Without `continuous_usage_stats`, its `usage` is null if a last chunk will carry it, and
    /// otherwise absent.
    pub fn event<'a, C>(&'a self, object: &'static str, choice: &'a Choice, view: C) -> Envelope<'a, [C; 1]> {
        let choices = std::slice::from_ref(choice);
        let usage = self.continuous_usage.then(|| Usage::of(choices));
        self.wrap(object, choices, [view], (self.continuous_usage || self.include_usage).then_some(usage))
    }

    pub fn last_event<'a>(&'a self, object: &'static str, choices: &'a [Choice]) -> Option<Envelope<'a, [(); 0]>> {
        self.include_usage
            .then(|| Envelope { sglext: None, ..self.wrap(object, choices, [], Some(Some(Usage::of(choices)))) })
    }

    pub fn whole<'a, C>(
        &'a self,
        object: &'static str,
        choices: &'a [Choice],
        view: impl Fn(&'a Choice) -> C + Clone + 'a,
    ) -> Envelope<'a, Lazy<'a, C>> {
        self.wrap(object, choices, Lazy::new(choices.iter().map(view)), Some(Some(Usage::of(choices))))
    }

    fn wrap<'a, C>(
        &'a self,
        object: &'static str,
        choices: &'a [Choice],
        views: C,
        usage: Option<Option<Usage>>,
    ) -> Envelope<'a, C> {
        let (Self { id, created, model, .. }, prompt_token_ids) = (self, None);
        let system_fingerprint = choices.iter().find_map(|choice| choice.fingerprint.as_deref());
        let first = &choices[0];
        let weight_version = choices.iter().find_map(Choice::weight_version);
        Envelope {
            id,
            object,
            created: *created,
            model: first.model_name(model),
            system_fingerprint,
            metadata: Metadata { weight_version, weight_versions: changed_versions(first) },
            sglext: extension(first).filter(|_| !self.has_several_choices),
            choices: views,
            usage,
            prompt_token_ids,
        }
    }
}

fn changed_versions(choice: &Choice) -> Option<Vec<VersionSpan<'_>>> {
    choice.saw_update.then(|| choice.weight_versions())
}

fn extension(choice: &Choice) -> Option<Extension<'_>> {
    choice.routed_experts().map(|routed_experts| Extension { routed_experts })
}

#[derive(Serialize)]
struct Usage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokensDetails,
}

#[derive(Serialize)]
struct PromptTokensDetails {
    cached_tokens: u32,
}

impl Usage {
    fn of(choices: &[Choice]) -> Self {
        let firsts = || choices.chunk_by(|a, b| a.prompt_index == b.prompt_index).map(|samples| &samples[0]);
        let prompt_tokens = firsts().map(|choice| choice.prompt.request.prompt.len()).sum();
        let completion_tokens = choices.iter().map(|choice| choice.tokens.len()).sum();
        let cached_tokens = firsts().map(|choice| choice.started.cached.total()).sum();
        Self {
            prompt_tokens,
            completion_tokens,
            total_tokens: prompt_tokens + completion_tokens,
            prompt_tokens_details: PromptTokensDetails { cached_tokens },
        }
    }
}

pub(super) fn finish_reason(choice: &Choice) -> Option<&'static str> {
    let finish_reason = choice.finish_reason.as_ref()?;
    let is_cut_off = matches!(finish_reason, FinishReason::Length | FinishReason::Abort);
    Some(if choice.parser.as_ref().is_some_and(|it| it.ends_with_calls(is_cut_off)) {
        "tool_calls"
    } else {
        finish_reason.name()
    })
}
