//! The tool call parser: reads a call's JSON while it is being generated.

use serde_json::Value;

use super::{MAX_NAME_BYTES, ToolFormat, ToolSet};
use crate::python::spaced_json;

/// The longest head that is streamed. A head is parsed again for each token, so a longer one is parsed once, as a whole
/// object.
const MAX_HEAD_BYTES: usize = MAX_NAME_BYTES + 256;
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

pub(crate) struct ToolCall {
    pub id: String,
    pub name: String,
    /// JSON as the model wrote it, so far.
    pub arguments: String,
}

impl ToolCall {
    /// Returns `None` unless the request has a tool called `name`.
    fn new(name: &str, arguments: String, tools: &ToolSet) -> Option<Self> {
        tools.callable().find(|tool| tool.name == name)?;
        let digits = format!("{:016x}", crate::random::random());
        // Mistral's templates insist on nine letters and digits.
        let id = if tools.format == ToolFormat::Mistral { digits[..9].to_owned() } else { format!("call_{digits}") };
        Some(Self { id, name: name.to_owned(), arguments })
    }

    /// Parses a whole object, whose keys may be in any order.
    pub(crate) fn parse(json: &str, tools: &ToolSet) -> Option<Self> {
        let object: Value = serde_json::from_str(json).ok()?;
        let arguments = match ARGUMENT_KEYS.into_iter().find_map(|key| object.get(key)) {
            Some(Value::String(json)) => json.clone(),
            Some(arguments) => spaced_json(arguments),
            None => return None,
        };
        Self::new(object["name"].as_str()?, arguments, tools)
    }
}

/// What a text begins with, at a place where a tool call may start.
pub(crate) enum CallHead {
    /// `{"name": "f", "arguments": `, in this many bytes, and then a brace.
    Streamable(ToolCall, usize),
    /// Some other object, at this byte.
    Object(usize),
    Text,
    Undecided,
}

impl CallHead {
    /// Classifies the start of `text`. `in_list` allows a `[` first.
    pub fn read(text: &str, in_list: bool, tools: &ToolSet) -> Self {
        let bare = text.trim_start();
        let object = bare.strip_prefix('[').filter(|_| in_list).unwrap_or(bare).trim_start();
        let mut words = HeadScanner { rest: object, needs_more_text: false };
        match words.streamable_head(tools) {
            Some(call) => Self::Streamable(call, text.len() - words.rest.len()),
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
    fn streamable_head(&mut self, tools: &ToolSet) -> Option<ToolCall> {
        self.mark("{")?;
        self.key().filter(|&key| key == "name")?;
        let call = ToolCall::new(self.string()?, String::new(), tools)?;
        self.mark(",")?;
        self.key().filter(|key| ARGUMENT_KEYS.contains(key))?;
        let arguments = self.rest.trim_start();
        self.mark("{")?;
        self.rest = arguments;
        Some(call)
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

/// Finds where a JSON object ends, looking at each byte once.
#[derive(Default)]
pub(crate) struct JsonScanner {
    depth: usize,
    is_quoted: bool,
    is_escaped: bool,
}

impl JsonScanner {
    /// A scanner for an object whose `{` has been read.
    pub fn inside() -> Self {
        Self { depth: 1, ..Self::default() }
    }

    /// Scans more text. If the object ends in `text`, returns the length up to its end.
    pub fn scan(&mut self, text: &str) -> Option<usize> {
        let last = text.bytes().position(|byte| {
            match byte {
                _ if self.is_escaped => self.is_escaped = false,
                b'\\' => self.is_escaped = self.is_quoted,
                b'"' => self.is_quoted = !self.is_quoted,
                b'{' if !self.is_quoted => self.depth += 1,
                b'}' if !self.is_quoted => self.depth = self.depth.saturating_sub(1),
                _ => {}
            }
            self.depth == 0
        });
        last.map(|last| last + 1)
    }
}
