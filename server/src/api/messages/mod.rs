//! `/v1/messages`, in Anthropic's shapes.

mod request;

use std::io::{self, Write};

use baton_request::Failure;
use serde::Serialize;
use serde_json::{Value, json};

use self::request::signature;
use super::blocks::{BlockCursor, Step};
use super::openai::finish_reason;
use super::sse::write_named;
use super::translation::{ChatBody, Translated, add_replay_fields};
use super::{Context, Endpoint};
use crate::choice::{Block, Choice, Cursor, FinishReason, Prompt};
use crate::error::ApiError;
use crate::fields::Fields;
use crate::model::Model;

pub(crate) struct Messages {
    id: String,
    model: String,
    /// The request's own limit. The prompt has a lower one if the context ends first.
    max_tokens: Option<u32>,
    /// Whether reasoning is sent only inside its signature.
    omits_thinking: bool,
    returns_token_ids: bool,
    sent: BlockCursor,
}

impl Translated for Messages {
    fn translate(fields: &mut Fields, Context { model, id, .. }: &Context) -> Result<(Self, ChatBody), Failure> {
        let (chat, omits_thinking) = request::translate(fields)?;
        let (id, model) = (format!("msg_{id}"), model.card.name.clone());
        let (returns_token_ids, sent) = (fields.flag("return_token_ids")?, BlockCursor::default());
        Ok((Self { id, model, max_tokens: chat.max_tokens, omits_thinking, returns_token_ids, sent }, chat))
    }

    fn counted(input_tokens: usize) -> Value {
        json!({"input_tokens": input_tokens})
    }
}

impl Endpoint for Messages {
    const ROUTE: &'static str = "/v1/messages";
    const KEEP_ALIVE: Option<&'static str> = Some("event: ping\ndata: {\"type\":\"ping\"}\n\n");

    fn read(fields: &mut Fields, context: &Context) -> Result<(Self, Vec<Prompt>), Failure> {
        let (endpoint, chat) = Self::translate(fields, context)?;
        Ok((endpoint, vec![chat.prompt(fields, &context.model, &context.id)?]))
    }

    fn rename(field: &str) -> Option<&'static str> {
        match field {
            "prompt" | "continue_final_message" => Some("messages"),
            "stop" => Some("stop_sequences"),
            "response_format" => Some("output_config.format"),
            "reasoning_effort" => Some("output_config.effort"),
            _ => None,
        }
    }

    fn repeated_bytes(&self, choice: &Choice) -> usize {
        if self.omits_thinking { 2 * choice.reasoning().len() } else { 0 }
    }

    fn write_update(&mut self, _: &Model, choice: &Choice, sent: Cursor, out: &mut impl Write) -> io::Result<()> {
        if sent == Cursor::default() {
            write_named("message_start", json!({"message": self.message(choice, false)}), out)?;
        }
        while let Some((index, step)) = self.sent.next(choice) {
            let block = &choice.blocks[index];
            let mut write_delta =
                |delta| write_named("content_block_delta", json!({"index": index, "delta": delta}), out);
            match (step, block) {
                (Step::Open, _) => {
                    let block = self.block(choice, block, false);
                    write_named("content_block_start", json!({"index": index, "content_block": block}), out)?;
                }
                (Step::Delta(_), Block::Reasoning(_)) if self.omits_thinking => {}
                (Step::Delta(text), Block::Reasoning(_)) => {
                    write_delta(json!({"type": "thinking_delta", "thinking": text}))?
                }
                (Step::Delta(text), Block::Text(_)) => write_delta(json!({"type": "text_delta", "text": text}))?,
                (Step::Delta(json), Block::Call(_)) => {
                    write_delta(json!({"type": "input_json_delta", "partial_json": json}))?
                }
                (Step::Close, _) => {
                    if let Block::Reasoning(_) = block {
                        let signature = signature(self.split_reasoning(choice.text_of(block)).1);
                        write_delta(json!({"type": "signature_delta", "signature": signature}))?;
                    }
                    write_named("content_block_stop", json!({"index": index}), out)?;
                }
            }
        }
        Ok(())
    }

    fn write_end(&mut self, choices: &[Choice], error: Option<ApiError>, out: &mut impl Write) -> io::Result<()> {
        if let Some(error) = error {
            return write_named("error", json!({"error": error.to_anthropic_json()["error"]}), out);
        }
        let (stop_reason, stop_sequence) = self.stop(&choices[0]);
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        let mut event = json!({"delta": delta, "usage": usage(&choices[0], true)});
        add_replay_fields(&mut event, &choices[0], self.returns_token_ids);
        write_named("message_delta", event, out)?;
        write_named("message_stop", json!({}), out)
    }

    fn whole<'a>(&'a self, _: &'a Model, choices: &'a [Choice]) -> impl Serialize {
        self.message(&choices[0], true)
    }
}

impl Messages {
    /// The message when it is whole, or else as a stream begins it.
    fn message(&self, choice: &Choice, is_whole: bool) -> Value {
        let blocks = if is_whole { &choice.blocks[..] } else { &[] };
        let (stop_reason, stop_sequence) = if is_whole { self.stop(choice) } else { (None, None) };
        let mut message = json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": choice.model_name(&self.model),
            "content": blocks.iter().map(|block| self.block(choice, block, true)).collect::<Value>(),
            "stop_reason": stop_reason,
            "stop_sequence": stop_sequence,
            "usage": usage(choice, is_whole),
        });
        add_replay_fields(&mut message, choice, is_whole && self.returns_token_ids);
        message
    }

    /// A block when it is whole, or else as a stream begins it.
    fn block(&self, choice: &Choice, block: &Block, is_whole: bool) -> Value {
        let text = if is_whole { choice.text_of(block) } else { "" };
        match block {
            Block::Reasoning(_) => {
                let (shown, omitted) = self.split_reasoning(text);
                let signature = if is_whole { signature(omitted) } else { String::new() };
                json!({"type": "thinking", "thinking": shown, "signature": signature})
            }
            Block::Text(_) => json!({"type": "text", "text": text}),
            Block::Call(index) => {
                let call = &choice.calls()[*index];
                // This API has no form for arguments that were cut off, or are not JSON.
                let input = serde_json::from_str(text).ok().filter(Value::is_object).unwrap_or(json!({}));
                json!({"type": "tool_use", "id": call.id, "name": call.name, "input": input})
            }
        }
    }

    /// The reasoning that is shown, and that which is omitted.
    fn split_reasoning<'a>(&self, text: &'a str) -> (&'a str, &'a str) {
        if self.omits_thinking { ("", text) } else { (text, "") }
    }

    /// `stop_reason` and `stop_sequence`.
    fn stop<'a>(&self, choice: &'a Choice) -> (Option<&'static str>, Option<&'a str>) {
        let Some(reason) = &choice.finish_reason else { return (None, None) };
        let has_own_limit = self.max_tokens.is_some_and(|most| most as usize == choice.tokens.len());
        let name = match reason {
            _ if finish_reason(choice) == Some("tool_calls") => "tool_use",
            FinishReason::StopString(text) => return (Some("stop_sequence"), Some(text)),
            FinishReason::StopToken(_) => "end_turn",
            FinishReason::Length if has_own_limit => "max_tokens",
            FinishReason::Length => "model_context_window_exceeded",
            FinishReason::Abort => "abort",
        };
        (Some(name), None)
    }
}

/// Unlike OpenAI's, this API's `input_tokens` leaves out the cached ones.
fn usage(choice: &Choice, has_output: bool) -> Value {
    let cached = choice.started.cached.total() as usize;
    let (output, thinking) = if has_output { (choice.tokens.len(), choice.reasoning_tokens()) } else { (0, 0) };
    json!({
        "input_tokens": choice.prompt.request.prompt.len().saturating_sub(cached),
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": output,
        "output_tokens_details": {"thinking_tokens": thinking},
    })
}
