//! The reasoning parser, which also finds tool calls. It splits a growing answer into reasoning, content and calls.
//! Each part only grows, so it can be streamed.

use std::sync::Arc;

use crate::tools::{CallHead, JsonScanner, ToolCall, ToolFormat, ToolSet};

pub(crate) const THINK: &str = "<think>";
pub(crate) const THINK_END: &str = "</think>";
const TAG_END: &str = "</tool_call>";
/// Tokens that are part of an answer's form, even if they are special.
pub(super) const MARKERS: [&str; 5] = [THINK, THINK_END, "<tool_call>", TAG_END, "[TOOL_CALLS]"];
/// A code fence. Models that learn of their tools from plain messages often put their calls in one.
const FENCE: &str = "```json";
/// The most white space that is held back until it is known whether a marker follows.
const MAX_HELD_SPACE: usize = 64;

/// Whether an answer begins with reasoning.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ReasoningMode {
    #[default]
    Never,
    /// It does if it begins with [`THINK`].
    Optional,
    /// It does, because the prompt ends with [`THINK`].
    Open,
}

enum State {
    /// Reasoning may begin here.
    Opening,
    Reasoning,
    /// The start of the content, where a tool format with no marker has its calls.
    Leading,
    Content,
    /// A call may begin at this byte, after a marker.
    Head(usize),
    /// An object that cannot be streamed, and so is parsed whole. The offsets are its start and how far it has been
    /// scanned.
    Object(usize, usize, JsonScanner),
    Arguments(JsonScanner),
    /// What is left of the object around the arguments.
    Tail(JsonScanner),
    AfterCall,
}

pub(crate) struct OutputParser {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<ToolCall>,
    tools: Option<Arc<ToolSet>>,
    state: State,
    /// How many bytes of the text have been parsed.
    at: usize,
    /// Whether white space here is dropped, because it follows a marker.
    skips_space: bool,
}

impl OutputParser {
    pub fn new(thinking: ReasoningMode, tools: Option<Arc<ToolSet>>) -> Self {
        let state = match thinking {
            ReasoningMode::Never => State::Leading,
            ReasoningMode::Optional => State::Opening,
            ReasoningMode::Open => State::Reasoning,
        };
        let (reasoning, content, calls) = Default::default();
        Self { reasoning, content, calls, tools, state, at: 0, skips_space: thinking == ReasoningMode::Open }
    }

    /// Whether the finish reason is `tool_calls`. For an answer that was cut off, it is only if no further call was
    /// allowed.
    pub fn ends_with_calls(&self, is_cut_off: bool) -> bool {
        let is_single = self.tools.as_ref().is_some_and(|tools| tools.is_single);
        !self.calls.is_empty() && !matches!(self.state, State::Arguments(_)) && (is_single || !is_cut_off)
    }

    /// Parses what is new in `text`, which is the whole answer so far.
    pub fn update(&mut self, text: &str, has_ended: bool) {
        self.skip_space(text);
        while let Some(state) = self.step(text, has_ended) {
            self.state = state;
            self.skip_space(text);
        }
    }

    /// Reads no further than the reasoning, and gives the byte at which the rest begins, once that is known.
    pub fn pass_reasoning(&mut self, text: &str, has_ended: bool) -> Option<usize> {
        self.skip_space(text);
        while matches!(self.state, State::Opening | State::Reasoning) {
            self.state = self.step(text, has_ended)?;
            self.skip_space(text);
        }
        (!self.skips_space).then_some(self.at)
    }

    fn skip_space(&mut self, text: &str) {
        if self.skips_space {
            self.at = text.len() - text[self.at..].trim_start().len();
            self.skips_space = self.at == text.len();
        }
    }

    /// Takes what it can of the text, and gives the state that follows, or none if more text is needed.
    fn step(&mut self, text: &str, has_ended: bool) -> Option<State> {
        let (rest, marker) = (&text[self.at..], self.tools.as_ref().and_then(|tools| tools.format.marker()));
        let bare = rest.trim_start();
        let opening = text.len() - bare.len();
        let may_become = |word: &str| !has_ended && word.starts_with(bare) && rest.len() - bare.len() <= MAX_HELD_SPACE;
        match &mut self.state {
            State::Opening if bare.starts_with(THINK) => Some(self.skip_to(opening + THINK.len(), State::Reasoning)),
            State::Opening => (!may_become(THINK)).then_some(State::Leading),
            State::Reasoning => {
                let (before, found) = until(rest, Some(THINK_END), has_ended);
                self.reasoning += before;
                self.at += before.len();
                found.map(|after| self.skip_to(self.at + after, State::Leading))
            }
            State::Leading if self.tools.is_none() || marker.is_some() => Some(State::Content),
            State::Leading if bare.starts_with(FENCE) => Some(State::Head(opening + FENCE.len())),
            State::Leading if bare.starts_with('{') => Some(State::Head(opening)),
            State::Leading => (!may_become(FENCE)).then_some(State::Content),
            State::Content => {
                let (before, found) = until(rest, marker, has_ended);
                self.content += before;
                self.at += before.len();
                found.map(|after| State::Head(self.at + after))
            }
            &mut State::Head(start) => self.head(text, start, has_ended),
            State::Object(start, scanned, scanner) => {
                let end = scanner.scan(&text[*scanned..]).map(|length| *scanned + length);
                let start = *start;
                *scanned = text.len();
                let end = end.or(has_ended.then_some(text.len()))?;
                let Some(call) = self.tools.as_ref().and_then(|tools| ToolCall::parse(&text[start..end], tools)) else {
                    return Some(self.give_up(text, end));
                };
                self.calls.push(call);
                Some(self.skip_to(end, State::AfterCall))
            }
            State::Arguments(scanner) => {
                let end = scanner.scan(rest);
                let arguments = &rest[..end.unwrap_or(rest.len())];
                self.calls.last_mut().expect("arguments follow a head").arguments += arguments;
                self.at += arguments.len();
                end.map(|_| State::Tail(JsonScanner::inside()))
            }
            State::Tail(scanner) => {
                let end = scanner.scan(rest);
                self.at += end.unwrap_or(rest.len());
                end.map(|_| self.skip_to(self.at, State::AfterCall))
            }
            State::AfterCall => {
                let fillers = [",", ";", "]", TAG_END, FENCE, "```"];
                if fillers.into_iter().any(|filler| filler != rest && filler.starts_with(rest)) {
                    return None;
                }
                Some(match fillers.into_iter().find(|filler| rest.starts_with(filler)) {
                    Some(filler) => self.skip_to(self.at + filler.len(), State::AfterCall),
                    None if rest.starts_with('{') => State::Head(self.at),
                    None => State::Content,
                })
            }
        }
    }

    fn head(&mut self, text: &str, start: usize, has_ended: bool) -> Option<State> {
        let tools = self.tools.as_ref().expect("only an answer with tools has calls");
        match CallHead::read(&text[start..], tools.format == ToolFormat::Mistral, tools) {
            CallHead::Streamable(call, length) => {
                self.calls.push(call);
                self.at = start + length;
                Some(State::Arguments(JsonScanner::default()))
            }
            CallHead::Object(offset) => Some(State::Object(start + offset, start + offset, JsonScanner::default())),
            CallHead::Undecided if !has_ended => None,
            CallHead::Undecided | CallHead::Text => Some(self.give_up(text, start)),
        }
    }

    /// What seemed to begin a call is content, up to `end`.
    fn give_up(&mut self, text: &str, end: usize) -> State {
        self.content += &text[std::mem::replace(&mut self.at, end)..end];
        State::Content
    }

    fn skip_to(&mut self, at: usize, state: State) -> State {
        (self.at, self.skips_space) = (at, true);
        state
    }
}

/// The text that surely comes before `marker` and the white space that leads up to it. If the marker is there, also how
/// many more bytes there are to its end.
fn until<'a>(text: &'a str, marker: Option<&str>, has_ended: bool) -> (&'a str, Option<usize>) {
    let Some(marker) = marker else { return (text, None) };
    if let Some(start) = text.find(marker) {
        let before = text[..start].trim_end();
        return (before, Some(start + marker.len() - before.len()));
    }
    if has_ended {
        return (text, None);
    }
    let begun = (1..marker.len()).rev().find_map(|length| text.strip_suffix(&marker[..length])).unwrap_or(text);
    (&begun[..begun.trim_end().len().max(begun.floor_char_boundary(begun.len().saturating_sub(MAX_HELD_SPACE)))], None)
}
