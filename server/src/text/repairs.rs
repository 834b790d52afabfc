//! Rewrites a history that a chat template would refuse, or would leave a part of out.
//!
//! Clients write for OpenAI's API, which takes almost any order of messages. Each repair has a sample of what it repairs,
//! and is used only if the template fails on the sample and works on the repaired one.

#![allow(clippy::ptr_arg, reason = "every repair has one type")]

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use serde_json::{Value, json};

use crate::tools::result_as_text;

type Repair = fn(&mut Vec<Value>);

/// In the order in which they are made. [`sample`] explains the words.
const REPAIRS: [(&str, Repair); 15] = [
    ("user broken_call result", wrap_arguments),
    ("user empty user", drop_empty_answers),
    ("user result", quote_stray_results),
    ("system system user", join_first_systems),
    ("system user assistant system user", demote_late_systems),
    ("system user", |messages| demote_systems(messages)),
    ("assistant user", begin_with_user),
    ("system", add_missing_user),
    ("user assistant assistant user", |messages| join(messages, |it| is_from(it, "assistant"))),
    ("user user", |messages| join(messages, |it| is_from(it, "user"))),
    ("user call result user", answer_results),
    ("user two_calls result result", split_calls),
    ("user call nameless_result", name_results),
    ("user call_with_long_id result", shorten_ids),
    ("user reasoned_call result", move_reasoning_to_parts),
];
/// What an assistant is made to say between a tool's result and the user's next message.
const ACKNOWLEDGEMENT: &str = "OK.";
const SHORT_ID_BYTES: usize = 9;

/// The repairs that one template needs.
#[derive(Default)]
pub(super) struct Repairs(VecDeque<Repair>);

impl Repairs {
    pub fn of(render: impl Fn(Vec<Value>) -> Option<String>) -> Self {
        let mut repairs = Self::default();
        let works = |words: &str, first: Repair, then: &Self| {
            let (mut messages, texts) = sample(words);
            first(&mut messages);
            then.apply(&mut messages);
            // A template that does not know content parts writes them as Python or JSON.
            let quotes_parts = |prompt: &str| prompt.contains("'thinking':") || prompt.contains("\"thinking\":");
            render(messages).is_some_and(|prompt| texts.iter().all(|it| prompt.contains(it)) && !quotes_parts(&prompt))
        };
        if works("user assistant user", |_| {}, &repairs) {
            // A repair may leave a history that needs a later one.
            for (words, repair) in REPAIRS.into_iter().rev() {
                if !works(words, |_| {}, &repairs) && works(words, repair, &repairs) {
                    repairs.0.push_front(repair);
                }
            }
        }
        repairs
    }

    pub fn apply(&self, messages: &mut Vec<Value>) {
        self.0.iter().for_each(|repair| repair(messages));
    }
}

/// A history with a message for each word, and the texts that its prompt must have.
pub(super) fn sample(words: &str) -> (Vec<Value>, Vec<String>) {
    let (mut texts, mut ids) = (Vec::new(), VecDeque::new());
    let mut text = || {
        texts.push(format!("sample{}text", texts.len()));
        texts[texts.len() - 1].clone()
    };
    let message = |word: &str| {
        let mut calling = |calls: &[(&'static str, Value)]| {
            ids.extend(calls.iter().map(|(id, _)| *id));
            let call = |(id, arguments): &(&str, Value)| json!({"id": id, "type": "function", "function": {"name": "f", "arguments": arguments}});
            json!({"role": "assistant", "content": "", "tool_calls": calls.iter().map(call).collect::<Value>()})
        };
        match word {
            "call" => calling(&[("123456789", json!({"a": text()}))]),
            "two_calls" => calling(&[("123456789", json!({"a": text()})), ("987654321", json!({"a": text()}))]),
            "broken_call" => calling(&[("123456789", text().into())]),
            "call_with_long_id" => calling(&[("call_0123456789abcdef", json!({"a": text()}))]),
            "reasoned_call" => {
                let mut message = calling(&[("123456789", json!({"a": text()}))]);
                message["reasoning_content"] = text().into();
                message
            }
            "nameless_result" => json!({"role": "tool", "tool_call_id": ids.pop_front(), "content": text()}),
            "result" => {
                let id = ids.pop_front().unwrap_or("123456789");
                json!({"role": "tool", "tool_call_id": id, "name": "f", "content": text()})
            }
            "empty" => json!({"role": "assistant", "content": ""}),
            role => json!({"role": role, "content": text()}),
        }
    };
    (words.split(' ').map(message).collect(), texts)
}

fn is_from(message: &Value, role: &str) -> bool {
    message["role"] == role
}

fn has_calls(message: &Value) -> bool {
    message["tool_calls"].is_array()
}

fn calls(message: &mut Value) -> impl Iterator<Item = &mut Value> {
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
    calls.filter(|call| call.is_object())
}

/// The index of the first message that is not the system's.
fn first_turn(messages: &[Value]) -> usize {
    messages.iter().take_while(|message| is_from(message, "system")).count()
}

/// Arguments that a token limit cut short are not an object.
fn wrap_arguments(messages: &mut Vec<Value>) {
    let all = messages.iter_mut().flat_map(calls).filter_map(|call| call.pointer_mut("/function/arguments"));
    all.filter(|arguments| !arguments.is_object()).for_each(|it| *it = json!({"arguments": it.take()}));
}

/// The last message stays, because it may be one to continue.
fn drop_empty_answers(messages: &mut Vec<Value>) {
    let last = messages.pop();
    messages.retain(|message| !is_from(message, "assistant") || has_calls(message) || message["content"] != "");
    messages.extend(last);
}

/// A client that trims a history can cut a call from its result.
fn quote_stray_results(messages: &mut Vec<Value>) {
    let mut follows_call = false;
    for message in messages {
        if !is_from(message, "tool") {
            follows_call = has_calls(message);
        } else if !follows_call {
            *message = json!({"role": "user", "content": result_as_text(message)});
        }
    }
}

fn join_first_systems(messages: &mut Vec<Value>) {
    let turns = messages.split_off(first_turn(messages));
    join(messages, |_| true);
    messages.extend(turns);
}

/// They stay in their places, so that the prompt before them does not change and stays cached.
fn demote_late_systems(messages: &mut Vec<Value>) {
    let first = first_turn(messages);
    demote_systems(&mut messages[first..]);
}

fn demote_systems(messages: &mut [Value]) {
    messages.iter_mut().filter(|it| is_from(it, "system")).for_each(|it| it["role"] = "user".into());
}

fn begin_with_user(messages: &mut Vec<Value>) {
    let first = first_turn(messages);
    if messages.get(first).is_some_and(|message| !is_from(message, "user")) {
        messages.insert(first, json!({"role": "user", "content": ""}));
    }
}

fn add_missing_user(messages: &mut Vec<Value>) {
    if !messages.iter().any(|message| is_from(message, "user")) {
        messages.insert(first_turn(messages), json!({"role": "user", "content": ""}));
    }
}

/// Joins neighbours that are both chosen, unless the first has calls.
fn join(messages: &mut Vec<Value>, is_chosen: impl Fn(&Value) -> bool) {
    messages.dedup_by(|next, kept| {
        let joins = is_chosen(kept) && is_chosen(next) && !has_calls(kept);
        for (name, value) in next.as_object_mut().filter(|_| joins).map(take).unwrap_or_default() {
            match (&mut kept[&name], value) {
                (Value::String(text), Value::String(more)) if name.ends_with("content") && !text.is_empty() => {
                    text.extend([if more.is_empty() { "" } else { "\n\n" }, &more]);
                }
                (field, value) => *field = value,
            }
        }
        joins
    });
}

fn answer_results(messages: &mut Vec<Value>) {
    for message in take(messages) {
        if is_from(&message, "user") && messages.last().is_some_and(|last| is_from(last, "tool") || has_calls(last)) {
            messages.push(json!({"role": "assistant", "content": ACKNOWLEDGEMENT}));
        }
        messages.push(message);
    }
}

/// Gives each call a message of its own, which its result follows.
fn split_calls(messages: &mut Vec<Value>) {
    let mut rest = take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        let several = message.get_mut("tool_calls").and_then(Value::as_array_mut).filter(|calls| calls.len() > 1);
        let Some(calls) = several.map(take) else {
            messages.push(message);
            continue;
        };
        let places: HashMap<&str, usize> =
            calls.iter().enumerate().filter_map(|(at, call)| Some((call["id"].as_str()?, at))).collect();
        let mut results = vec![Vec::new(); calls.len()];
        for (order, result) in std::iter::from_fn(|| rest.next_if(|it| is_from(it, "tool"))).enumerate() {
            let by_id = result["tool_call_id"].as_str().and_then(|id| places.get(id).copied());
            results[by_id.unwrap_or(order.min(calls.len() - 1))].push(result);
        }
        for (call, results) in calls.into_iter().zip(results) {
            message["tool_calls"] = json!([call]);
            messages.push(std::mem::replace(&mut message, json!({"role": "assistant", "content": ""})));
            messages.extend(results);
        }
    }
}

fn name_results(messages: &mut Vec<Value>) {
    let mut names = HashMap::new();
    for message in messages {
        names.extend(calls(message).map(|call| (call["id"].to_string(), call["function"]["name"].clone())));
        if is_from(message, "tool") && message["name"].is_null() {
            message["name"] = names.get(&message["tool_call_id"].to_string()).cloned().unwrap_or(json!(""));
        }
    }
}

/// Mistral's templates take only ids of nine letters and digits.
fn shorten_ids(messages: &mut Vec<Value>) {
    let shorten = |id: &mut Value| {
        let text = id.as_str().unwrap_or_default();
        if text.len() != SHORT_ID_BYTES || !text.bytes().all(|byte| byte.is_ascii_alphanumeric()) {
            *id = blake3::hash(text.as_bytes()).to_hex()[..SHORT_ID_BYTES].into();
        }
    };
    for message in messages {
        calls(message).for_each(|call| shorten(&mut call["id"]));
        if is_from(message, "tool") {
            shorten(&mut message["tool_call_id"]);
        }
    }
}

/// Mistral's templates look for reasoning among the parts of the content. The last message may be one to continue, and so
/// keeps its text.
fn move_reasoning_to_parts(messages: &mut Vec<Value>) {
    let earlier = messages.iter_mut().rev().skip(1);
    for message in earlier.filter(|it| it["reasoning_content"].as_str().is_some_and(|text| !text.is_empty())) {
        let reasoning = json!({"type": "thinking", "thinking": message["reasoning_content"]});
        message["content"] = json!([reasoning, {"type": "text", "text": message["content"]}]);
    }
}
