//! `/v1/completions`.

use std::borrow::Cow;
use std::io::{self, Write};

use baton_request::{Failure, Logprob, MAX_TOP_LOGPROBS, Scored, TokenId};
use serde::{Serialize, Serializer};

use super::openai::{Extras, ResponseMeta, finish_reason, read_id, read_params};
use super::params::{FieldNames, Input, check_choices};
use super::{Context, Endpoint, sse, to_f64};
use crate::choice::{Choice, Cursor, Prompt};
use crate::error::ApiError;
use crate::fields::{Fields, at_most};
use crate::model::Model;
use crate::text::{Detokenizer, Vocabulary};

const NAMES: FieldNames = FieldNames {
    max_tokens: &["max_completion_tokens", "max_tokens", "max_new_tokens"],
    min_tokens: "min_tokens",
    default_max_tokens: Some(16),
};
const OBJECT: &str = "text_completion";
/// The limit on prompt token ids in one reply. Each choice repeats those of its prompt.
const MAX_PROMPT_TOKEN_IDS: usize = 1 << 22;

pub(crate) struct Completions {
    meta: ResponseMeta,
    /// One for each prompt, or empty without `echo`.
    echoes: Vec<Echo>,
}

impl Endpoint for Completions {
    const ROUTE: &'static str = "/v1/completions";

    fn read(fields: &mut Fields, Context { model, id, .. }: &Context) -> Result<(Self, Vec<Prompt>), Failure> {
        let id = &read_id(fields, id)?;
        fields.refuse(&["input_ids"])?;
        let mut meta = ResponseMeta::read(fields, format!("cmpl-{id}"), &model.card)?;
        let mut params = read_params(fields, &NAMES, &model.card)?;
        let echo = fields.flag("echo")?;
        params.logprobs = fields.integer("logprobs", 0..=MAX_TOP_LOGPROBS)?;
        params.score_from = echo.then_some(0);

        let add_special_tokens = fields.get("add_special_tokens")?.unwrap_or(true);
        let (inputs, _) = Input::read(fields, "prompt")?;
        check_choices(inputs.len() * params.samples as usize)?;
        meta.has_several_choices = inputs.len() > 1 || params.samples > 1;
        let (mut prompts, mut echoes) = (Vec::new(), Vec::new());
        for input in inputs {
            let prompt = params.prompt(id, input.tokens(model, add_special_tokens)?, &model.card)?;
            echoes.extend(echo.then(|| Echo::new(input, &prompt, &model.vocabulary)));
            prompts.push(prompt);
        }
        if meta.returns_token_ids {
            let ids = prompts.iter().map(|prompt| prompt.samples as usize * prompt.request.prompt.len()).sum();
            at_most("return_token_ids", ids, MAX_PROMPT_TOKEN_IDS, "prompt tokens over all the choices")?;
        }
        Ok((Self { meta, echoes }, prompts))
    }

    fn rename(field: &str) -> Option<&'static str> {
        (field == "top_logprobs").then_some("logprobs")
    }

    fn write_update(&mut self, model: &Model, choice: &Choice, sent: Cursor, out: &mut impl Write) -> io::Result<()> {
        sse::write_event(&self.meta.event(OBJECT, choice, self.view(&model.vocabulary, choice, sent)), out)
    }

    fn write_end(&mut self, choices: &[Choice], error: Option<ApiError>, out: &mut impl Write) -> io::Result<()> {
        sse::write_done(self.meta.last_event(OBJECT, choices), error, out)
    }

    fn whole<'a>(&'a self, model: &'a Model, choices: &'a [Choice]) -> impl Serialize {
        self.meta.whole(OBJECT, choices, |choice| self.view(&model.vocabulary, choice, Cursor::default()))
    }
}

impl Completions {
    fn view<'a>(&self, vocabulary: &'a Vocabulary, choice: &'a Choice, sent: Cursor) -> ChoiceView<'a> {
        let echo = self.echoes.get(choice.prompt_index);
        let unsent_echo = echo.filter(|_| sent == Cursor::default());
        let fresh = &choice.text()[sent.text_bytes..];
        let logprobs = choice.has_logprobs().then(|| {
            let mut logprobs = Logprobs::default();
            if let Some(echo) = unsent_echo {
                logprobs.push_unscored(vocabulary, choice.prompt.request.prompt[0]);
                logprobs.extend(vocabulary, &choice.started.prompt_scores, &echo.offsets[1..], 0);
            }
            let base = echo.map_or(0, |echo| echo.characters);
            logprobs.extend(vocabulary, &choice.tokens[sent.tokens..], &choice.offsets[sent.tokens..], base);
            logprobs
        });
        let text = unsent_echo.map_or(fresh.into(), |echo| [&echo.text, fresh].concat().into());
        let (extras, prompt_token_ids) = (self.meta.extras(choice, sent), self.meta.prompt_token_ids(choice, sent));
        ChoiceView {
            index: choice.index,
            text,
            logprobs,
            finish_reason: finish_reason(choice),
            extras,
            prompt_token_ids,
        }
    }
}

/// A prompt's text, to go before its answers.
struct Echo {
    text: String,
    characters: usize,
    /// For each token, the characters before it.
    offsets: Vec<usize>,
}

impl Echo {
    fn new(input: Input, prompt: &Prompt, vocabulary: &Vocabulary) -> Self {
        let mut detokenizer = Detokenizer::new(vocabulary.strips_first_space);
        let (mut decoded, mut characters, mut offsets) = (String::new(), 0, Vec::new());
        for &id in &prompt.request.prompt {
            let (bytes, before) = (vocabulary.bytes(id), decoded.len());
            // A special token in a text is either spelled out there, or was added by the tokenizer and takes no room.
            let shows_special = match &input {
                Input::Text(text) => text.as_bytes().get(before..).is_some_and(|rest| rest.starts_with(bytes)),
                Input::Tokens(_) => !prompt.text.skip_special_tokens,
            };
            if shows_special || !vocabulary.is_special(id) {
                detokenizer.push(bytes, &mut decoded);
            }
            offsets.push(characters);
            characters += decoded[before..].chars().count();
        }
        detokenizer.finish(&mut decoded);
        let text = if let Input::Text(text) = input { text } else { decoded };
        Self { characters: text.chars().count(), text, offsets }
    }
}

#[derive(Serialize)]
struct ChoiceView<'a> {
    index: usize,
    text: Cow<'a, str>,
    logprobs: Option<Logprobs<'a>>,
    finish_reason: Option<&'static str>,
    #[serde(flatten)]
    extras: Extras<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<&'a [TokenId]>,
}

#[derive(Default, Serialize)]
struct Logprobs<'a> {
    tokens: Vec<Cow<'a, str>>,
    token_logprobs: Vec<Option<f64>>,
    top_logprobs: Vec<Option<Alternatives<'a>>>,
    text_offset: Vec<usize>,
}

impl<'a> Logprobs<'a> {
    /// Adds a prompt's first token, which has no logprob because nothing predicts it.
    fn push_unscored(&mut self, vocabulary: &'a Vocabulary, id: TokenId) {
        self.tokens.push(name(vocabulary, id));
        self.token_logprobs.push(None);
        self.top_logprobs.push(None);
        self.text_offset.push(0);
    }

    fn extend(&mut self, vocabulary: &'a Vocabulary, tokens: &'a [Scored], offsets: &[usize], base: usize) {
        for (token, offset) in tokens.iter().zip(offsets) {
            self.tokens.push(name(vocabulary, token.id));
            self.token_logprobs.push(token.logprob.map(to_f64));
            self.top_logprobs.push(Some(Alternatives { vocabulary, token }));
            self.text_offset.push(base + offset);
        }
    }
}

/// An object from token to logprob: the likeliest ones and, as at OpenAI, the token itself. Of two tokens with the same bytes, the likelier keeps the key.
struct Alternatives<'a> {
    vocabulary: &'a Vocabulary,
    token: &'a Scored,
}

impl Serialize for Alternatives<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let bytes = |entry: &Logprob| self.vocabulary.bytes(entry.id);
        let Scored { id, logprob, ref top, .. } = *self.token;
        let own = logprob.map(|logprob| Logprob { id, logprob });
        let entries = top.iter().chain(&own).enumerate();
        let distinct = entries.filter(|&(rank, entry)| top[..rank].iter().all(|other| bytes(other) != bytes(entry)));
        serializer.collect_map(distinct.map(|(_, entry)| (name(self.vocabulary, entry.id), to_f64(entry.logprob))))
    }
}

/// A token's text, or OpenAI's `bytes:\xf0\x9f` if it holds part of a character.
fn name(vocabulary: &Vocabulary, id: TokenId) -> Cow<'_, str> {
    let bytes = vocabulary.bytes(id);
    let escaped = |_| bytes.iter().fold("bytes:".to_owned(), |name, byte| name + &format!("\\x{byte:02x}")).into();
    str::from_utf8(bytes).map_or_else(escaped, Cow::Borrowed)
}
