//! The tool call parser: reads the head of a call while it is being generated.

use serde_json::Value;

use super::arguments::{JsonReader, NO_ARGUMENTS};
use super::format::{Arguments, CallId};
use super::gemma::GemmaReader;
use super::pattern::{self, Miss};
use super::tags::TagReader;
use super::{ArgumentReader, Call, JsonScanner, MAX_NAME_BYTES, Tool, ToolSet};
use crate::python::spaced_json;

/// The longest head that is streamed. A head is parsed again for each token, so a longer one is parsed once, as a whole
/// object.
const MAX_HEAD_BYTES: usize = MAX_NAME_BYTES + 256;
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

pub(crate) struct ToolCall {
    pub id: String,
    pub name: String,
    /// The JSON so far. If the model writes JSON, it is as the model wrote it.
    pub arguments: String,
}

impl ToolCall {
    /// A call with no arguments yet. `index` counts the answer's calls.
    pub(crate) fn new(name: &str, tools: &ToolSet, index: usize) -> Self {
        let digits = format!("{:016x}", crate::random::random());
        let id = match tools.format.id {
            CallId::Any => format!("call_{digits}"),
            CallId::NineCharacters => digits[..9].to_owned(),
            CallId::Numbered => format!("functions.{name}:{}", tools.earlier_calls + index),
        };
        Self { id, name: name.to_owned(), arguments: String::new() }
    }

    /// Parses a whole object, whose keys may be in any order. Returns `None` unless it calls a tool of the request.
    pub(crate) fn parse(json: &str, tools: &ToolSet, index: usize) -> Option<Self> {
        let object: Value = serde_json::from_str(json).ok()?;
        let tool = tools.find(object["name"].as_str()?)?;
        // With no marker before it, an object that has a name may be just an answer.
        let is_only_a_name = || {
            object.as_object().is_some_and(|object| object.keys().all(|key| ["name", "type", "id"].contains(&&**key)))
                && !(tools.format.markers.is_empty() && tool.requires_arguments())
        };
        let arguments = match ARGUMENT_KEYS.into_iter().find_map(|key| object.get(key)) {
            None if !is_only_a_name() => return None,
            None | Some(Value::Null) => NO_ARGUMENTS.to_owned(),
            Some(Value::String(json)) if ["", "null"].contains(&json.trim()) => NO_ARGUMENTS.to_owned(),
            Some(Value::String(json)) => json.clone(),
            Some(arguments) => spaced_json(arguments),
        };
        Some(Self { arguments, ..Self::new(&tool.name, tools, index) })
    }
}

/// What a text begins with, at a place where a tool call may start.
pub(crate) enum CallHead<'a> {
    /// A tool's name, the reader of its arguments, and the bytes before those.
    Streamable(&'a str, Box<dyn ArgumentReader>, usize),
    /// Some other object, at this byte.
    Object(usize),
    Text,
    Undecided,
}

impl<'a> CallHead<'a> {
    /// Classifies the start of `text`.
    pub fn read(text: &str, tools: &'a ToolSet) -> Self {
        let format = tools.format;
        let Call::Headed(pieces, arguments) = &format.call else { return Self::read_object(text, tools) };
        match pattern::at_start(text, |text| pattern::head(text, pieces, arguments, tools)) {
            Ok((Some(tool), length)) => Self::Streamable(&tool.name, arguments.reader(tool), length),
            Err(Miss::NeedsMoreText) => Self::Undecided,
            _ => Self::Text,
        }
    }

    /// An object is streamed if it begins `{"name": "f", "arguments": {`.
    fn read_object(text: &str, tools: &'a ToolSet) -> Self {
        let in_list = tools.format.openings.contains(&"[");
        let bare = text.trim_start();
        let object = bare.strip_prefix('[').filter(|_| in_list).unwrap_or(bare).trim_start();
        let mut words = HeadScanner { rest: object, needs_more_text: false };
        match words.streamable_head(tools) {
            Some(name) => Self::Streamable(name, Box::new(JsonScanner::default()), text.len() - words.rest.len()),
            None if words.needs_more_text && text.len() <= MAX_HEAD_BYTES => Self::Undecided,
            None if object.starts_with('{') => Self::Object(text.len() - object.len()),
            None => Self::Text,
        }
    }
}

struct HeadScanner<'a> {
    rest: &'a str,
    /// Whether more text might have matched.
    needs_more_text: bool,
}

impl<'a> HeadScanner<'a> {
    fn streamable_head<'t>(&mut self, tools: &'t ToolSet) -> Option<&'t str> {
        self.mark("{")?;
        self.key().filter(|&key| key == "name")?;
        let tool = tools.find(self.string()?)?;
        self.mark(",")?;
        self.key().filter(|key| ARGUMENT_KEYS.contains(key))?;
        let arguments = self.rest.trim_start();
        self.mark("{")?;
        self.rest = arguments;
        Some(&tool.name)
    }

    fn mark(&mut self, mark: &str) -> Option<()> {
        let rest = self.rest.trim_start();
        self.needs_more_text = rest.is_empty();
        self.rest = rest.strip_prefix(mark)?;
        Some(())
    }

    fn string(&mut self) -> Option<&'a str> {
        self.mark("\"")?;
        let split = self.rest.split_once('"');
        self.needs_more_text = split.is_none();
        let (string, rest) = split?;
        self.rest = rest;
        Some(string)
    }

    fn key(&mut self) -> Option<&'a str> {
        self.string().filter(|_| self.mark(":").is_some())
    }
}

impl Arguments {
    fn reader(&'static self, tool: &Tool) -> Box<dyn ArgumentReader> {
        match self {
            Self::Json => Box::new(JsonReader::default()),
            Self::Tagged(tags) => Box::new(TagReader::new(tags, tool)),
            Self::Gemma => Box::new(GemmaReader::default()),
        }
    }
}
