//! What OpenAI's two routes have in common.

use std::time::{SystemTime, UNIX_EPOCH};

use baton_request::{Failure, ModelCard};
use serde::Serialize;

use super::params::{Names, Params, namespace};
use crate::choice::{Choice, Ending};
use crate::fields::{Fields, unsupported};

pub(super) fn read_params(fields: &mut Fields, names: &Names, card: &ModelCard) -> Result<Params, Failure> {
    let mut params = Params::read(fields, names, card)?;
    params.namespace = namespace(fields.get("cache_salt")?, fields.get("extra_key")?)?;
    if fields.integer("best_of", 1..=u32::MAX)?.is_some_and(|best_of| best_of > params.samples) {
        return Err(unsupported("best_of", "best_of above n"));
    }
    Ok(params)
}

/// The fields around the choices.
pub(super) struct Heading {
    id: String,
    created: u64,
    model: String,
    include_usage: bool,
}

#[derive(Serialize)]
pub(super) struct Envelope<'a, Choices> {
    id: &'a str,
    object: &'static str,
    created: u64,
    model: &'a str,
    choices: Choices,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Option<Usage>>,
}

impl Heading {
    pub fn read(fields: &mut Fields, id: String, card: &ModelCard) -> Result<Self, Failure> {
        Ok(Self {
            id,
            created: SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs()),
            model: card.name.clone(),
            include_usage: fields.object("stream_options")?.flag("include_usage")?,
        })
    }

    /// Its usage is null if a last event will bring it, and otherwise absent.
    pub fn event<C>(&self, object: &'static str, choice: C) -> Envelope<'_, [C; 1]> {
        self.wrap(object, [choice], self.include_usage.then_some(None))
    }

    pub fn last_event(&self, object: &'static str, choices: &[Choice]) -> Option<Envelope<'_, [(); 0]>> {
        self.include_usage.then(|| self.wrap(object, [], Some(Some(Usage::of(choices)))))
    }

    pub fn whole<'a, C>(
        &self,
        object: &'static str,
        choices: &'a [Choice],
        view: impl Fn(&'a Choice) -> C,
    ) -> Envelope<'_, Vec<C>> {
        self.wrap(object, choices.iter().map(view).collect(), Some(Some(Usage::of(choices))))
    }

    fn wrap<C>(&self, object: &'static str, choices: C, usage: Option<Option<Usage>>) -> Envelope<'_, C> {
        Envelope { id: &self.id, object, created: self.created, model: &self.model, choices, usage }
    }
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
    let ending = choice.ending.as_ref()?;
    let is_cut_off = matches!(ending, Ending::Length | Ending::Abort);
    Some(if choice.reading.as_ref().is_some_and(|it| it.ends_with_calls(is_cut_off)) {
        "tool_calls"
    } else {
        ending.name()
    })
}
