//! What describes a tool-call format. The parser and the grammar are both driven by it.

use serde_json::json;

/// The token on each side of a string in Gemma 4's notation. Nothing between the two is escaped.
pub(crate) const GEMMA_QUOTE: &str = "<|\"|>";

/// How a model writes its calls: `marker opening call close (separator call close)* ending`.
///
/// A grammar forces each text as it is given here. The parser also accepts any other white space around its words.
pub(crate) struct ToolFormat {
    /// What errors call the format.
    pub name: &'static str,
    /// The texts that its chat templates all have.
    pub signs: &'static [&'static str],
    /// What comes before calls, anywhere in an answer; a grammar forces the first. With none, calls begin the answer.
    pub markers: &'static [&'static str],
    /// The start of a head that models also write with no marker before it.
    pub unmarked_head: Option<&'static str>,
    /// The ways to begin the first call.
    pub openings: &'static [&'static str],
    pub call: Call,
    pub close: &'static str,
    /// `None` if an answer has at most one call.
    pub separator: Option<&'static str>,
    pub ending: &'static str,
    pub id: CallId,
    /// Whether models that never learned the format have its template too. Their vocabularies lack its marker.
    pub is_inherited: bool,
}

pub(crate) enum Call {
    /// `{"name": ..., "arguments": {...}}`, with this key for the arguments.
    Object(&'static str),
    /// A head with the tool's name, and then the arguments.
    Headed(&'static [Piece], Arguments),
}

/// A part of a call's head.
pub(crate) enum Piece {
    Text(&'static str),
    Name,
    /// One to nine letters and digits, which mean nothing to Baton.
    Id,
}

pub(crate) enum Arguments {
    Json,
    Tagged(ParameterTags),
    /// Gemma 4's notation: JSON with bare keys, and with a token in place of quotes and escapes.
    Gemma,
}

/// A parameter is `before_key KEY before_string padding VALUE padding after_value space`.
pub(crate) struct ParameterTags {
    pub before_key: &'static str,
    pub before_string: &'static str,
    /// Takes the place of `before_string` for any other value. If the two differ, the model states the type itself.
    pub before_json: &'static str,
    pub padding: &'static str,
    pub after_value: &'static str,
    pub space: &'static str,
    /// What may follow the last parameter; a grammar forces the first.
    pub ends: &'static [&'static str],
}

impl ParameterTags {
    fn texts(&self) -> Vec<&'static str> {
        [&[self.before_key, self.before_string, self.before_json, self.after_value][..], self.ends].concat()
    }

    pub fn states_types(&self) -> bool {
        self.before_string != self.before_json
    }
}

/// The ids that a template wants for earlier calls.
pub(crate) enum CallId {
    Any,
    NineCharacters,
    /// `functions.NAME:N`, where N counts the calls of the conversation.
    Numbered,
}

impl ToolFormat {
    /// The texts that frame calls. A special token that is part of one is read and forced as text.
    pub fn texts(&self) -> Vec<&'static str> {
        let mut texts = [self.markers, &[self.close, self.ending], self.separator.as_slice()].concat();
        if let Call::Headed(head, arguments) = &self.call {
            texts
                .extend(head.iter().filter_map(|piece| if let Piece::Text(text) = piece { Some(*text) } else { None }));
            match arguments {
                Arguments::Json => {}
                Arguments::Tagged(tags) => texts.extend(tags.texts()),
                Arguments::Gemma => texts.push(GEMMA_QUOTE),
            }
        }
        texts
    }

    /// Calls with placeholders, which teach the format to a model whose template does not.
    pub fn example(&self) -> Option<String> {
        let call = ("function_name", r#"{"parameter": "value"}"#.to_owned());
        self.write(&vec![call; if self.separator.is_some() { 2 } else { 1 }])
    }

    /// The text of calls, each a name and its arguments' JSON. `None` if the format's arguments are not JSON.
    pub fn write(&self, calls: &[(&str, String)]) -> Option<String> {
        let write = |(name, arguments): &(&str, String)| match &self.call {
            Call::Object(key) => Some(format!("{{\"name\": {}, \"{key}\": {arguments}}}{}", json!(name), self.close)),
            Call::Headed(head, Arguments::Json) => {
                let spell = |piece: &Piece| match piece {
                    Piece::Text(text) => *text,
                    Piece::Name => *name,
                    Piece::Id => "0",
                };
                Some(head.iter().map(spell).chain([arguments.as_str(), self.close]).collect())
            }
            Call::Headed(..) => None,
        };
        let calls = calls.iter().map(write).collect::<Option<Vec<_>>>()?.join(self.separator.unwrap_or("\n"));
        Some([self.markers.first().copied().unwrap_or_default(), self.openings[0], &calls, self.ending].concat())
    }
}
