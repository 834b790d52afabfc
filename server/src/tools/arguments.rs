//! Turns a call's arguments into JSON while they are being generated.

pub(super) const NO_ARGUMENTS: &str = "{}";

/// How far an [`ArgumentReader`] got.
pub(crate) struct Progress {
    /// The bytes that it took. It is given the others again, with whatever follows them.
    pub length: usize,
    pub is_complete: bool,
}

pub(crate) trait ArgumentReader: Send + Sync {
    /// Reads the start of `text`, and appends the JSON that it stands for.
    fn read(&mut self, text: &str, has_ended: bool, json: &mut String) -> Progress;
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

impl ArgumentReader for JsonScanner {
    fn read(&mut self, text: &str, _: bool, json: &mut String) -> Progress {
        let end = self.scan(text);
        let length = end.unwrap_or(text.len());
        *json += &text[..length];
        Progress { length, is_complete: end.is_some() }
    }
}

/// Reads a JSON object. Anything else in its place, `null` or the end of the call, is a call with no arguments.
#[derive(Default)]
pub(super) struct JsonReader(JsonScanner);

impl ArgumentReader for JsonReader {
    fn read(&mut self, text: &str, has_ended: bool, json: &mut String) -> Progress {
        if !json.is_empty() || text.starts_with('{') {
            return self.0.read(text, has_ended, json);
        }
        *json += NO_ARGUMENTS;
        Progress { length: if text.starts_with("null") { "null".len() } else { 0 }, is_complete: true }
    }
}

/// Appends `text` as the inside of a JSON string.
pub(super) fn push_escaped(json: &mut String, text: &str) {
    let quoted = serde_json::Value::from(text).to_string();
    *json += &quoted[1..quoted.len() - 1];
}

pub(super) fn push_quoted(json: &mut String, text: &str) {
    *json += &serde_json::Value::from(text).to_string();
}

/// The JSON for `text`, if it is JSON already or one of the Python constants that templates write.
pub(super) fn as_json(text: &str) -> Option<&str> {
    match text {
        "True" => Some("true"),
        "False" => Some("false"),
        "None" => Some("null"),
        _ => (text == text.trim() && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok()).then_some(text),
    }
}
