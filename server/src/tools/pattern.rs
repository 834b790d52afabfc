//! Matches a format's texts against the start of an answer that is still growing.

use super::format::{Arguments, ParameterTags, Piece};
use super::{MAX_NAME_BYTES, Tool, ToolSet};

/// The most text that one match looks at. It is tried again for each token, so this keeps parsing linear.
const WINDOW_BYTES: usize = MAX_NAME_BYTES + 256;
pub(crate) const MAX_ID_BYTES: usize = 9;

/// Why a text does not match.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Miss {
    Mismatch,
    NeedsMoreText,
}

/// Gives `read` the start of `text`, and returns what it found with the length that it took. The outcome is the same
/// however the text arrives.
pub(crate) fn at_start<'a, T>(
    text: &'a str,
    read: impl FnOnce(&'a str) -> Result<(T, &'a str), Miss>,
) -> Result<(T, usize), Miss> {
    let window = &text[..text.floor_char_boundary(WINDOW_BYTES)];
    match read(window) {
        Ok((found, rest)) => Ok((found, window.len() - rest.len())),
        Err(_) if window.len() < text.len() => Err(Miss::Mismatch),
        Err(miss) => Err(miss),
    }
}

/// What follows `words` in `text`. Any white space may come before each word.
pub(crate) fn after<'a>(text: &'a str, words: &str) -> Result<&'a str, Miss> {
    words.split_whitespace().try_fold(text, |text, word| {
        let text = text.trim_start();
        text.strip_prefix(word).ok_or(if word.starts_with(text) { Miss::NeedsMoreText } else { Miss::Mismatch })
    })
}

/// The first of `tries` that has not failed for good.
pub(crate) fn first_of<T>(tries: impl IntoIterator<Item = Result<T, Miss>>) -> Result<T, Miss> {
    tries.into_iter().find(|outcome| !matches!(outcome, Err(Miss::Mismatch))).unwrap_or(Err(Miss::Mismatch))
}

/// The length of whichever of `texts` begins `text`.
pub(crate) fn length_of_any(text: &str, texts: &[&str]) -> Result<usize, Miss> {
    let texts = texts.iter().filter(|words| !words.trim().is_empty());
    at_start(text, |text| first_of(texts.map(|words| after(text, words))).map(|rest| ((), rest))).map(|found| found.1)
}

impl ParameterTags {
    pub(super) fn begins_parameter_or_end(&self, text: &str) -> Result<(), Miss> {
        first_of([&self.before_key].into_iter().chain(self.ends).map(|tag| after(text, tag))).map(drop)
    }
}

/// Matches a call's head and the start of its arguments. Returns the tool that it names, and the arguments' text.
pub(crate) fn head<'a, 't>(
    text: &'a str,
    pieces: &[Piece],
    arguments: &Arguments,
    tools: &'t ToolSet,
) -> Result<(Option<&'t Tool>, &'a str), Miss> {
    let text = text.trim_start();
    let rest_of_head = |text| head(text, &pieces[1..], arguments, tools);
    match pieces.first() {
        Some(Piece::Text(words)) => rest_of_head(after(text, words)?),
        Some(Piece::Name) => {
            first_of(tools.callable().map(|tool| Ok((Some(tool), rest_of_head(after(text, &tool.name)?)?.1))))
        }
        Some(Piece::Id) => {
            rest_of_head(&text[text.bytes().take(MAX_ID_BYTES).take_while(u8::is_ascii_alphanumeric).count()..])
        }
        None => match arguments {
            Arguments::Json => {
                let starts = ["{", "null", tools.format.close].into_iter().filter(|start| !start.is_empty());
                first_of(starts.map(|start| after(text, start))).map(|_| (None, text))
            }
            Arguments::Gemma => after(text, "{").map(|_| (None, text)),
            Arguments::Tagged(tags) => tags.begins_parameter_or_end(text).map(|()| (None, text)),
        },
    }
}
