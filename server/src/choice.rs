//! One sample's answer so far: its tokens, its text, and how much of the text is final.

use std::sync::Arc;

use baton_request::{Finish, Request, Scored, Started, TokenId};

use crate::text::{Detokenizer, StopScanner, StopString, Vocabulary};

/// A checked prompt, and how its samples are to be read.
pub(crate) struct Prompt {
    /// The first sample.
    pub request: Request,
    pub samples: u32,
    pub text: TextOptions,
}

#[derive(Clone)]
pub(crate) struct TextOptions {
    pub stops: Arc<[StopString]>,
    /// Keeps the stop string, or the stop token's text, in the answer.
    pub keep_stop: bool,
    pub skip_special_tokens: bool,
    /// Whether the answer is a text of its own, and not the rest of the prompt's.
    pub stands_alone: bool,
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
    pub text_bytes: usize,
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
    pub tokens: Vec<Scored>,
    /// For each token, the characters of text before it.
    pub offsets: Vec<usize>,
    pub ending: Option<Ending>,
    text: String,
    characters: usize,
    detokenizer: Detokenizer,
    scanner: StopScanner,
}

impl Choice {
    pub fn new(index: usize, prompt_index: usize, prompt: Arc<Prompt>, vocabulary: &Vocabulary) -> Self {
        let opens_text = prompt.text.stands_alone || prompt.request.prompt.iter().all(|&id| vocabulary.is_special(id));
        Self {
            index,
            prompt_index,
            started: Arc::default(),
            tokens: Vec::new(),
            offsets: Vec::new(),
            ending: None,
            text: String::new(),
            characters: 0,
            detokenizer: Detokenizer::new(opens_text && vocabulary.strips_first_space),
            scanner: StopScanner::new(Arc::clone(&prompt.text.stops)),
            prompt,
        }
    }

    /// The text that nothing can take back. It only grows.
    pub fn text(&self) -> &str {
        let undecided = if self.ending.is_some() { 0 } else { self.scanner.undecided() };
        &self.text[..self.text.len() - undecided]
    }

    pub fn mark(&self) -> Mark {
        Mark { text_bytes: self.text().len(), tokens: self.tokens.len(), ended: self.ending.is_some() }
    }

    pub fn has_logprobs(&self) -> bool {
        self.prompt.request.logprobs.is_some()
    }

    pub fn push(&mut self, token: Scored, vocabulary: &Vocabulary) {
        let Prompt { request, text: options, .. } = &*self.prompt;
        let hidden = (options.skip_special_tokens && vocabulary.is_special(token.id))
            || (!options.keep_stop && request.stop.ids.contains(&token.id));
        let before = self.text.len();
        if !hidden {
            self.detokenizer.push(vocabulary.bytes(token.id), &mut self.text);
        }
        self.tokens.push(token);
        self.offsets.push(self.characters);
        self.characters += self.text[before..].chars().count();
        self.scan(before);
    }

    pub fn finish(&mut self, ending: Ending) {
        let before = self.text.len();
        self.detokenizer.finish(&mut self.text);
        self.scan(before);
        self.ending.get_or_insert(ending);
    }

    fn scan(&mut self, from: usize) {
        let armed = self.tokens.len() >= self.prompt.request.stop.min_tokens as usize;
        if let Some((stop, end)) = self.scanner.scan(&self.text[from..], armed) {
            self.text.truncate(from + end - if self.prompt.text.keep_stop { 0 } else { stop.len() });
            self.ending = Some(Ending::StopString(stop.to_owned()));
        }
    }
}
