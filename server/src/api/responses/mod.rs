//! `/v1/responses`, in OpenAI's shapes.

mod request;
mod tools;

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::sync::Arc;

use baton_budget::{Hold, MemoryPool, Share};
use baton_request::Failure;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};

use self::request::Asked;
use self::tools::Declared;
use super::blocks::{BlockCursor, Step};
use super::openai::{finish_reason, unix_seconds};
use super::stored::Record;
use super::translation::{ChatBody, Translated, add_replay_fields};
use super::{Context, Endpoint, random_id, rename_prompt, run_off_thread, sse};
use crate::choice::{Block, Choice, Cursor, Prompt};
use crate::error::ApiError;
use crate::fields::Fields;
use crate::frontend::Frontend;
use crate::model::Model;
use crate::tools::ToolCall;
use crate::{ResponseKey, StoreCall};

pub(crate) struct Responses {
    /// The response's id, without its prefix. It is never the client's, because whoever shares a tenant and knows an id
    /// can read the stored conversation.
    id: String,
    created_at: u64,
    model: String,
    asked: Arc<Asked>,
    /// Whether the response will be stored, and once it has ended, whether it was.
    is_stored: bool,
    returns_token_ids: bool,
    key: ResponseKey,
    frontend: Arc<Frontend>,
    share: Share,
    /// The memory of `asked`.
    memory: Hold,
    sent: BlockCursor,
    sequence_number: usize,
}

/// A response: its own fields, and those that it repeats from its request.
#[derive(Serialize)]
struct Response<'a> {
    #[serde(flatten)]
    own: Value,
    #[serde(flatten)]
    echo: &'a BTreeMap<&'static str, Box<RawValue>>,
}

impl Translated for Responses {
    fn translate(fields: &mut Fields, context: &Context) -> Result<(Self, ChatBody), Failure> {
        let (asked, chat) = request::translate(fields, context.previous.as_deref())?;
        let (id, memory) = (random_id(), context.share.hold(MemoryPool::Bodies));
        memory.grow(asked.echo.values().chain(&asked.messages).map(|raw| raw.get().len()).sum())?;
        let endpoint = Self {
            key: ResponseKey::new(&context.caller, &format!("resp_{id}")),
            id,
            created_at: unix_seconds(),
            model: context.model.card.name.clone(),
            is_stored: asked.messages.is_some(),
            returns_token_ids: fields.flag("return_token_ids")?,
            asked: Arc::new(asked),
            frontend: Arc::clone(&context.frontend),
            share: context.share.clone(),
            memory,
            sent: BlockCursor::default(),
            sequence_number: 0,
        };
        Ok((endpoint, chat))
    }

    fn counted(input_tokens: usize) -> Value {
        json!({"object": "response.input_tokens", "input_tokens": input_tokens})
    }
}

impl Endpoint for Responses {
    const ROUTE: &'static str = "/v1/responses";
    const HAS_PREVIOUS: bool = true;
    const KEEP_ALIVE: Option<&'static str> = Some(": keep-alive\n\n");

    fn read(fields: &mut Fields, context: &Context) -> Result<(Self, Vec<Prompt>), Failure> {
        let (endpoint, chat) = Self::translate(fields, context)?;
        let prompt =
            chat.prompt(fields, &context.model, &endpoint.id).map_err(|failure| rename_prompt(failure, "input"))?;
        Ok((endpoint, vec![prompt]))
    }

    fn rename(field: &str) -> Option<&'static str> {
        match field {
            "messages" => Some("input"),
            "max_tokens" => Some("max_output_tokens"),
            "response_format" => Some("text.format"),
            "verbosity" => Some("text.verbosity"),
            _ => None,
        }
    }

    /// A stream's first two events both have the request's fields, and three events end a block with its whole text.
    fn repeated_bytes(&self, choice: &Choice) -> usize {
        2 * self.asked.echo.values().map(|raw| raw.get().len()).sum::<usize>() + 3 * choice.text().len()
    }

    fn write_update(&mut self, _: &Model, choice: &Choice, _: Cursor, out: &mut impl Write) -> io::Result<()> {
        self.write_opening(choice, out)?;
        while let Some((index, step)) = self.sent.next(choice) {
            self.write_step(choice, index, &step, out)?;
        }
        Ok(())
    }

    async fn complete(&mut self, choices: &[Choice]) {
        if self.is_stored {
            let stored = self.store(&choices[0]).await;
            self.is_stored =
                stored.inspect_err(|failure| tracing::warn!("a response was not stored: {failure}")) == Ok(true);
        }
    }

    fn write_end(&mut self, choices: &[Choice], error: Option<ApiError>, out: &mut impl Write) -> io::Result<()> {
        let choice = &choices[0];
        self.write_opening(choice, out)?;
        let Some(error) = error else {
            let name = if status(choice) == "completed" { "response.completed" } else { "response.incomplete" };
            return self.write_response(name, self.ended(choice), out);
        };
        self.is_stored = false;
        let (mut failed, mut error) = (self.begun(choice), error.to_json()["error"].take());
        // A response has its own list of codes.
        error["code"] = json!(match error["type"].as_str() {
            Some("rate_limit_error") => "rate_limit_exceeded",
            Some("server_error") => "server_error",
            _ => "invalid_prompt",
        });
        (failed["status"], failed["error"]) = (json!("failed"), error);
        self.write_response("response.failed", failed, out)
    }

    fn whole<'a>(&'a self, _: &'a Model, choices: &'a [Choice]) -> impl Serialize {
        Response { own: self.ended(&choices[0]), echo: &self.asked.echo }
    }
}

impl Responses {
    /// Stores the response, and says whether there was room.
    async fn store(&self, choice: &Choice) -> Result<bool, Failure> {
        let (asked, own) = (Arc::clone(&self.asked), self.ended(choice));
        let write = move || {
            let record = Record { messages: asked.messages.as_deref()?, response: Response { own, echo: &asked.echo } };
            Some(serde_json::to_vec(&record).expect("it is plain data").into_boxed_slice())
        };
        let size = self.memory.bytes() + choice.text().len();
        let Some(record) = run_off_thread(&self.share, size, write).await? else { return Ok(false) };
        self.memory.grow(record.len())?;
        Ok(self.frontend.store(&self.key, StoreCall::Put(record.into())).await?.is_some())
    }

    /// The response's own fields, before it has any output.
    fn begun(&self, choice: &Choice) -> Value {
        let sampling = &choice.prompt.request.sampling;
        // As an f64, 0.7 would be printed with the f32's rounding error.
        let short = |number: f32| number.to_string().parse::<f64>().ok();
        let mut response = json!({
            "id": format!("resp_{}", self.id),
            "object": "response",
            "created_at": self.created_at,
            "model": choice.model_name(&self.model),
            "status": "in_progress",
            "error": null,
            "incomplete_details": null,
            "output": [],
            "usage": null,
            "store": self.is_stored,
            "temperature": short(sampling.temperature),
            "top_p": short(sampling.top_p),
        });
        add_replay_fields(&mut response, choice, self.returns_token_ids && choice.finish_reason.is_some());
        response
    }

    /// The same, once the answer has ended.
    fn ended(&self, choice: &Choice) -> Value {
        let (mut response, input, output) =
            (self.begun(choice), choice.prompt.request.prompt.len(), choice.tokens.len());
        response["status"] = status(choice).into();
        if status(choice) == "incomplete" {
            response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        }
        response["output"] = (0..choice.blocks.len()).map(|index| self.item(choice, index, true)).collect();
        response["usage"] = json!({
            "input_tokens": input,
            "input_tokens_details": {"cached_tokens": choice.started.cached.total(), "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": choice.reasoning_tokens()},
            "total_tokens": input + output,
        });
        response
    }

    fn item_id(&self, choice: &Choice, index: usize) -> String {
        let prefix = match choice.blocks[index] {
            Block::Reasoning(_) => "rs",
            Block::Text(_) => "msg",
            Block::Call(call) if self.is_custom(&choice.calls()[call]) => "ctc",
            Block::Call(_) => "fc",
        };
        format!("{prefix}_{}_{index}", self.id)
    }

    fn is_custom(&self, call: &ToolCall) -> bool {
        self.asked.tools.get(&call.name).is_some_and(|tool| tool.is_custom)
    }

    /// A block's item when it is whole, or else as a stream begins it.
    fn item(&self, choice: &Choice, index: usize, is_whole: bool) -> Value {
        let (block, is_last) = (&choice.blocks[index], index + 1 == choice.blocks.len());
        let (text, status) = match is_whole {
            false => ("", "in_progress"),
            true if is_last && status(choice) != "completed" => (choice.text_of(block), "incomplete"),
            true => (choice.text_of(block), "completed"),
        };
        let content: Value = part(block, text).filter(|_| is_whole).into_iter().collect();
        let mut item = match block {
            Block::Reasoning(_) => json!({"type": "reasoning", "summary": [], "content": content}),
            Block::Text(_) => json!({"type": "message", "role": "assistant", "content": content}),
            Block::Call(call) => self.call(&choice.calls()[*call], text),
        };
        (item["id"], item["status"]) = (self.item_id(choice, index).into(), status.into());
        item
    }

    fn call(&self, call: &ToolCall, arguments: &str) -> Value {
        let mut item = match self.is_custom(call) {
            true => json!({"type": "custom_tool_call", "input": tools::unwrap_input(arguments)}),
            false => json!({"type": "function_call", "arguments": arguments}),
        };
        (item["call_id"], item["name"]) = (json!(call.id), json!(call.name));
        if let Some(Declared { namespace: Some(namespace), name, .. }) = self.asked.tools.get(&call.name) {
            (item["namespace"], item["name"]) = (json!(namespace), json!(name));
        }
        item
    }

    /// Writes a stream's first events, unless they have been written.
    fn write_opening(&mut self, choice: &Choice, out: &mut impl Write) -> io::Result<()> {
        if self.sequence_number == 0 {
            self.write_response("response.created", self.begun(choice), out)?;
            self.write_response("response.in_progress", self.begun(choice), out)?;
        }
        Ok(())
    }

    fn write_response(&mut self, name: &str, own: Value, out: &mut impl Write) -> io::Result<()> {
        let asked = Arc::clone(&self.asked);
        self.write(name, BTreeMap::from([("response", Response { own, echo: &asked.echo })]), out)
    }

    fn write_step(&mut self, choice: &Choice, index: usize, step: &Step, out: &mut impl Write) -> io::Result<()> {
        let block = &choice.blocks[index];
        let is_custom = matches!(*block, Block::Call(call) if self.is_custom(&choice.calls()[call]));
        let mut place = json!({"item_id": self.item_id(choice, index), "output_index": index});
        if !matches!(block, Block::Call(_)) {
            place["content_index"] = 0.into();
        }
        let event = |field: &str, value: Value| {
            let mut event = place.clone();
            if matches!(block, Block::Text(_)) && field != "part" {
                event["logprobs"] = json!([]);
            }
            event[field] = value;
            event
        };
        let (delta, done, field) = match block {
            Block::Reasoning(_) => ("response.reasoning_text.delta", "response.reasoning_text.done", "text"),
            Block::Text(_) => ("response.output_text.delta", "response.output_text.done", "text"),
            _ if is_custom => {
                ("response.custom_tool_call_input.delta", "response.custom_tool_call_input.done", "input")
            }
            _ => ("response.function_call_arguments.delta", "response.function_call_arguments.done", "arguments"),
        };
        match step {
            Step::Open => {
                let item = self.item(choice, index, false);
                self.write("response.output_item.added", json!({"output_index": index, "item": item}), out)?;
                part(block, "")
                    .map_or(Ok(()), |part| self.write("response.content_part.added", event("part", part), out))
            }
            // A custom tool's input is known only once the JSON around it is whole.
            Step::Delta(_) if is_custom => Ok(()),
            Step::Delta(text) => self.write(delta, event("delta", json!(text)), out),
            Step::Close => {
                let (item, text) = (self.item(choice, index, true), choice.text_of(block));
                if is_custom {
                    self.write(delta, event("delta", item["input"].clone()), out)?;
                }
                self.write(done, event(field, if is_custom { item["input"].clone() } else { json!(text) }), out)?;
                if let Some(part) = part(block, text) {
                    self.write("response.content_part.done", event("part", part), out)?;
                }
                self.write("response.output_item.done", json!({"output_index": index, "item": item}), out)
            }
        }
    }

    fn write(&mut self, name: &str, fields: impl Serialize, out: &mut impl Write) -> io::Result<()> {
        #[derive(Serialize)]
        struct Numbered<T> {
            sequence_number: usize,
            #[serde(flatten)]
            fields: T,
        }
        let sequence_number = self.sequence_number;
        self.sequence_number += 1;
        sse::write_named(name, Numbered { sequence_number, fields }, out)
    }
}

/// The one content part of a block that is not a call.
fn part(block: &Block, text: &str) -> Option<Value> {
    match block {
        Block::Reasoning(_) => Some(json!({"type": "reasoning_text", "text": text})),
        Block::Text(_) => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        Block::Call(_) => None,
    }
}

fn status(choice: &Choice) -> &'static str {
    match finish_reason(choice) {
        Some("length") => "incomplete",
        Some("abort") => "cancelled",
        _ => "completed",
    }
}
