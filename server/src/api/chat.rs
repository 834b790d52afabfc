//! `/v1/chat/completions`.

use std::borrow::Cow;

use baton_request::{Failure, MAX_TOP_LOGPROBS, Scored, TokenId};
use serde::Serialize;

use super::openai::{Heading, finish_reason, read_params};
use super::params::Names;
use super::{Dialect, conversation, widen};
use crate::choice::{Choice, Mark, Prompt};
use crate::fields::Fields;
use crate::model::Model;
use crate::text::Vocabulary;

const NAMES: Names =
    Names { max_tokens: &["max_completion_tokens", "max_tokens"], min_tokens: "min_tokens", default_max_tokens: None };
const CHUNK: &str = "chat.completion.chunk";

pub(crate) struct Chat(Heading);

impl Dialect for Chat {
    const ROUTE: &'static str = "/v1/chat/completions";

    fn read(fields: &mut Fields, model: &Model, id: &str) -> Result<(Self, Vec<Prompt>), Failure> {
        fields.refuse(&["audio", "chat_template", "continue_final_message", "echo", "functions"])?;
        let heading = Heading::read(fields, format!("chatcmpl-{id}"), &model.card)?;
        let mut params = read_params(fields, &NAMES, &model.card)?;
        params.text.stands_alone = true;
        let top = fields.integer("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
        params.logprobs = fields.flag("logprobs")?.then_some(top);

        let prompt = params.prompt(id, conversation::read(fields, model)?.tokens, &model.card)?;
        Ok((Self(heading), vec![prompt]))
    }

    fn rename(field: &str) -> Option<&'static str> {
        (field == "prompt").then_some("messages")
    }

    fn event<'a>(&'a self, model: &'a Model, choice: &'a Choice, sent: Mark) -> impl Serialize {
        self.0.event(CHUNK, view(&model.vocabulary, choice, sent, Said::Delta))
    }

    fn last_event(&self, choices: &[Choice]) -> Option<impl Serialize> {
        self.0.last_event(CHUNK, choices)
    }

    fn whole<'a>(&'a self, model: &'a Model, choices: &'a [Choice]) -> impl Serialize {
        self.0
            .whole("chat.completion", choices, |choice| view(&model.vocabulary, choice, Mark::default(), Said::Message))
    }
}

#[derive(Serialize)]
struct ChoiceView<'a> {
    index: usize,
    #[serde(flatten)]
    said: Said<'a>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Said<'a> {
    Message(Message<'a>),
    Delta(Message<'a>),
}

#[derive(Serialize)]
struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: &'a str,
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: Vec<Entry<'a>>,
}

#[derive(Serialize)]
struct Entry<'a> {
    token: Cow<'a, str>,
    logprob: Option<f64>,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

fn view<'a>(
    vocabulary: &'a Vocabulary,
    choice: &'a Choice,
    sent: Mark,
    said: fn(Message<'a>) -> Said<'a>,
) -> ChoiceView<'a> {
    let entry = |id: TokenId, logprob: Option<f32>, top_logprobs| Entry {
        token: vocabulary.text(id),
        logprob: logprob.map(widen),
        bytes: vocabulary.bytes(id),
        top_logprobs,
    };
    let scored = |token: &Scored| {
        let top = token.top.iter().map(|other| entry(other.id, Some(other.logprob), None)).collect();
        entry(token.id, token.logprob, Some(top))
    };
    let role = (sent == Mark::default()).then_some("assistant");
    let tokens = &choice.tokens[sent.tokens..];
    ChoiceView {
        index: choice.index,
        said: said(Message { role, content: &choice.text()[sent.text_bytes..] }),
        logprobs: choice.has_logprobs().then(|| Logprobs { content: tokens.iter().map(scored).collect() }),
        finish_reason: finish_reason(choice),
    }
}
