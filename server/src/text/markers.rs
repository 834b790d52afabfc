//! Parses an answer whose reasoning is between two tags, and whose calls are as a [`ToolFormat`] describes them.

use std::sync::Arc;

use super::ReasoningMode;
use super::answer::{Answer, AnswerForm, MAX_HELD_SPACE, Reader, until};
use super::reasoning::ReasoningTags;
use crate::tools::pattern::{self, Miss};
use crate::tools::{Call, CallHead, JsonScanner, ToolCall, ToolChoice, ToolFormat, ToolSet};

/// A code fence. Models that learn of their tools from plain messages often put their calls in one.
const FENCE: &str = "```json";
/// What models write between and after calls that are JSON objects.
const FILLERS: [&str; 6] = [",", ";", "]", "</tool_call>", FENCE, "```"];

enum State {
    /// Reasoning may begin here.
    Opening(&'static ReasoningTags),
    Reasoning(&'static ReasoningTags),
    /// The start of the content, where a tool format with no marker has its calls.
    Leading,
    Content,
    /// Content that has no calls.
    Verbatim,
    /// A call may begin at this byte, after a marker.
    Head(usize),
    /// An object that cannot be streamed, and so is parsed whole. The offsets are its start and how far it has been
    /// scanned.
    Object(usize, usize, JsonScanner),
    Arguments,
    /// What is left of the object around the arguments.
    Tail(JsonScanner),
    AfterCall,
}

pub(super) struct MarkerReader {
    tools: Option<Arc<ToolSet>>,
    /// Whether calls come only at the start of the content.
    has_leading_calls: bool,
    /// What begins a call even with no marker. A grammar would not constrain such a call, so with one there is none.
    unmarked_head: Option<&'static str>,
    state: State,
    /// How many bytes of the text have been parsed.
    at: usize,
    /// Whether white space here is dropped, because it follows a marker.
    skips_space: bool,
}

impl Reader for MarkerReader {
    fn step(&mut self, text: &str, has_ended: bool, answer: &mut Answer) -> Option<()> {
        if self.skips_space {
            self.at = text.len() - text[self.at..].trim_start().len();
            self.skips_space = self.at == text.len();
            return (!self.skips_space).then_some(());
        }
        self.state = self.next_state(text, has_ended, answer)?;
        Some(())
    }

    fn past_reasoning(&self) -> Option<usize> {
        (!self.skips_space && !matches!(self.state, State::Opening(_) | State::Reasoning(_))).then_some(self.at)
    }
}

impl MarkerReader {
    pub fn new(form: &AnswerForm) -> Self {
        let state = match form.thinking {
            ReasoningMode::Optional(tags) if !form.keeps_reasoning => State::Opening(tags),
            ReasoningMode::Open(tags) if !form.keeps_reasoning => State::Reasoning(tags),
            _ => State::Leading,
        };
        let has_leading_calls = form.has_format && (form.thinking == ReasoningMode::Never || !form.keeps_reasoning);
        let skips_space = matches!(state, State::Reasoning(_));
        let is_free = |tools: &&Arc<ToolSet>| tools.choice == ToolChoice::Auto && !tools.is_strict;
        let unmarked_head = form.tools.as_ref().filter(is_free).and_then(|tools| tools.format.unmarked_head);
        Self { tools: form.tools.clone(), has_leading_calls, unmarked_head, state, at: 0, skips_space }
    }

    /// Takes what it can of the text, and gives the state that follows, or none if more text is needed.
    fn next_state(&mut self, text: &str, has_ended: bool, answer: &mut Answer) -> Option<State> {
        let (rest, format) = (&text[self.at..], self.tools.as_ref().map(|tools| tools.format));
        let markers = format.map_or(&[][..], |format| format.markers);
        let bare = || rest.trim_start();
        let opening = || text.len() - bare().len();
        let may_become =
            |word: &str| !has_ended && word.starts_with(bare()) && rest.len() - bare().len() <= MAX_HELD_SPACE;
        match &mut self.state {
            &mut State::Opening(tags) if bare().starts_with(tags.open) => {
                Some(self.skip_to(opening() + tags.open.len(), State::Reasoning(tags)))
            }
            State::Opening(tags) => (!may_become(tags.open)).then_some(State::Leading),
            State::Reasoning(tags) => {
                let (before, found) = until(rest, &[tags.close], has_ended);
                answer.reasoning += before;
                self.at += before.len();
                found.map(|after| self.skip_to(self.at + after, State::Leading))
            }
            State::Leading => match markers.first() {
                None if format.is_none() => Some(State::Verbatim),
                None if bare().starts_with(FENCE) => Some(State::Head(opening() + FENCE.len())),
                None if bare().starts_with('{') => Some(State::Head(opening())),
                None => (!may_become(FENCE)).then_some(State::Verbatim),
                Some(marker) if !self.has_leading_calls || bare().starts_with(marker) => Some(State::Content),
                Some(marker) => (!may_become(marker)).then_some(State::Verbatim),
            },
            State::Content => {
                let (before, found) = until(rest, &[markers, self.unmarked_head.as_slice()].concat(), has_ended);
                answer.content += before;
                self.at += before.len();
                let after = &text[..self.at + found?];
                Some(State::Head(self.unmarked_head.and_then(|head| after.strip_suffix(head)).unwrap_or(after).len()))
            }
            State::Verbatim => {
                answer.content += rest;
                self.at = text.len();
                None
            }
            &mut State::Head(start) => self.head(text, start, has_ended, answer),
            State::Object(start, scanned, scanner) => {
                let end = scanner.scan(&text[*scanned..]).map(|length| *scanned + length);
                let start = *start;
                *scanned = text.len();
                let end = end.or(has_ended.then_some(text.len()))?;
                let parse = |tools| ToolCall::parse(&text[start..end], tools, answer.calls.len());
                let Some(call) = self.tools.as_deref().and_then(parse) else {
                    return Some(self.give_up(text, end, answer));
                };
                answer.calls.push(call);
                Some(self.skip_to(end, State::AfterCall))
            }
            State::Arguments => {
                answer.read_arguments(text, &mut self.at, has_ended)?;
                Some(match format?.call {
                    Call::Object(_) => State::Tail(JsonScanner::inside()),
                    Call::Headed(..) => self.skip_to(self.at, State::AfterCall),
                })
            }
            State::Tail(scanner) => {
                let end = scanner.scan(rest);
                self.at += end.unwrap_or(rest.len());
                end.map(|_| self.skip_to(self.at, State::AfterCall))
            }
            State::AfterCall => self.after_call(rest, format?),
        }
    }

    fn head(&mut self, text: &str, start: usize, has_ended: bool, answer: &mut Answer) -> Option<State> {
        let tools = self.tools.as_ref().expect("only an answer with tools has calls");
        match CallHead::read(&text[start..], tools) {
            CallHead::Streamable(name, arguments, length) => {
                answer.begin_call(ToolCall::new(name, tools, answer.calls.len()), arguments);
                self.at = start + length;
                Some(State::Arguments)
            }
            CallHead::Object(offset) => Some(State::Object(start + offset, start + offset, JsonScanner::default())),
            CallHead::Undecided if !has_ended => None,
            CallHead::Undecided | CallHead::Text => {
                let unmarked = self.unmarked_head.filter(|head| text[start..].starts_with(head));
                Some(self.give_up(text, start + unmarked.map_or(0, str::len), answer))
            }
        }
    }

    fn after_call(&mut self, rest: &str, format: &ToolFormat) -> Option<State> {
        let filler = match format.call {
            Call::Object(_) if FILLERS.into_iter().any(|filler| filler != rest && filler.starts_with(rest)) => {
                Err(Miss::NeedsMoreText)
            }
            Call::Object(_) => FILLERS.into_iter().find(|it| rest.starts_with(it)).map(str::len).ok_or(Miss::Mismatch),
            Call::Headed(..) => pattern::length_of_any(rest, &[format.close, format.ending]),
        };
        match filler {
            Ok(length) => Some(self.skip_to(self.at + length, State::AfterCall)),
            Err(Miss::NeedsMoreText) => None,
            Err(Miss::Mismatch) if matches!(format.call, Call::Object(_)) && !rest.starts_with('{') => {
                Some(State::Content)
            }
            Err(Miss::Mismatch) => Some(State::Head(self.at)),
        }
    }

    /// What seemed to begin a call is content, up to `end`.
    fn give_up(&mut self, text: &str, end: usize, answer: &mut Answer) -> State {
        answer.content += &text[std::mem::replace(&mut self.at, end)..end];
        State::Content
    }

    fn skip_to(&mut self, at: usize, state: State) -> State {
        (self.at, self.skips_space) = (at, true);
        state
    }
}
