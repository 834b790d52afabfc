//! One sample's answer so far: its tokens, its text, and how much of the text is final.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use baton_request::{Finish, Lineage, Request, Scored, Started, TokenId, WeightVersion};
use serde::Serialize;

use crate::experts::{Experts, ExpertsView};
use crate::fingerprint;
use crate::text::{AnswerForm, Detokenizer, OutputParser, StopScanner, StopString, Vocabulary};
use crate::tools::ToolCall;

/// A validated prompt, and how its samples are turned into text.
pub(crate) struct Prompt {
    /// The request for the first sample.
    pub request: Request,
    pub samples: u32,
    pub text: TextOptions,
    /// The first token whose routed experts are wanted, if any are.
    pub experts_from: usize,
}

#[derive(Clone, Default)]
pub(crate) struct TextOptions {
    pub stops: Arc<[StopString]>,
    /// Keeps the stop string, or the stop token's text, in the answer.
    pub keep_stop: bool,
    pub skip_special_tokens: bool,
    /// Whether the answer is a text of its own, and not the rest of the prompt's.
    pub stands_alone: bool,
    /// The reasoning and the tool calls that are to be parsed out of the content.
    pub form: AnswerForm,
}

/// Why a choice ended.
pub(crate) enum FinishReason {
    StopToken(TokenId),
    StopString(String),
    Length,
    /// It was ended by `/abort_request`, or by the operator.
    Abort,
}

impl FinishReason {
    /// The value of `finish_reason` in replies.
    pub fn name(&self) -> &'static str {
        match self {
            Self::StopToken(_) | Self::StopString(_) => "stop",
            Self::Length => "length",
            Self::Abort => "abort",
        }
    }
}

impl From<Finish> for FinishReason {
    fn from(finish: Finish) -> Self {
        match finish {
            Finish::Stop(id) => Self::StopToken(id),
            Finish::Length => Self::Length,
            Finish::Abort => Self::Abort,
        }
    }
}

/// A run of one kind of output. The ranges are bytes of the reasoning and of the content.
#[derive(Clone)]
pub(crate) enum Block {
    Reasoning(Range<usize>),
    Text(Range<usize>),
    /// The tool call of this index.
    Call(usize),
}

/// How much of a choice a client has been sent. The default is nothing.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Cursor {
    /// Bytes of the content.
    pub text_bytes: usize,
    pub reasoning_bytes: usize,
    pub calls: usize,
    /// Bytes of the last tool call's arguments.
    pub argument_bytes: usize,
    pub blocks: usize,
    pub tokens: usize,
    pub ended: bool,
}

/// The tokens of an answer that come from one version of the weights.
#[derive(Serialize)]
pub(crate) struct VersionSpan<'a> {
    version: &'a str,
    start: usize,
    end: usize,
}

pub(crate) struct Choice {
    /// The index among all the choices of the reply.
    pub index: usize,
    pub prompt_index: usize,
    pub prompt: Arc<Prompt>,
    /// The first sample's `Started`, which all samples share because the prompt is processed once.
    pub started: Arc<Started>,
    /// Its `system_fingerprint`, or `None` if it was aborted before its prompt had been processed.
    pub fingerprint: Option<Arc<str>>,
    /// Each version of the weights that it has run under, with the index of its first token.
    versions: Vec<(usize, WeightVersion)>,
    /// Whether an update came between its arrival and its end.
    pub saw_update: bool,
    pub experts: Experts,
    /// Whether it has ended, and its routed experts are yet to come.
    pub awaits_experts: bool,
    /// The seed with which a request for one sample gets this answer. It is signed, as SGLang's and OpenAI's are.
    pub seed: i64,
    pub tokens: Vec<Scored>,
    /// How many of those took no step of their own, if the request counts drafts.
    pub speculated: usize,
    /// For each token, the characters of text before it.
    pub offsets: Vec<usize>,
    pub finish_reason: Option<FinishReason>,
    /// Present if the text may hold reasoning or tool calls.
    pub parser: Option<OutputParser>,
    /// The reasoning, content and calls in the order in which they came. Only the last block grows.
    pub blocks: Vec<Block>,
    /// How much of the answer is in `blocks`.
    in_blocks: Cursor,
    /// The tokens that came before the text got past its reasoning.
    leading_tokens: usize,
    text: String,
    characters: usize,
    detokenizer: Detokenizer,
    scanner: StopScanner,
    /// Whether the text has got past any reasoning that is kept apart. Stop strings apply only from there.
    is_answering: bool,
}

impl Choice {
    pub fn new(index: usize, prompt_index: usize, sample: u32, prompt: Arc<Prompt>, vocabulary: &Vocabulary) -> Self {
        let opens_text = prompt.text.stands_alone || prompt.request.prompt.iter().all(|&id| vocabulary.is_special(id));
        // Under a grammar the first space is kept, because the grammar has already matched it.
        let strips_space = opens_text && vocabulary.strips_first_space && prompt.request.grammar.is_none();
        let parser = OutputParser::new(&prompt.text.form);
        Self {
            is_answering: parser.is_none(),
            parser,
            index,
            prompt_index,
            started: Arc::default(),
            fingerprint: None,
            versions: Vec::new(),
            saw_update: false,
            experts: Experts::default(),
            awaits_experts: false,
            seed: prompt.request.sampling.seed_of_sample(sample) as i64,
            tokens: Vec::new(),
            speculated: 0,
            offsets: Vec::new(),
            finish_reason: None,
            blocks: Vec::new(),
            in_blocks: Cursor::default(),
            leading_tokens: 0,
            text: String::new(),
            characters: 0,
            detokenizer: Detokenizer::new(strips_space),
            scanner: StopScanner::new(Arc::clone(&prompt.text.stops)),
            prompt,
        }
    }

    /// Notes the weights of its first token.
    pub fn begin(&mut self, started: &Started, fingerprint: Arc<str>) {
        self.versions = vec![(0, WeightVersion { lineage: started.lineage, label: started.weight_version.clone() })];
        (self.fingerprint, self.saw_update) = (Some(fingerprint), started.follows_update);
    }

    /// Notes the weights of the tokens that follow.
    pub fn switch(&mut self, version: WeightVersion) {
        let tokens = self.tokens.len();
        if self.lineage() != Some(version.lineage) {
            self.fingerprint =
                self.fingerprint.take().map(|it| fingerprint::after_switch(&it, tokens, version.lineage).into());
        }
        if self.versions.last().is_none_or(|(_, last)| *last != version) {
            self.versions.retain(|&(start, _)| start < tokens);
            self.versions.push((tokens, version));
            self.saw_update = true;
        }
    }

    /// The lineage of its latest token.
    pub fn lineage(&self) -> Option<Lineage> {
        self.versions.last().map(|(_, version)| version.lineage)
    }

    /// The name of the weights of its latest token.
    pub fn weight_version(&self) -> Option<&str> {
        self.versions.last().map(|(_, version)| &*version.label)
    }

    pub fn weight_versions(&self) -> Vec<VersionSpan<'_>> {
        let ends = self.versions.iter().skip(1).map(|&(start, _)| start).chain([self.tokens.len()]);
        self.versions
            .iter()
            .zip(ends)
            .map(|((start, it), end)| VersionSpan { version: &it.label, start: *start, end })
            .collect()
    }

    /// The number of tokens that went through the model: the prompt's and the answer's, but for the last.
    pub fn routed_tokens(&self) -> usize {
        self.prompt.request.prompt.len() + self.tokens.len() - 1
    }

    /// Their experts, if those were asked for and have come.
    pub fn routed_experts(&self) -> Option<ExpertsView<'_>> {
        self.finish_reason.as_ref().and_then(|_| self.experts.view(self.prompt.experts_from..self.routed_tokens()))
    }

    /// The name of its model, where the base model's is `base`.
    pub fn model_name<'a>(&self, base: &'a str) -> Cow<'a, str> {
        match &*self.prompt.request.namespace.adapter {
            "" => base.into(),
            adapter => format!("{base}:{adapter}").into(),
        }
    }

    /// The text so far, without any end that may still become a stop string. It only grows.
    pub fn text(&self) -> &str {
        let undecided = if self.finish_reason.is_some() { 0 } else { self.scanner.undecided() };
        &self.text[..self.text.len() - undecided]
    }

    /// [`text`](Self::text) without reasoning and tool calls.
    pub fn content(&self) -> &str {
        self.parser.as_ref().map_or_else(|| self.text(), |parser| &parser.answer.content)
    }

    pub fn reasoning(&self) -> &str {
        self.parser.as_ref().map_or("", |parser| &parser.answer.reasoning)
    }

    pub fn calls(&self) -> &[ToolCall] {
        self.parser.as_ref().map_or(&[], |parser| &parser.answer.calls)
    }

    /// A block's text, or a call's arguments.
    pub fn text_of(&self, block: &Block) -> &str {
        match block {
            Block::Reasoning(range) => &self.reasoning()[range.clone()],
            Block::Text(range) => &self.content()[range.clone()],
            Block::Call(index) => &self.calls()[*index].arguments,
        }
    }

    /// The tokens of the reasoning, with its tags.
    pub fn reasoning_tokens(&self) -> usize {
        if self.reasoning().is_empty() { 0 } else { self.leading_tokens }
    }

    pub fn cursor(&self) -> Cursor {
        Cursor {
            text_bytes: self.content().len(),
            reasoning_bytes: self.reasoning().len(),
            calls: self.calls().len(),
            argument_bytes: self.calls().last().map_or(0, |call| call.arguments.len()),
            blocks: self.blocks.len(),
            tokens: self.tokens.len(),
            ended: self.finish_reason.is_some(),
        }
    }

    pub fn tokens_per_step(&self) -> f64 {
        self.tokens.len() as f64 / self.tokens.len().saturating_sub(self.speculated).max(1) as f64
    }

    pub fn has_logprobs(&self) -> bool {
        self.prompt.request.logprobs.is_some()
    }

    pub fn push(&mut self, token: Scored, vocabulary: &Vocabulary) {
        let Prompt { request, text: options, .. } = &*self.prompt;
        let is_needed = || (self.parser.is_some() || request.grammar.is_some()) && vocabulary.is_marker(token.id);
        let hidden = (options.skip_special_tokens && vocabulary.is_special(token.id) && !is_needed())
            || (!options.keep_stop && request.stop.ids.contains(&token.id));
        let before = self.text.len();
        if !hidden {
            self.detokenizer.push(vocabulary.bytes(token.id), &mut self.text);
        }
        self.tokens.push(token);
        self.offsets.push(self.characters);
        self.characters += self.text[before..].chars().count();
        self.scan(before, false);
        self.leading_tokens += usize::from(!self.is_answering);
        self.update_parser();
    }

    pub fn finish(&mut self, finish_reason: FinishReason) {
        let before = self.text.len();
        self.detokenizer.finish(&mut self.text);
        self.scan(before, true);
        self.finish_reason.get_or_insert(finish_reason);
        self.update_parser();
    }

    fn update_parser(&mut self) {
        let length = self.text().len();
        self.parser.iter_mut().for_each(|parser| parser.update(&self.text[..length], self.finish_reason.is_some()));
        self.update_blocks();
    }

    fn update_blocks(&mut self) {
        let now = self.cursor();
        let before = std::mem::replace(&mut self.in_blocks, now);
        if now.reasoning_bytes > before.reasoning_bytes {
            match self.blocks.last_mut() {
                Some(Block::Reasoning(range)) => range.end = now.reasoning_bytes,
                _ => self.blocks.push(Block::Reasoning(before.reasoning_bytes..now.reasoning_bytes)),
            }
        }
        if now.text_bytes > before.text_bytes {
            match self.blocks.last_mut() {
                Some(Block::Text(range)) => range.end = now.text_bytes,
                _ => self.blocks.push(Block::Text(before.text_bytes..now.text_bytes)),
            }
        }
        self.blocks.extend((before.calls..now.calls).map(Block::Call));
    }

    fn scan(&mut self, mut from: usize, has_ended: bool) {
        if let Some(parser) = self.parser.as_mut().filter(|_| !self.is_answering) {
            let Some(start) = parser.pass_reasoning(&self.text, has_ended) else { return };
            (self.is_answering, from) = (true, start);
        }
        let armed = self.tokens.len() >= self.prompt.request.stop.min_tokens as usize;
        if let Some((stop, end)) = self.scanner.scan(&self.text[from..], armed) {
            self.text.truncate(from + end - if self.prompt.text.keep_stop { 0 } else { stop.len() });
            self.finish_reason = Some(FinishReason::StopString(stop.to_owned()));
        }
    }
}
