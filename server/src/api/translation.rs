//! Rewrites a request of another API as a chat, so that all three APIs make the same prompt and share its cache.
//!
//! An API takes its own fields out of the body, and writes the chat's fields that they stand for. The fields that are
//! left, such as `temperature`, `seed` and `cache_salt`, are read as a chat's.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::{Extension, Json};
use baton_budget::Share;
use baton_budget::job::{self, Work};
use baton_request::Failure;
use serde::Serialize;
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::media::{self, TEXT_ONLY};
use super::{Context, Endpoint, chat, conversation, refusal, run_off_thread, unsupported};
use crate::body;
use crate::choice::{Choice, Prompt};
use crate::error::ApiError;
use crate::fields::{Fields, shorten};
use crate::frontend::Frontend;
use crate::model::Model;
use crate::tenants::Caller;

/// An API whose requests are rewritten as chats.
pub(crate) trait Translated: Endpoint {
    fn translate(fields: &mut Fields, context: &Context) -> Result<(Self, ChatBody), Failure>;

    /// The reply that gives a prompt's length.
    fn counted(input_tokens: usize) -> Value;
}

/// The fields of a chat that a translation has written.
#[derive(Default)]
pub(crate) struct ChatBody {
    fields: Vec<(&'static str, Box<RawValue>)>,
    /// Unlike a chat's `max_tokens`, it shrinks to fit the context. Agents send one large value with every request.
    pub max_tokens: Option<u32>,
}

impl ChatBody {
    /// Writes a field. A null value leaves it as the request has it.
    pub fn set(&mut self, name: &'static str, value: impl Serialize) -> Result<(), Failure> {
        let raw = compact(&value)?;
        self.fields.extend((raw.get() != "null").then_some((name, raw)));
        Ok(())
    }

    fn over<'a>(&'a self, rest: &Fields<'a>) -> Fields<'a> {
        let mut fields = rest.clone();
        self.fields.iter().for_each(|(name, raw)| fields.set(name, raw));
        fields
    }

    /// Reads the chat. `rest` has the fields that the translation left.
    pub fn prompt(&self, rest: &Fields, model: &Model, id: &str) -> Result<Prompt, Failure> {
        let mut fields = self.over(rest);
        // The reply has no place for what these ask for.
        fields.refuse(&["logprobs", "return_routed_experts"])?;
        unsupported::refuse_settings(&mut fields, &[("n", &["1"]), ("top_logprobs", &["0"])])?;
        chat::read_prompt(&mut fields, model, id, self.max_tokens)
    }
}

/// Adds to a reply the fields that no such API has. They say how to replay `choice`, and what its tokens were.
pub(super) fn add_replay_fields(reply: &mut Value, choice: &Choice, has_token_ids: bool) {
    (reply["system_fingerprint"], reply["seed"]) = (json!(choice.fingerprint), json!(choice.seed));
    reply["weight_version"] = json!(choice.weight_version());
    if choice.saw_update {
        reply["weight_versions"] = json!(choice.weight_versions());
    }
    if has_token_ids {
        reply["prompt_token_ids"] = json!(choice.prompt.request.prompt);
        reply["token_ids"] = choice.tokens.iter().map(|token| token.id).collect();
    }
}

/// `value` as JSON on one line. It counts against the job's memory and time.
pub(super) fn compact(value: &impl Serialize) -> Result<Box<RawValue>, Failure> {
    let raw = to_raw_value(value).expect("it is plain data");
    job::reserve(raw.get().len())?;
    job::checkpoint(Work::json(raw.get().len())).map(|()| raw)
}

/// A chat's messages, as they are gathered.
#[derive(Default)]
pub(super) struct History {
    pub messages: Vec<Value>,
}

impl History {
    pub fn push(&mut self, role: &str, content: &str) {
        self.messages.push(json!({"role": role, "content": content}));
    }

    pub fn push_result(&mut self, call_id: &str, content: &str) {
        self.messages.push(json!({"role": "tool", "tool_call_id": call_id, "content": content}));
    }

    pub fn ends_with_assistant(&self) -> bool {
        self.messages.last().is_some_and(|last| last["role"] == "assistant")
    }

    /// The assistant's message in progress, which is begun if the last message is another's.
    fn assistant(&mut self) -> &mut Value {
        if !self.ends_with_assistant() {
            self.push("assistant", "");
        }
        self.messages.last_mut().expect("there is one now")
    }

    pub fn add_text(&mut self, text: &str) {
        self.append("content", text);
    }

    pub fn add_reasoning(&mut self, text: &str) {
        self.append("reasoning_content", text);
    }

    fn append(&mut self, field: &str, text: &str) {
        if text.is_empty() {
            return;
        }
        match &mut self.assistant()[field] {
            Value::String(earlier) => *earlier += text,
            absent => *absent = text.into(),
        }
    }

    pub fn add_call(&mut self, id: &str, name: &str, arguments: &str) {
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        match &mut self.assistant()["tool_calls"] {
            Value::Array(earlier) => earlier.push(call),
            absent => *absent = json!([call]),
        }
    }
}

/// A chat's tool. Templates print it as it is, so it has a chat's usual order, and no key that says nothing.
pub(super) fn function(name: &str, description: Option<&str>, parameters: &Value, is_strict: bool) -> Value {
    let strict = is_strict.then_some(true);
    let mut function = json!({"name": name, "description": description, "parameters": parameters, "strict": strict});
    function.as_object_mut().expect("it is an object").retain(|_, value| !value.is_null());
    json!({"type": "function", "function": function})
}

/// Reads each item of the list in the field `name`. An error from `read` goes on from the item's name.
pub(super) fn for_each(
    name: &str,
    list: &Value,
    mut read: impl FnMut(&Value) -> Result<(), String>,
) -> Result<(), Failure> {
    let items = list.as_array().ok_or_else(|| Failure::invalid(name, format!("{name} must be a list")))?;
    let mut items = items.iter().enumerate();
    items.try_for_each(|(index, item)| {
        read(item).map_err(|why| Failure::invalid(name, format!("{name}[{index}] {why}")))
    })
}

pub(super) fn string<'a>(object: &'a Value, key: &str) -> Result<&'a str, String> {
    object[key].as_str().ok_or_else(|| format!("must have a string as its {key}"))
}

/// The text of `content`: a string, or a list of parts that `text_of` reads. Parts are joined as a chat's are.
pub(super) fn joined(content: &Value, text_of: fn(&Value) -> Result<&str, String>) -> Result<String, String> {
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => parts.iter().map(text_of).collect(),
        _ => Err("must have a string or a list as its content".into()),
    }
}

/// Why a part or an item cannot be read, by its type.
pub(super) fn unknown_type(part: &Value) -> String {
    match (part["type"].as_str(), media::find(part)) {
        (None, _) => "has a part with no type".into(),
        (_, Some(medium)) => format!("has {medium:?}, but {TEXT_ONLY}"),
        (Some(kind), None) => format!("has the type {:?}, which is not supported", shorten(kind)),
    }
}

/// Counts the tokens of the prompt that a body would make.
pub(crate) async fn count_tokens<D: Translated>(
    State(frontend): State<Arc<Frontend>>,
    Extension(caller): Extension<Caller>,
    Extension(share): Extension<Share>,
    body: Body,
) -> Result<Json<Value>, ApiError> {
    let body = Arc::new(body::read(body, &share).await?);
    let context = Context::new::<D>(frontend, caller, share.clone(), String::new(), &body).await?;
    let size = context.size_with(&body);
    let count = move || {
        let mut fields = Fields::of_body(&body)?;
        let (_, chat) = D::translate(&mut fields, &context)?;
        conversation::read(&mut chat.over(&fields), &context.model).map(|conversation| conversation.tokens.len())
    };
    Ok(Json(D::counted(run_off_thread(&share, size, count).await?.map_err(refusal::<D>)?)))
}
