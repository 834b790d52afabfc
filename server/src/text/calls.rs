//! The JSON of a tool call, read as it comes.

use serde_json::Value;

use super::spaced_json;
use crate::tools::{Form, MAX_NAME_BYTES, Toolbox};

/// A head is read again for each token, so a longer one is read as a whole object.
const MAX_HEAD_BYTES: usize = MAX_NAME_BYTES + 256;
const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

pub(crate) struct Call {
    pub id: String,
    pub name: String,
    /// JSON as the model wrote it, so far.
    pub arguments: String,
}

impl Call {
    /// None unless the request has that tool.
    fn new(name: &str, arguments: String, tools: &Toolbox) -> Option<Self> {
        tools.callable().find(|tool| tool.name == name)?;
        let digits = format!("{:016x}", crate::api::random());
        // Mistral's templates insist on nine letters and digits.
        let id = if tools.form == Form::Listed { digits[..9].to_owned() } else { format!("call_{digits}") };
        Some(Self { id, name: name.to_owned(), arguments })
    }

    /// From a whole object, with its keys in any order.
    pub(super) fn parse(json: &str, tools: &Toolbox) -> Option<Self> {
        let object: Value = serde_json::from_str(json).ok()?;
        let arguments = match ARGUMENT_KEYS.into_iter().find_map(|key| object.get(key)) {
            Some(Value::String(json)) => json.clone(),
            Some(arguments) => spaced_json(arguments),
            None => return None,
        };
        Self::new(object["name"].as_str()?, arguments, tools)
    }
}

/// What a text begins with, where a call may.
pub(super) enum Head {
    /// `{"name": "f", "arguments": `, in this many bytes, and then a brace.
    Usual(Call, usize),
    /// Some other object, at this byte.
    Object(usize),
    Text,
    Undecided,
}

impl Head {
    /// `in_list` allows a bracket first.
    pub fn read(text: &str, in_list: bool, tools: &Toolbox) -> Self {
        let bare = text.trim_start();
        let object = bare.strip_prefix('[').filter(|_| in_list).unwrap_or(bare).trim_start();
        let mut words = Words { rest: object, has_run_out: false };
        match words.usual(tools) {
            Some(call) => Self::Usual(call, text.len() - words.rest.len()),
            None if words.has_run_out && text.len() <= MAX_HEAD_BYTES => Self::Undecided,
            None if object.starts_with('{') => Self::Object(text.len() - object.len()),
            None => Self::Text,
        }
    }
}

struct Words<'a> {
    rest: &'a str,
    /// Whether more text might have matched.
    has_run_out: bool,
}

impl<'a> Words<'a> {
    fn usual(&mut self, tools: &Toolbox) -> Option<Call> {
        self.mark("{")?;
        self.key().filter(|&key| key == "name")?;
        let call = Call::new(self.string()?, String::new(), tools)?;
        self.mark(",")?;
        self.key().filter(|key| ARGUMENT_KEYS.contains(key))?;
        let arguments = self.rest.trim_start();
        self.mark("{")?;
        self.rest = arguments;
        Some(call)
    }

    fn mark(&mut self, mark: &str) -> Option<()> {
        let rest = self.rest.trim_start();
        self.has_run_out = rest.is_empty();
        self.rest = rest.strip_prefix(mark)?;
        Some(())
    }

    fn string(&mut self) -> Option<&'a str> {
        self.mark("\"")?;
        let split = self.rest.split_once('"');
        self.has_run_out = split.is_none();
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
pub(super) struct JsonScanner {
    depth: usize,
    is_quoted: bool,
    is_escaped: bool,
}

impl JsonScanner {
    /// For an object that has begun already.
    pub fn inside() -> Self {
        Self { depth: 1, ..Self::default() }
    }

    /// Reads more of it. If it ends in `text`, gives the length up to there.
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
