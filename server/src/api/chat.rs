//! `/v1/chat/completions`.

use std::borrow::Cow;

use baton_request::{Failure, MAX_TOP_LOGPROBS, Scored, TokenId};
use serde::Serialize;
use serde_json::{Map, Value};

use super::openai::{Heading, finish_reason, read_params};
use super::params::Names;
use super::{Dialect, widen};
use crate::choice::{Choice, Mark, Prompt};
use crate::fields::{Fields, shorten, unsupported};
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

        let prompt = params.prompt(id, tokens(fields, model)?, &model.card)?;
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

/// The prompt that the messages make.
pub(super) fn tokens(fields: &mut Fields, model: &Model) -> Result<Vec<TokenId>, Failure> {
    let template = model.template.as_ref().map_err(invalid)?;
    let text = template
        .render(&read_variables(fields)?)
        .map_err(|error| invalid(format!("the chat template refused the messages: {error}")))?;
    // The template has written the special tokens already.
    model.encode(&text, false)
}

fn invalid(message: impl Into<String>) -> Failure {
    Failure::invalid("messages", message)
}

/// What the template is given.
fn read_variables(fields: &mut Fields) -> Result<Map<String, Value>, Failure> {
    let mut variables = match fields.tree("chat_template_kwargs")? {
        None => Map::new(),
        Some(Value::Object(variables)) => variables,
        Some(_) => return Err(Failure::invalid("chat_template_kwargs", "chat_template_kwargs must be an object")),
    };
    let messages = match fields.tree("messages")? {
        Some(Value::Array(messages)) if !messages.is_empty() => messages,
        _ => return Err(invalid("messages must be a list of at least one message")),
    };
    let messages = messages
        .into_iter()
        .enumerate()
        .map(|(index, message)| plain_message(message).map_err(|why| invalid(format!("messages[{index}] {why}"))));
    variables.insert("messages".into(), messages.collect::<Result<_, _>>()?);
    variables.insert("tools".into(), read_tools(fields)?);
    variables.insert("add_generation_prompt".into(), fields.get("add_generation_prompt")?.unwrap_or(true).into());
    Ok(variables)
}

fn read_tools(fields: &mut Fields) -> Result<Value, Failure> {
    let offered = match fields.peek("tool_choice") {
        None | Some("\"auto\"") => true,
        Some("\"none\"") => false,
        Some(_) => return Err(unsupported("tool_choice", "a tool_choice other than auto or none")),
    };
    match fields.tree("tools")? {
        Some(Value::Array(tools)) if offered && !tools.is_empty() => Ok(tools.into()),
        Some(Value::Array(_)) | None => Ok(Value::Null),
        Some(_) => Err(Failure::invalid("tools", "tools must be a list")),
    }
}

/// A message as templates expect it: no nulls, and its content one string.
fn plain_message(message: Value) -> Result<Value, String> {
    let Value::Object(mut message) = message else { return Err("must be an object".into()) };
    message.retain(|_, value| !value.is_null());
    match message.get_mut("role") {
        Some(Value::String(role)) if role == "developer" => "system".clone_into(role),
        Some(Value::String(role)) if !role.is_empty() => {}
        _ => return Err("must have a role".into()),
    }
    let content = match message.get_mut("content").map(Value::take) {
        None => String::new(),
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => parts.iter().map(part_text).collect::<Result<_, _>>()?,
        Some(_) => return Err("must have a string or a list of text parts as its content".into()),
    };
    message.insert("content".into(), content.into());
    Ok(message.into())
}

fn part_text(part: &Value) -> Result<&str, String> {
    match (part["type"].as_str(), part["text"].as_str()) {
        (Some("text"), Some(text)) => Ok(text),
        (Some("text") | None, _) => Err("has a content part without a type or without its text".into()),
        (Some(kind), _) => Err(format!("has a content part of type {:?}, but only text is supported", shorten(kind))),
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
