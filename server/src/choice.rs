//! One sample's answer so far: its tokens, its text, and how much of the text is final.

use std::sync::Arc;

use baton_request::{Finish, Request, Scored, Started, TokenId};

use crate::text::{Call, Detokenizer, Reading, StopScanner, StopString, Thinking, Vocabulary};
use crate::tools::Toolbox;

/// A checked prompt, and how its samples are to be read.
pub(crate) struct Prompt {
    /// The first sample.
    pub request: Request,
    pub samples: u32,
    pub text: TextOptions,
}

#[derive(Clone, Default)]
pub(crate) struct TextOptions {
    pub stops: Arc<[StopString]>,
    /// Keeps the stop string, or the stop token's text, in the answer.
    pub keep_stop: bool,
    pub skip_special_tokens: bool,
    /// Whether the answer is a text of its own, and not the rest of the prompt's.
    pub stands_alone: bool,
    /// Reasoning and calls that are to be told apart from the content.
    pub thinking: Thinking,
    pub tools: Option<Arc<Toolbox>>,
}

/// Why a choice ended.
pub(crate) enum Ending {
    StopToken(TokenId),
    StopString(String),
    Length,
    /// By `/abort_request`.
    Abort,
}

impl Ending {
    /// As a `finish_reason`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::StopToken(_) | Self::StopString(_) => "stop",
            Self::Length => "length",
            Self::Abort => "abort",
        }
    }
}

impl From<Finish> for Ending {
    fn from(finish: Finish) -> Self {
        match finish {
            Finish::Stop(id) => Self::StopToken(id),
            Finish::Length => Self::Length,
        }
    }
}

/// How much of a choice a client has been sent. The default is nothing.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Mark {
    /// Of the content.
    pub text_bytes: usize,
    pub reasoning_bytes: usize,
    pub calls: usize,
    /// Of the last call.
    pub argument_bytes: usize,
    pub tokens: usize,
    pub ended: bool,
}

pub(crate) struct Choice {
    /// Among all the choices of the reply.
    pub index: usize,
    pub prompt_index: usize,
    pub prompt: Arc<Prompt>,
    /// The first sample's, because the prompt is processed once.
    pub started: Arc<Started>,
    /// The reply's, unless this was aborted before any prompt had been processed.
    pub fingerprint: Option<Arc<str>>,
    /// With it, a request for one sample gets this answer. It is signed, as SGLang's and OpenAI's are.
    pub seed: i64,
    pub tokens: Vec<Scored>,
    /// For each token, the characters of text before it.
    pub offsets: Vec<usize>,
    pub ending: Option<Ending>,
    /// If the text may have more than content.
    pub reading: Option<Reading>,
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
        // A grammar has had its say on the first space.
        let strips_space = opens_text && vocabulary.strips_first_space && prompt.request.grammar.is_none();
        let TextOptions { thinking, tools, .. } = &prompt.text;
        Self {
            reading: (*thinking != Thinking::Never || tools.is_some()).then(|| Reading::new(*thinking, tools.clone())),
            index,
            prompt_index,
            started: Arc::default(),
            fingerprint: None,
            seed: prompt.request.sampling.seed_of_sample(sample) as i64,
            is_answering: *thinking == Thinking::Never,
            tokens: Vec::new(),
            offsets: Vec::new(),
            ending: None,
            text: String::new(),
            characters: 0,
            detokenizer: Detokenizer::new(strips_space),
            scanner: StopScanner::new(Arc::clone(&prompt.text.stops)),
            prompt,
        }
    }

    /// The text that nothing can take back. It only grows.
    pub fn text(&self) -> &str {
        let undecided = if self.ending.is_some() { 0 } else { self.scanner.undecided() };
        &self.text[..self.text.len() - undecided]
    }

    /// The same without reasoning and calls.
    pub fn content(&self) -> &str {
        self.reading.as_ref().map_or_else(|| self.text(), |reading| &reading.content)
    }

    pub fn reasoning(&self) -> &str {
        self.reading.as_ref().map_or("", |reading| &reading.reasoning)
    }

    pub fn calls(&self) -> &[Call] {
        self.reading.as_ref().map_or(&[], |reading| &reading.calls)
    }

    pub fn mark(&self) -> Mark {
        Mark {
            text_bytes: self.content().len(),
            reasoning_bytes: self.reasoning().len(),
            calls: self.calls().len(),
            argument_bytes: self.calls().last().map_or(0, |call| call.arguments.len()),
            tokens: self.tokens.len(),
            ended: self.ending.is_some(),
        }
    }

    pub fn has_logprobs(&self) -> bool {
        self.prompt.request.logprobs.is_some()
    }

    pub fn push(&mut self, token: Scored, vocabulary: &Vocabulary) {
        let Prompt { request, text: options, .. } = &*self.prompt;
        let is_needed = || (self.reading.is_some() || request.grammar.is_some()) && vocabulary.is_marker(token.id);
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
        self.read_on();
    }

    pub fn finish(&mut self, ending: Ending) {
        let before = self.text.len();
        self.detokenizer.finish(&mut self.text);
        self.scan(before, true);
        self.ending.get_or_insert(ending);
        self.read_on();
    }

    fn read_on(&mut self) {
        let length = self.text().len();
        self.reading.iter_mut().for_each(|reading| reading.update(&self.text[..length], self.ending.is_some()));
    }

    fn scan(&mut self, mut from: usize, has_ended: bool) {
        if let Some(reading) = self.reading.as_mut().filter(|_| !self.is_answering) {
            let Some(start) = reading.pass_reasoning(&self.text, has_ended) else { return };
            (self.is_answering, from) = (true, start);
        }
        let armed = self.tokens.len() >= self.prompt.request.stop.min_tokens as usize;
        if let Some((stop, end)) = self.scanner.scan(&self.text[from..], armed) {
            self.text.truncate(from + end - if self.prompt.text.keep_stop { 0 } else { stop.len() });
            self.ending = Some(Ending::StopString(stop.to_owned()));
        }
    }
}
