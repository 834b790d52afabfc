//! The parts of an answer, and what the parsers of all formats share.

use std::sync::Arc;

use super::ReasoningMode;
use crate::tools::{ArgumentReader, ToolCall, ToolSet};

/// The most white space that is held back until it is known whether a marker follows.
pub(super) const MAX_HELD_SPACE: usize = 64;

/// What an answer may hold beside content.
#[derive(Clone, Default)]
pub(crate) struct AnswerForm {
    pub thinking: ReasoningMode,
    /// Whether reasoning stays in the content.
    pub keeps_reasoning: bool,
    pub tools: Option<Arc<ToolSet>>,
    /// Whether a grammar gives the content a format. Such content is not searched for markers, which it may quote.
    pub has_format: bool,
}

#[derive(Default)]
pub(crate) struct Answer {
    pub reasoning: String,
    pub content: String,
    pub calls: Vec<ToolCall>,
    /// The reader of the last call's arguments, until they are complete.
    arguments: Option<Box<dyn ArgumentReader>>,
}

impl Answer {
    /// Whether the last call's arguments have not ended.
    pub(super) fn is_in_call(&self) -> bool {
        self.arguments.is_some()
    }

    pub(super) fn begin_call(&mut self, call: ToolCall, arguments: Box<dyn ArgumentReader>) {
        self.calls.push(call);
        self.arguments = Some(arguments);
    }

    /// Reads arguments from byte `at` of `text`, and moves `at` on. Returns `None` if more text is needed.
    pub(super) fn read_arguments(&mut self, text: &str, at: &mut usize, has_ended: bool) -> Option<()> {
        let (reader, call) = self.arguments.as_mut().zip(self.calls.last_mut()).expect("arguments follow a head");
        let progress = reader.read(&text[*at..], has_ended, &mut call.arguments);
        *at += progress.length;
        if has_ended && !progress.is_complete {
            self.content += text[std::mem::replace(at, text.len())..].trim_start();
        }
        progress.is_complete.then(|| self.arguments = None)
    }
}

/// The parser of one kind of answer. `text` is always the whole answer so far.
pub(super) trait Reader: Send + Sync {
    /// Moves some of the text into `answer`. Returns `None` if more text is needed to go on.
    fn step(&mut self, text: &str, has_ended: bool, answer: &mut Answer) -> Option<()>;

    /// The byte that has been reached, if that is past the reasoning.
    fn past_reasoning(&self) -> Option<usize>;
}

/// The text that surely comes before any of `markers` and the white space that leads up to it. If a marker is there, also
/// how many more bytes there are to its end.
pub(super) fn until<'a>(text: &'a str, markers: &[&str], has_ended: bool) -> (&'a str, Option<usize>) {
    let without_space = |end: usize| {
        let nearest = text.floor_char_boundary(end.saturating_sub(MAX_HELD_SPACE));
        &text[..nearest + text[nearest..end].trim_end().len()]
    };
    for (start, _) in text.char_indices() {
        let rest = &text[start..];
        if let Some(marker) = markers.iter().find(|marker| rest.starts_with(**marker)) {
            let before = without_space(start);
            return (before, Some(start + marker.len() - before.len()));
        }
        if !has_ended && markers.iter().any(|marker| marker.starts_with(rest)) {
            return (without_space(start), None);
        }
    }
    (if has_ended || markers.is_empty() { text } else { without_space(text.len()) }, None)
}
