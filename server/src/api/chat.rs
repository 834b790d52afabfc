//! `/v1/chat/completions`.

use std::borrow::Cow;
use std::io::{self, Write};

use baton_request::{Failure, MAX_TOP_LOGPROBS, Scored, TokenId};
use serde::Serialize;

use super::conversation::Conversation;
use super::openai::{Extras, ResponseMeta, finish_reason, read_id, read_params};
use super::output::Lazy;
use super::params::FieldNames;
use super::{Context, Endpoint, conversation, sse, to_f64};
use crate::choice::{Choice, Cursor, Prompt};
use crate::error::ApiError;
use crate::fields::{Fields, unsupported};
use crate::model::Model;
use crate::text::Vocabulary;

const NAMES: FieldNames = FieldNames {
    max_tokens: &["max_completion_tokens", "max_tokens", "max_new_tokens"],
    min_tokens: "min_tokens",
    default_max_tokens: None,
};
const CHUNK: &str = "chat.completion.chunk";

pub(crate) struct Chat(ResponseMeta);

impl Endpoint for Chat {
    const ROUTE: &'static str = "/v1/chat/completions";

    fn read(fields: &mut Fields, Context { model, id, .. }: &Context) -> Result<(Self, Vec<Prompt>), Failure> {
        let id = &read_id(fields, id)?;
        let mut meta = ResponseMeta::read(fields, format!("chatcmpl-{id}"), &model.card)?;
        let prompt = read_prompt(fields, model, id, None)?;
        meta.has_several_choices = prompt.samples > 1;
        Ok((Self(meta), vec![prompt]))
    }

    fn rename(field: &str) -> Option<&'static str> {
        (field == "prompt").then_some("messages")
    }

    fn write_update(&mut self, model: &Model, choice: &Choice, sent: Cursor, out: &mut impl Write) -> io::Result<()> {
        let mut event =
            self.0.event(CHUNK, choice, view(&self.0, &model.vocabulary, choice, sent, MessageOrDelta::Delta));
        event.prompt_token_ids = self.0.prompt_token_ids(choice, sent).filter(|_| choice.index == 0);
        sse::write_event(&event, out)
    }

    fn write_end(&mut self, choices: &[Choice], error: Option<ApiError>, out: &mut impl Write) -> io::Result<()> {
        sse::write_done(self.0.last_event(CHUNK, choices), error, out)
    }

    fn whole<'a>(&'a self, model: &'a Model, choices: &'a [Choice]) -> impl Serialize {
        let view = |choice| view(&self.0, &model.vocabulary, choice, Cursor::default(), MessageOrDelta::Message);
        let mut whole = self.0.whole("chat.completion", choices, view);
        whole.prompt_token_ids = self.0.prompt_token_ids(&choices[0], Cursor::default());
        whole
    }
}

/// Reads what a chat asks of the model. The Responses and Messages APIs come here too. `default_max_tokens` shrinks to
/// fit the context.
pub(crate) fn read_prompt(
    fields: &mut Fields,
    model: &Model,
    id: &str,
    default_max_tokens: Option<u32>,
) -> Result<Prompt, Failure> {
    fields.refuse(&["echo"])?;
    let mut params = read_params(fields, &FieldNames { default_max_tokens, ..NAMES }, &model.card)?;
    params.text.stands_alone = true;
    let top = fields.integer("top_logprobs", 0..=MAX_TOP_LOGPROBS)?.unwrap_or(0);
    params.logprobs = fields.get("logprobs")?.unwrap_or(top > 0).then_some(top);

    let Conversation { tokens, thinking, tools, continues } = conversation::read(fields, model)?;
    params.set_chat_form(thinking, tools)?;
    params.text.form.keeps_reasoning = !fields.get("separate_reasoning")?.unwrap_or(true);
    let mut prompt = params.prompt(id, tokens, &model.card)?;
    prompt.request.prediction = super::prediction::read(fields, model)?;
    if let Some(grammar) = prompt.request.grammar.as_ref().filter(|_| continues) {
        return Err(unsupported("continue_final_message", &format!("continue_final_message with {}", grammar.field)));
    }
    Ok(prompt)
}

#[derive(Serialize)]
struct ChoiceView<'a> {
    index: usize,
    #[serde(flatten)]
    message: MessageOrDelta<'a>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(flatten)]
    extras: Extras<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum MessageOrDelta<'a> {
    Message(Message<'a>),
    Delta(Message<'a>),
}

#[derive(Serialize)]
struct Message<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// Null if it is empty and the message has reasoning or tool calls.
    content: Option<&'a str>,
    #[serde(skip_serializing_if = "str::is_empty")]
    reasoning_content: &'a str,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    tool_calls: Vec<CallView<'a>>,
}

/// Only a call's first delta has more than its index and arguments.
#[derive(Serialize)]
struct CallView<'a> {
    index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    function: Function<'a>,
}

#[derive(Serialize)]
struct Function<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<&'a str>,
    arguments: &'a str,
}

impl<'a> Message<'a> {
    /// The part of the message after `sent`.
    fn since(choice: &'a Choice, sent: Cursor) -> Self {
        let calls = choice.calls().iter().enumerate().skip(sent.calls.saturating_sub(1));
        let tool_calls = calls.filter_map(|(index, call)| {
            let new = (index >= sent.calls).then_some(call);
            let arguments = &call.arguments[new.map_or(sent.argument_bytes, |_| 0)..];
            let (id, kind) = new.map(|call| (&*call.id, "function")).unzip();
            let function = Function { name: new.map(|call| &*call.name), arguments };
            (new.is_some() || !arguments.is_empty()).then_some(CallView { index, id, kind, function })
        });
        let is_plain = choice.calls().is_empty() && choice.reasoning().is_empty();
        Self {
            role: (sent == Cursor::default()).then_some("assistant"),
            content: Some(&choice.content()[sent.text_bytes..]).filter(|content| is_plain || !content.is_empty()),
            reasoning_content: &choice.reasoning()[sent.reasoning_bytes..],
            tool_calls: tool_calls.collect(),
        }
    }
}

#[derive(Serialize)]
struct Logprobs<'a> {
    content: Lazy<'a, TokenLogprob<'a>>,
}

#[derive(Serialize)]
struct TokenLogprob<'a> {
    token: Cow<'a, str>,
    logprob: Option<f64>,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<TokenLogprob<'a>>>,
}

fn view<'a>(
    meta: &ResponseMeta,
    vocabulary: &'a Vocabulary,
    choice: &'a Choice,
    sent: Cursor,
    message: fn(Message<'a>) -> MessageOrDelta<'a>,
) -> ChoiceView<'a> {
    let entry = move |id: TokenId, logprob: Option<f32>, top_logprobs| TokenLogprob {
        token: vocabulary.text(id),
        logprob: logprob.map(to_f64),
        bytes: vocabulary.bytes(id),
        top_logprobs,
    };
    let scored = move |token: &Scored| {
        let top = token.top.iter().map(|other| entry(other.id, Some(other.logprob), None)).collect();
        entry(token.id, token.logprob, Some(top))
    };
    let tokens = &choice.tokens[sent.tokens..];
    ChoiceView {
        index: choice.index,
        message: message(Message::since(choice, sent)),
        logprobs: choice.has_logprobs().then(|| Logprobs { content: Lazy::new(tokens.iter().map(scored)) }),
        finish_reason: finish_reason(choice),
        extras: meta.extras(choice, sent),
    }
}
