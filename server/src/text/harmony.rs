//! Harmony, the format of gpt-oss. An answer is a run of messages, `HEADER<|message|>BODY<|end|>`, whose headers name a
//! channel and perhaps a recipient. `analysis` is reasoning, a message to `functions.NAME` is a call, and any other is
//! content.

use serde_json::{Value, json};

use super::answer::{Answer, AnswerForm, Reader, until};
use crate::tools::pattern::{Miss, after, at_start, first_of, length_of_any};
use crate::tools::{JsonScanner, ToolCall};

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
const RECIPIENT: &str = "to=";

/// The Lark rules around an answer. `start` allows reasoning before `answer`, `before_content` is the header of content,
/// and `LAST_MESSAGE` is any content that no other message follows.
pub(crate) const HARMONY_RULES: &str = r#"start: ("<|channel|>analysis<|message|>" thought "<|start|>assistant")? answer
thought[lazy]: TEXT "<|end|>"
LAST_MESSAGE: TEXT & ~(TEXT "<|end|>" TEXT)
before_content: "<|channel|>final" " <|constrain|>json"? "<|message|>""#;

#[derive(Clone, Copy, PartialEq)]
enum State {
    Header,
    Reasoning,
    Content,
    /// A message that stays in the content as it was written, with its header and its end.
    Quoted,
    /// The last message, which a grammar constrains.
    Verbatim,
    Arguments,
}

pub(super) struct HarmonyReader {
    form: AnswerForm,
    state: State,
    /// How many bytes of the text have been parsed.
    at: usize,
}

impl Reader for HarmonyReader {
    fn step(&mut self, text: &str, has_ended: bool, answer: &mut Answer) -> Option<()> {
        let rest = &text[self.at..];
        self.state = match self.state {
            State::Header => self.header(rest, has_ended, answer)?,
            State::Arguments => answer.read_arguments(text, &mut self.at, has_ended).map(|()| State::Header)?,
            state => {
                let (body, found) = until(rest, if state == State::Verbatim { &[] } else { &[END] }, has_ended);
                let length = body.len() + found.unwrap_or(0);
                match state {
                    State::Reasoning => answer.reasoning += body,
                    State::Quoted => answer.content += &rest[..length],
                    _ => answer.content += body,
                }
                self.at += length;
                found.map(|_| State::Header)?
            }
        };
        Some(())
    }

    fn past_reasoning(&self) -> Option<usize> {
        (!matches!(self.state, State::Header | State::Reasoning)).then_some(self.at)
    }
}

impl HarmonyReader {
    pub fn new(form: AnswerForm) -> Self {
        Self { form, state: State::Header, at: 0 }
    }

    fn header(&mut self, rest: &str, has_ended: bool, answer: &mut Answer) -> Option<State> {
        if let Ok(length) = length_of_any(rest, &[END, "<|call|>"]) {
            self.at += length;
            return Some(State::Header);
        }
        let (header, length) = match at_start(rest, split_header) {
            Ok(found) => found,
            Err(Miss::NeedsMoreText) if !has_ended || is_cut_off_header(rest) => return None,
            Err(_) => return Some(State::Content),
        };
        let channel = word_after(header, CHANNEL).unwrap_or_default();
        if let Some(recipient) = word_after(header, RECIPIENT) {
            let tools = self.form.tools.as_deref();
            let name = recipient.strip_prefix("functions.");
            let tool = tools.and_then(|tools| Some((tools, tools.find(name?)?)));
            match (tool, at_start(&rest[length..], |body| after(body, "{").map(|_| ((), body.trim_start())))) {
                (Some((tools, tool)), Ok(((), space))) => {
                    let call = ToolCall::new(&tool.name, tools, answer.calls.len());
                    answer.begin_call(call, Box::new(JsonScanner::default()));
                    self.at += length + space;
                    return Some(State::Arguments);
                }
                (Some(_), Err(Miss::NeedsMoreText)) if !has_ended => return None,
                _ => return Some(State::Quoted),
            }
        }
        let (state, part) = match channel {
            "analysis" if self.form.keeps_reasoning => return Some(State::Quoted),
            "analysis" => (State::Reasoning, &mut answer.reasoning),
            _ if self.form.has_format => (State::Verbatim, &mut answer.content),
            _ => (State::Content, &mut answer.content),
        };
        if !part.is_empty() {
            part.push('\n');
        }
        self.at += length;
        Some(state)
    }
}

/// The header with which `text` begins, and the body.
fn split_header(text: &str) -> Result<(&str, &str), Miss> {
    first_of([START, CHANNEL, RECIPIENT, END, "<|call|>"].map(|first| after(text, first)))?;
    let (header, body) = text.split_once(MESSAGE).ok_or(Miss::NeedsMoreText)?;
    // A message that lacks its own tag has text in what seems to be the header.
    if header.contains(END) { Err(Miss::Mismatch) } else { Ok((header, body)) }
}

fn word_after<'a>(header: &'a str, key: &str) -> Option<&'a str> {
    header.split_once(key)?.1.split(|character: char| character == '<' || character.is_whitespace()).next()
}

/// Whether `text` is the start of a header that names only a channel, so that nothing is lost with it.
fn is_cut_off_header(text: &str) -> bool {
    let text = after(text, "<|start|> assistant").unwrap_or(text);
    let headers = ["analysis", "commentary", "final"].map(|channel| format!("{CHANNEL} {channel} {MESSAGE}"));
    let mut headers = headers.iter().map(String::as_str).chain(["<|start|> assistant"]);
    headers.any(|header| after(text, header) == Err(Miss::NeedsMoreText))
}

/// Gives a chat the fields that Harmony's template wants and OpenAI's clients do not send.
pub(super) fn adapt(messages: &mut [Value], tools: &mut [Value]) {
    messages.iter_mut().filter(|message| message["role"] == "assistant").for_each(separate_reasoning);
    // The template refuses a call that has both reasoning and content.
    for message in messages.iter_mut().filter(|message| message["tool_calls"].is_array() && message["content"] == "") {
        if let Some(reasoning) = message.get("reasoning_content").filter(|_| message["thinking"].is_null()) {
            message["thinking"] = reasoning.clone();
        }
    }
    for tool in tools.iter_mut().filter(|tool| tool["function"]["description"].is_null()) {
        tool["function"]["description"] = json!("");
    }
}

/// Under `separate_reasoning: false`, content has the messages of the analysis channel, which the template refuses there.
fn separate_reasoning(message: &mut Value) {
    let header = format!("{CHANNEL}analysis{MESSAGE}");
    let Some(content) = message["content"].as_str().filter(|content| content.contains(&header)) else { return };
    let content = content.replace(&format!("{START}assistant"), "");
    let mut parts = content.split(&header);
    let (mut rest, mut reasoning) = (parts.next().unwrap_or_default().to_owned(), Vec::new());
    for (thought, after) in parts.map(|part| part.split_once(END).unwrap_or((part, ""))) {
        reasoning.push(thought);
        // The reader put a line break between the quoted message and the answer.
        rest += after.strip_prefix('\n').filter(|_| rest.is_empty()).unwrap_or(after);
    }
    (message["content"], message["reasoning_content"]) = (rest.into(), reasoning.join("\n").into());
}
