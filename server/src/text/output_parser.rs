//! Splits a growing answer into reasoning, content and tool calls. Each part only grows, so it can be streamed.

use super::ReasoningMode;
use super::answer::{Answer, AnswerForm, Reader};
use super::harmony::HarmonyReader;
use super::markers::MarkerReader;

pub(crate) struct OutputParser {
    pub answer: Answer,
    reader: Box<dyn Reader>,
    is_single: bool,
}

impl OutputParser {
    /// Returns `None` if the answer is all content.
    pub fn new(form: &AnswerForm) -> Option<Self> {
        let is_plain = form.tools.is_none() && (form.thinking == ReasoningMode::Never || form.keeps_reasoning);
        let reader: Box<dyn Reader> = match form.thinking {
            ReasoningMode::Channels => Box::new(HarmonyReader::new(form.clone())),
            _ if is_plain => return None,
            _ => Box::new(MarkerReader::new(form)),
        };
        let is_single = form.tools.as_ref().is_some_and(|tools| tools.is_single);
        Some(Self { answer: Answer::default(), reader, is_single })
    }

    /// Whether the finish reason is `tool_calls`. For an answer that was cut off, it is only if no further call was
    /// allowed.
    pub fn ends_with_calls(&self, is_cut_off: bool) -> bool {
        !self.answer.calls.is_empty() && !self.answer.is_in_call() && (self.is_single || !is_cut_off)
    }

    /// Parses what is new in `text`, which is the whole answer so far.
    pub fn update(&mut self, text: &str, has_ended: bool) {
        while self.reader.step(text, has_ended, &mut self.answer).is_some() {}
    }

    /// Reads no further than the reasoning, and gives the byte at which the rest begins, once that is known.
    pub fn pass_reasoning(&mut self, text: &str, has_ended: bool) -> Option<usize> {
        while self.reader.past_reasoning().is_none() {
            self.reader.step(text, has_ended, &mut self.answer)?;
        }
        self.reader.past_reasoning()
    }
}
