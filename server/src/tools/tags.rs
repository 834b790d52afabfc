//! Reads arguments that are XML-like parameters. A string is written bare there, so the tool's schema gives each type.

use std::sync::Arc;

use serde_json::Value;

use super::Tool;
use super::arguments::{ArgumentReader, Progress, as_json, push_escaped, push_quoted};
use super::format::ParameterTags;
use super::pattern::{Miss, after, at_start, first_of, length_of_any};
use super::types::Types;

impl ParameterTags {
    /// Matches all that comes before a value. Returns the key, and whether the tags are those of a string.
    fn opening<'a>(&self, text: &'a str) -> Result<((&'a str, bool), &'a str), Miss> {
        let text = after(text, self.before_key)?;
        let (key, rest) = text.split_at(text.find(['<', '>', '"', '\n']).ok_or(Miss::NeedsMoreText)?);
        let kinds = [(true, self.before_string), (false, self.before_json)];
        let (is_string, rest) = first_of(kinds.map(|(is_string, tag)| Ok((is_string, after(rest, tag)?))))?;
        if rest.len() < self.padding.len() {
            return Err(Miss::NeedsMoreText);
        }
        Ok(((key.trim(), is_string), rest.strip_prefix(self.padding).unwrap_or(rest)))
    }

    /// Matches the end of a value. Its tag counts only before a parameter or the end, so a value may quote the tag.
    fn closing<'a>(&self, text: &'a str, has_ended: bool) -> Result<((), &'a str), Miss> {
        let tag = text.strip_prefix(self.padding).unwrap_or(text);
        let is_unfinished = !has_ended && self.after_value.starts_with(tag);
        let rest = tag.strip_prefix(self.after_value);
        let rest = rest.ok_or(if is_unfinished { Miss::NeedsMoreText } else { Miss::Mismatch })?;
        match self.begins_parameter_or_end(rest) {
            Err(miss) if miss == Miss::Mismatch || !has_ended => Err(miss),
            _ => Ok(((), rest)),
        }
    }
}

pub(super) struct TagReader {
    tags: &'static ParameterTags,
    schema: Arc<Value>,
    value: Option<OpenValue>,
}

/// A value whose end has not come yet. One that can only be a string is streamed, and any other is held.
struct OpenValue {
    types: Types,
    held: String,
    /// Whether it began as JSON, in whose strings a tag means nothing. `None` until it has begun.
    is_json: Option<bool>,
    is_quoted: bool,
    is_escaped: bool,
}

impl OpenValue {
    fn note(&mut self, character: char) {
        let may_be_json = !self.types.has(Types::STRING) || self.types.has(Types::of_container(character));
        if !*self.is_json.get_or_insert(may_be_json) {
            return;
        }
        match character {
            // No JSON string has a line break, so one stray quote cannot hide all the later tags.
            '\n' => (self.is_quoted, self.is_escaped) = (false, false),
            _ if self.is_escaped => self.is_escaped = false,
            '\\' => self.is_escaped = self.is_quoted,
            '"' => self.is_quoted = !self.is_quoted,
            _ => {}
        }
    }

    /// Takes the value's own text. Returns its length, and that of the closing tag if it has come.
    fn read(&mut self, tags: &ParameterTags, text: &str, has_ended: bool) -> (usize, Option<usize>) {
        for (at, character) in text.char_indices() {
            if character == '\n' || (character == '<' && !self.is_quoted) {
                match at_start(&text[at..], |text| tags.closing(text, has_ended)) {
                    Ok(((), length)) => return (at, Some(length)),
                    Err(Miss::NeedsMoreText) => return (at, None),
                    Err(Miss::Mismatch) => {}
                }
            }
            self.note(character);
        }
        (text.len(), None)
    }

    /// Appends what is left of the value. It is JSON if the schema allows that, and else a string.
    fn close(&self, json: &mut String) {
        if self.types == Types::STRING {
            return json.push('"');
        }
        let value = if self.types.has(Types::STRING) {
            as_json(&self.held).filter(|value| self.types.has(Types::of_json(value)))
        } else {
            as_json(self.held.trim())
        };
        match value {
            Some(value) => *json += value,
            None => push_quoted(json, &self.held),
        }
    }
}

impl TagReader {
    pub fn new(tags: &'static ParameterTags, tool: &Tool) -> Self {
        Self { tags, schema: Arc::clone(&tool.parameters), value: None }
    }

    fn open(&mut self, key: &str, is_string: bool, json: &mut String) {
        let types = match (self.tags.states_types(), is_string) {
            (true, true) => Types::STRING,
            (true, false) => Types::ALL.without(Types::STRING),
            (false, _) => Types::of_parameter(&self.schema, key),
        };
        *json += if json.is_empty() { "{" } else { ", " };
        push_quoted(json, key);
        *json += if types == Types::STRING { ": \"" } else { ": " };
        self.value = Some(OpenValue { types, held: String::new(), is_json: None, is_quoted: false, is_escaped: false });
    }
}

impl ArgumentReader for TagReader {
    fn read(&mut self, text: &str, has_ended: bool, json: &mut String) -> Progress {
        let (tags, mut length) = (self.tags, 0);
        loop {
            let rest = &text[length..];
            if let Some(value) = &mut self.value {
                let (own, closing) = value.read(tags, rest, has_ended);
                if value.types == Types::STRING {
                    push_escaped(json, &rest[..own]);
                } else {
                    value.held += &rest[..own];
                }
                length += own;
                let Some(closing) = closing else {
                    if has_ended {
                        *json += &std::mem::take(&mut value.held);
                    }
                    return Progress { length, is_complete: false };
                };
                value.close(json);
                (self.value, length) = (None, length + closing);
                continue;
            }
            match (at_start(rest, |text| tags.opening(text)), length_of_any(rest, tags.ends)) {
                (Ok(((key, is_string), opening)), _) => {
                    self.open(key, is_string, json);
                    length += opening;
                }
                (Err(Miss::NeedsMoreText), Err(_)) | (_, Err(Miss::NeedsMoreText)) => {
                    return Progress { length, is_complete: false };
                }
                // Text that is neither a parameter nor the end is left to become content.
                (_, end) => {
                    *json += if json.is_empty() { "{}" } else { "}" };
                    return Progress { length: length + end.unwrap_or(0), is_complete: true };
                }
            }
        }
    }
}
